// One captured segment. A later call checks its guards, runs its graph, and then runs its epilogue.
//
// No Python object changes until the graph has finished. So if an operator fails, the entry takes
// back what the graph did to tensors and generators, and the segment runs again eagerly. The user
// then gets eager's own exception, traceback, handlers and effects. The recorder saves no tensors
// for a failure that no handler awaits: the entry then repeats the writes before it, and raises.
//
// Other threads run while the graph does. If the segment updates what it has read, the entry looks
// again before it writes, as a transaction does. After a conflict it starts its epilogue from the
// new state, or else runs the segment again. A graph that cannot run twice keeps the GIL.
#pragma once

#include <memory>

#include "fxx/python/compile/effects/python_steps.h"
#include "fxx/python/compile/guards/guards.h"
#include "fxx/python/compile/guards/torch_function.h"
#include "fxx/python/compile/guards/torch_state.h"
#include "fxx/record/real_recorder.h"
#include "fxx/runtime/executable.h"

namespace fxx::compile {

bool is_handling_exception();

/// What the result of an opaque call must look like, and where its parts go.
struct Pattern {
  enum class Form : uint8_t {
    Tensor,     ///< Of the class `value`. It becomes a result of the node.
    Equal,      ///< To `value`.
    Same,       ///< As `value`.
    Container,  ///< Of the class `value`, with `parts`.
    Any,
  };

  /// Throws unless `object` fits.
  void match(py::handle object, Registers& registers, py::list& tensors) const;

  Form form;
  Operand value = Operand::constant({});
  Kind kind = Kind::Opaque;
  std::vector<Pattern> parts;
  std::optional<Reg> reg;
};

/// A call that the graph leaves to Python, such as an `autograd.Function`'s.
struct OpaqueCall {
  PythonSteps script;
  Reg result;
  Pattern pattern;
  /// Whether it, or a node before it, has an effect that must not be repeated.
  bool is_irreversible;
};

struct CacheEntry {
  /// Why this entry cannot serve a call. The text is made only if someone asks.
  struct Miss {
    std::string_view setting;
    std::optional<size_t> guard;
  };

  CacheEntry(size_t positional, py::object keywords, Reg given)
      : positional(positional), keywords(std::move(keywords)), guards(given) {}

  /// `registers` holds the callee and the arguments, and gets what the guards find.
  std::optional<Miss> check(size_t count, py::handle names, const TorchState& now,
                            Registers& registers) const;
  std::string describe(const Miss& miss, const Registers& registers) const;
  enum class Outcome : uint8_t { Done, Eagerly, FailedSpeculation };
  /// `at` has the registers as its slots. If it is done, it becomes what `Engine::capture` gives.
  Outcome run(Continuation& at) const;

  Objects graph_inputs(const Registers& registers) const;
  /// Which inputs share their memory, and how they lie in it. A backend may rely on more of that.
  std::vector<int64_t> find_aliasing(const Registers& registers) const;
  /// Saves the first `count` things that the graph changes.
  void save(Undo& undo, const Registers& registers, size_t count) const;

  /// Lets the graph's opaque nodes find their call, for as long as it lives.
  class Running {
   public:
    Running(const CacheEntry& entry, Registers& registers);
    Running(const Running&) = delete;
    Running& operator=(const Running&) = delete;
    ~Running();

    friend py::tuple call_opaque(size_t index, const py::tuple& tensors);
    bool is_reversible() const { return is_reversible_; }

   private:
    const CacheEntry& entry_;
    Registers& registers_;
    Running* outer_;
    bool is_reversible_ = true;
  };

  size_t number = 0;  ///< In the order of capture.
  size_t positional;
  py::object keywords;
  TorchState state;
  bool needs_no_handler = false;  ///< Whether the program asked which exception is being handled.
  Guards guards;
  std::vector<int64_t> aliasing;  ///< Empty unless the graph writes to an input.

  /// If it is set, the frame of a call that passes the guards runs eagerly, and nothing below is.
  std::optional<std::string> refusal;

  std::shared_ptr<const Graph> graph;  ///< Null if the call has no operators.
  std::optional<Executable> executable;
  py::object compiled;  ///< What a backend made of the graph, in place of the executable.
  std::optional<BackendSettings> settings;  ///< Those that a backend was called under.
  bool uses_offsets = false;  ///< Whether that may also rely on where each input begins.
  Operands inputs;
  /// The dimensions that vary in each. Nothing for a tensor whose strides are fixed too.
  std::vector<std::optional<Dimensions>> varying_inputs;
  Mutations mutations;
  std::vector<OpaqueCall> opaque_calls;
  std::vector<py::object> subgraphs;  ///< What they call. See compiler/_subgraphs.py.
  /// What the graph and the epilogue run under, since they hold what the handlers have done.
  at::impl::TorchFunctionDisabledState disabled_functions = at::impl::ENABLED;
  std::optional<TorchState> final_state;
  std::optional<Operand> final_modes;  ///< For `set_function_state`, if it changes that.
  int autocast_nesting = 0;            ///< How many more blocks of autocast it begins than it ends.
  PythonSteps epilogue;
  EarlyWrites early_writes;

  const ResumePoint* exit = nullptr;  ///< Where it breaks, unless it returns.
  std::optional<std::string> break_cause;
  bool abandons_frame = false;  ///< Whether the rest of that frame runs eagerly.
  Operands results;             ///< The slots there, or the one result.

  /// A custom operator whose result has surprised the graph. The entry then serves no more.
  mutable const Operator* misjudged = nullptr;

 private:
  Outcome run_graph(Registers& registers, Objects& values, bool is_shared) const;
  Outcome run_holding_saves(Registers& registers, Objects& values, bool is_shared) const;
  Outcome run_natively(Registers& registers, Objects& values, bool keeps_gil) const;
  Outcome run_compiled(Registers& registers, Objects& values) const;
  bool can_run_twice() const { return !mutations.irreversible && !mutations.writes(); }
  /// Takes in what other threads have changed, unless the graph or a decision depends on it.
  bool catch_up(Registers& registers) const;
  /// A digest of the sizes and numbers that vary.
  uint64_t signature(const Registers& registers) const;

  /// The signatures for which a speculation has failed, so that the graph is not begun in vain
  /// again.
  mutable ska::flat_hash_set<uint64_t> misses_;
};

}  // namespace fxx::compile
