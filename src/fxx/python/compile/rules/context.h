// What a rule sees of a capture: the analyses that it reports to, and the ways to make a call.
// How segments begin and end, and the cache, are the engine's business.
#pragma once

#include <set>

#include "fxx/python/compile/cache/cache_entry.h"
#include "fxx/python/compile/engine/call.h"
#include "fxx/python/compile/heap/access.h"
#include "fxx/python/compile/numbers/choices.h"
#include "fxx/python/compile/rules/support.h"
#include "fxx/python/cpython/stepper.h"

namespace fxx::compile {

class RuleContext : protected RealRecorder::Host {
 protected:
  std::shared_ptr<Graph> graph = std::make_shared<Graph>();

 public:
  RuleContext(const RuleContext&) = delete;
  RuleContext& operator=(const RuleContext&) = delete;
  ~RuleContext() override { innermost = outer_; }

  /// That of this thread, unless its segment has ended.
  static RuleContext* current() {
    return innermost != nullptr && innermost->is_recording() ? innermost : nullptr;
  }

  /// Makes a call of the program's, under the rule for its callee.
  virtual py::object perform(Call call) = 0;
  /// Calls a class: its `__new__`, and then its `__init__`.
  virtual py::object construct(const Call& call) = 0;
  /// Makes a call as it is, and watches the Python code that it runs.
  virtual py::object run(const Call& call) = 0;
  /// Likewise in another phase. If it raises, the segment ends.
  virtual py::object run_in(Phase phase, RealRecorder::CallPolicy policy, const Call& call) = 0;

  /// Runs part of the analysis, and says whether it succeeded. If not, the segment has ended, and
  /// this may throw to unwind the program's frames.
  virtual bool attempt(c10::function_ref<void()> analysis) = 0;
  /// The same from inside PyTorch, through which nothing may be thrown.
  virtual void attempt_within_call(c10::function_ref<void()> analysis) = 0;
  virtual void refuse(Reason reason, std::string_view subject) = 0;
  /// The instruction under way has had effects, so it is too late to break before it.
  virtual void note_progress() = 0;

  /// If the segment cannot end well, a later capture breaks before the instruction under way.
  virtual void note_doubt(py::handle result) = 0;

  /// Puts an object on the stack that will call `perform` before anything else happens.
  virtual void substitute(Step& step, int depth, py::object deputy) = 0;
  /// A break before the instruction puts the old operand back.
  virtual void replace_operand(Step& step, int depth, py::object value) = 0;
  virtual void replace_result(const Step& step, py::object result) = 0;

  /// Those of the compiled call, outermost first.
  virtual std::vector<Frame> frames() const = 0;
  virtual bool is_outermost(const Frame& frame) const = 0;
  /// Whether the code of the running function is among `codes`.
  virtual bool is_called_from(py::handle codes) const = 0;
  virtual bool is_called_by_user() = 0;
  using Host::may_break;
  using Host::may_speculate_on_data;
  /// Makes the call with a function of Python in the place of its callee.
  py::object perform_with(py::handle substitute, const Call& call) {
    attempt([&] { heap.adopt_known(substitute); });
    Call other = call.to(substitute);
    other.has_bound_self = false;
    return perform(std::move(other));
  }

  RealRecorder recorder;
  Numbers numbers;
  Heap heap;
  Reconstructor reconstructor;
  SideEffects side_effects;
  Access access;

  /// What rules remember about the call.
  struct Notes {
    bool has_effects = false;
    bool began_in_handler = is_handling_exception();
    Numbers::Comparison comparison{};  ///< For the next computation.
    size_t override_calls = 0;
    /// Whether the program gets the result of the next frame, and not some C code in between.
    bool returns_to_program = false;
    std::shared_ptr<const HostFunction> run_python;
    std::set<std::pair<const void*, const void*>> copied_memory;  ///< With the copy's memo.
    ska::flat_hash_set<const PyObject*> asked;
    std::unordered_map<const PyObject*, Choice> choices;  ///< By their stand-ins.
    bool needs_no_handler = false;
    int autocast_nesting = 0;
    /// Of the context variables that the opaque call under way has set, and not reset.
    std::vector<py::object> tokens;
    std::vector<OpaqueCall> opaque_calls;
    size_t backward_calls = 0;  ///< Among those.
  } notes;

 protected:
  RuleContext(Guards& guards, Profile& profile, Undo* undo)
      : recorder(*graph, *this, undo),
        numbers(guards, recorder),
        heap(guards, recorder, numbers, profile),
        reconstructor(heap, recorder),
        side_effects(heap, reconstructor, recorder),
        access(heap, side_effects, recorder),
        outer_(std::exchange(innermost, this)) {}

 private:
  virtual bool is_recording() const = 0;

  static inline thread_local RuleContext* innermost = nullptr;
  RuleContext* outer_;
};

/// A callable that makes each call of `callee` through the engine, if there is one at the time.
py::object diverted(py::handle callee);

}  // namespace fxx::compile
