// One symbolic trace. Proxies see only what Python lets them overload, so the session also watches
// the program's instructions: for calls of modules and of functions that must not run, for `is`
// and `in`, for starred values, and for what it reads and writes on the model.
//
// It handles what is frequent itself. The rest goes to its `policy`, a
// `fxx._tracing.policy.Policy`.
#pragma once

#include <c10/util/hash.h>

#include <unordered_map>

#include "fxx/python/cpython/checks.h"
#include "fxx/python/cpython/stepper.h"
#include "fxx/python/model/module_tree.h"
#include "fxx/python/model/snapshot.h"
#include "fxx/python/objects/graph_object.h"
#include "fxx/python/trace/changing.h"
#include "fxx/record/modes.h"

namespace fxx {

/// Whether it is a string, or a tuple with one, that may show a proxy.
bool shows_proxy(py::handle value);

class TraceSession final : private Observer {
 public:
  /// The model is put back as it was when the session ends.
  TraceSession(py::handle tracer, py::handle root, py::handle policy, ChangingValues& changing);
  TraceSession(const TraceSession&) = delete;
  TraceSession& operator=(const TraceSession&) = delete;
  ~TraceSession() override;

  /// This thread's session, if it is that tracer's.
  static TraceSession* of(py::handle tracer);

  /// Calls the program, under a torch function `mode`.
  py::object run(py::handle function, const py::tuple& args, py::handle mode);
  /// Decides which augmented assignments must stay in place. The graph must be complete.
  void settle_augmented();

  /// The path of a submodule, parameter or buffer, or null.
  py::object path_of(py::handle member) const;
  Snapshot& snapshot() { return snapshot_; }
  const std::shared_ptr<const ModuleCall>& module_call() const { return module_call_; }
  /// How often the program has read a plain attribute of a module.
  int reads(py::handle module, py::handle name) const;

  void note_augmented(py::handle result, py::handle function, py::handle in_place);
  ChangingValues& changing() { return changing_; }
  /// From now on, a string may show a proxy in the place of its value.
  void note_text() { has_texts_ = true; }
  /// Puts the values into such strings, also inside containers.
  py::object spell_out(py::handle value) const {
    return has_texts_ ? policy_.attr("spell_out")(value) : borrow(value);
  }
  ModeTracker& modes() { return modes_; }
  void sync_modes();

  /// About the truth that the program is asking for now.
  std::optional<Check> check_ahead() const;
  /// Until the program reaches `join`, its checks count only where `excuse` is false.
  void excuse_until(int join, py::object excuse);
  py::list excuses() const;

  class InModule {
   public:
    InModule(TraceSession& session, py::handle module, std::string path);
    InModule(const InModule&) = delete;
    InModule& operator=(const InModule&) = delete;
    ~InModule() { session_.module_call_ = session_.module_call_->caller; }

   private:
    TraceSession& session_;
  };

 private:
  struct Augmented {
    py::object node;
    py::handle function;
    py::handle in_place;
  };
  struct Excuse {
    _PyInterpreterFrame* frame;
    int join;
    py::object condition;
  };
  using Attribute = std::pair<const PyObject*, const PyObject*>;

  // instructions.cpp
  bool watches(py::handle code) override;
  void before(Step& step) override;
  void before_load(Step& step, py::handle owner, py::handle name);
  void before_is(Step& step);
  void before_comparison(Step& step);
  void before_list_edit(Step& step);
  void before_unpack_star(Step& step);
  void before_return(const Step& step);
  void within_excuse(Step& step);
  void before_reading_text(Step& step) const;

  // calls.cpp
  void before_call(Step& step);
  void before_spread(Step& step);
  bool is_generator(py::handle receiver) const;
  bool is_wrapped(py::handle function, py::handle globals);

  Node* append_mode_change(const Operator& op, const Arguments& args);

  py::handle tracer_;
  py::object root_;
  py::object policy_;
  py::dict always_;        ///< Handlers by function, for any call of it.
  py::dict with_proxies_;  ///< Handlers by function, for calls with a proxy among the arguments.
  py::dict on_return_;     ///< Handlers by code.
  py::tuple generators_;   ///< The classes of generators of random numbers.
  ChangingValues& changing_;
  TraceSession* outer_;

  ModuleTree tree_;
  Snapshot snapshot_;
  ModuleSlots slots_;
  ska::flat_hash_map<const PyObject*, const std::string*> paths_;
  py::dict member_proxies_;
  std::unordered_map<Attribute, int, c10::hash<Attribute>> reads_;
  /// By the globals of the caller or of the function itself.
  ska::flat_hash_map<const PyObject*, std::pair<py::object, py::set>> wrapped_;

  std::shared_ptr<const ModuleCall> module_call_;
  std::unordered_map<std::string, int> call_counts_;
  std::vector<Augmented> augmented_;
  std::vector<Excuse> excuses_;
  ModeStates initial_modes_;
  ModeTracker modes_;
  bool changing_mode_ = false;
  bool has_texts_ = false;
  Stepper* stepper_ = nullptr;
};

}  // namespace fxx
