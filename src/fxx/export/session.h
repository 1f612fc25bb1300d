// Calls a model on fake tensors, and records it.
#pragma once

#include <unordered_set>

#include "fxx/cpython/birth_watch.h"
#include "fxx/export/argument_attributes.h"
#include "fxx/export/dimensions.h"
#include "fxx/export/interceptors.h"
#include "fxx/export/module_calls.h"
#include "fxx/export/module_slots.h"
#include "fxx/export/python_host.h"
#include "fxx/export/questions.h"
#include "fxx/export/recording.h"
#include "fxx/export/rehearsal.h"
#include "fxx/export/watcher.h"

namespace fxx {

/// Its members undo what they did to the process and the model, in reverse order.
class ExportSession final : public PythonHost {
 public:
  ExportSession(ExportJob& job, const Scenario& scenario, Watcher::Run run, Probes* probes,
                Recording& recording);

  /// Makes one call, and completes the program.
  void record();
  /// Or else adds one of several calls to the graph.
  CallSequence::Call record_next();

 private:
  /// A leaf of the example, and what `dynamic_shapes` has made of its sizes.
  struct Example {
    py::object value;
    Sizes sizes;
  };
  /// A call that raised, and that the model went on from.
  struct Failure {
    Stack values;
    Origin origin;
  };

  Origin origin() override;
  void review_assumptions(bool by_program) override;
  bool has_real_values() const override { return rehearsal_.has_value(); }
  std::optional<c10::IValue> real_value(const Node& node) override;
  Node* lift_constant(const at::Tensor& real, bool literal, const AddInput& add_input) override;
  void note_failure(const Stack& values) override { failures_.push_back({values, origin()}); }
  void note_condition(const Condition& condition, const Stack& inputs) override;
  void note_measure(const Node& node) override;

  bool is_taken(const std::string& path) const;
  void add_state(const ModuleTree::Tensor& tensor, const Node* placeholder);
  void lift_state();
  void declare_arguments();
  std::pair<py::tuple, py::dict> lift_arguments();
  py::object lift_leaf(const Example& example, Signature::Leaf& leaf);

  Stack call_model(const py::tuple& args, const py::dict& kwargs);
  void fix_failures();
  bool is_filled_cache(const at::Tensor& before, const at::Tensor& after);
  Stack collect_rebound_state();
  void note_changed_arguments(const Leaves& before, const py::tuple& args, const py::dict& kwargs);
  void finish(const Stack& new_state);

  ExportJob& job_;
  const Scenario& scenario_;
  const bool is_audited_;
  ModuleTree tree_;
  Recording& recording_;
  FlatProgram& flat_;
  Signature& signature_;
  ska::flat_hash_map<const PyObject*, c10::SmallVector<size_t, 1>> state_of_;
  std::unordered_set<std::string> paths_;
  size_t lifted_tensors_ = 0;
  std::vector<Example> examples_;
  std::vector<FlatProgram::Input> arguments_;  ///< Of the latest call.
  Leaves output_leaves_;
  std::shared_ptr<Graph> graph_;
  std::vector<Failure> failures_;

  Snapshot snapshot_;
  ModuleSlots slots_;
  BirthWatch births_;
  Interceptors interceptors_;
  Recorder recorder_;
  Dimensions dimensions_;
  ModuleCalls calls_;
  Questions questions_;
  ArgumentAttributes attributes_;
  Watcher watcher_;
  std::optional<Rehearsal> rehearsal_;
};

}  // namespace fxx
