// Calls a model on fake tensors, and records it.
#pragma once

#include <unordered_set>

#include "fxx/interpreter/interpreter.h"
#include "fxx/python/cpython/collector.h"
#include "fxx/python/export/capture/argument_attributes.h"
#include "fxx/python/export/capture/condition_collector.h"
#include "fxx/python/export/capture/dimensions.h"
#include "fxx/python/export/capture/module_calls.h"
#include "fxx/python/export/capture/recording.h"
#include "fxx/python/export/handlers/interceptors.h"
#include "fxx/python/export/watch/watcher.h"
#include "fxx/python/model/module_tree.h"
#include "fxx/record/recorder.h"

namespace fxx {

/// Runs a graph on copies of the example while it is being recorded, as far as someone asks.
class RealTensorPropagator {
 public:
  explicit RealTensorPropagator(Recorder& recorder) : recorder_(recorder) {}

  void add_input(const Node& placeholder, c10::IValue example);
  c10::IValue value_of(const Node& node);

 private:
  Recorder& recorder_;
  Interpreter values_;
  std::vector<const Node*> uncopied_;
  const Node* last_ = nullptr;
  ModeStates modes_;
};

/// Its members undo what they did to the process and the model, in reverse order.
class ExportSession final : public PythonHost {
 public:
  ExportSession(ExportJob& job, const Scenario& scenario, Watcher::Run run, TrialCalls* trials,
                Recording& recording);

  /// Makes one call, and completes the program.
  void record();
  /// Or else adds one of several calls to the graph.
  CallSequence::RecordedCall record_next();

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

  Origin origin() override { return job_.origin(); }
  void review_assumptions(bool by_program) override;
  void note_decision(const Expr& question) override;
  bool has_real_values() const override { return real_tensors_.has_value(); }
  std::optional<c10::IValue> real_value(const Node& node) override;
  Node* lift_constant(const at::Tensor& real, bool literal, const AddInput& add_input) override;
  std::optional<Stack> expand(const Operator& op, c10::DispatchKeySet keys,
                              const Stack& arguments) override;
  void note_failure(const Stack& values) override { failures_.push_back({values, origin()}); }
  void note_condition(const Condition& condition, const Stack& inputs) override;
  void note_draft_failure(Reason reason, std::string_view subject) override;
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
  Program& flat_;
  Signature& signature_;
  ska::flat_hash_map<const PyObject*, c10::SmallVector<size_t, 1>> state_of_;
  std::unordered_set<std::string> paths_;
  size_t lifted_tensors_ = 0;
  std::vector<Example> examples_;
  std::vector<Program::Input> arguments_;  ///< Of the latest call.
  Leaves output_leaves_;
  std::shared_ptr<Graph> graph_;
  std::vector<Failure> failures_;
  bool is_branching_ = false;  ///< Whether the next assumption is that of the last branch.

  Snapshot snapshot_;
  ModuleSlots slots_;
  AllocationWatch allocations_;
  Interceptors interceptors_;
  Recorder recorder_;
  Dimensions dimensions_;
  ModuleCalls calls_;
  ConditionCollector conditions_asked_;
  ArgumentAttributes attributes_;
  Watcher watcher_;
  std::optional<RealTensorPropagator> real_tensors_;
};

}  // namespace fxx
