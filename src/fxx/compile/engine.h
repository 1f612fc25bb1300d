// Captures one segment of a call. It really runs, on real objects, and the engine watches:
//
//   instructions.cpp  sees each instruction before CPython runs it, and tells `Access`
//   calls.cpp         takes over each call of something that is not Python code, under its `Rule`
//   Tape              sees each operator
//   breaks.cpp        ends the segment where the engine meets something that it cannot account for
#pragma once

#include <set>

#include "fxx/compile/access.h"
#include "fxx/compile/call.h"
#include "fxx/compile/choices.h"
#include "fxx/compile/segmenter.h"
#include "fxx/compile/support.h"
#include "fxx/cpython/collector.h"

namespace fxx::compile {

struct Rule;

class Engine final : private Observer, private Tape::Host {
 public:
  struct Options {
    bool fullgraph;        ///< Whether a break ends the call.
    Undo* undo;            ///< Where to save tensors and generators before they change, or null.
    bool guesses_on_data;  ///< Whether a graph for each outcome of a comparison beats a break.
  };

  Engine(Entry& entry, Cache& cache, Options options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() override;

  /// The engine of this thread, unless its segment has ended.
  static Engine* current();

  /// Runs a segment and fills in the entry. `registers` gets what a later call would find. It gives
  /// the frames that are left, or else the result as its only slot.
  Continuation capture(Call call, Registers& registers);
  Continuation capture(const Continuation& start, Registers& registers);
  /// Why the entry cannot be used.
  const std::optional<Refusal>& refusal() const { return refusal_; }
  /// Where breaking would have avoided that.
  const std::vector<const Place*>& late_breaks() const { return late_breaks_; }
  /// Whether the frames that are left stand before the instruction that broke, and not after it.
  bool stands_at_break() const { return entry.break_cause.has_value(); }
  /// Whether it has got rid of the program's frames, whose handlers then hear of no error.
  bool has_dropped_frames() const { return has_dropped_frames_; }

  // The rest is for rules.

  /// Makes a call of the program's, under the rule for its callee.
  py::object perform(Call call);
  /// Makes a call as it is, and watches the Python code that it runs.
  py::object run(const Call& call);
  /// Likewise in another phase. If it raises, the segment ends.
  py::object run_in(Phase phase, Tape::Attention attention, const Call& call);

  /// Runs part of the analysis, and says whether it succeeded. If not, the segment has ended, and
  /// this may throw to unwind the program's frames.
  bool attempt(c10::function_ref<void()> analysis);
  /// The same from inside PyTorch, through which nothing may be thrown.
  void attempt_within_call(c10::function_ref<void()> analysis);
  void refuse(Reason reason, std::string_view subject);
  /// The instruction under way has had effects, so it is too late to break before it.
  void note_progress() { can_break_ = is_direct_ = false; }

  /// Puts an object on the stack that will call `perform` before anything else happens.
  void substitute(Step& step, int depth, py::object deputy);
  void replace_result(const Step& step, py::object result);

  /// Whether the running function is one of a set in `_support.py`.
  bool is_called_from(py::handle codes) const;
  bool is_called_by_user();
  bool may_guess_on_data() const { return options_.guesses_on_data; }

  Entry& entry;
  std::shared_ptr<Graph> graph = std::make_shared<Graph>();
  Tape tape;
  Numbers numbers;
  Heap heap;
  Builder builder;
  Journal journal;
  Access access;
  Segmenter segmenter;

  /// What rules remember about the call.
  struct Notes {
    bool has_effects = false;
    bool began_in_handler = is_handling_exception();
    std::optional<bool> asserted;  ///< See `Numbers::Caution`. It is for the next computation.
    std::shared_ptr<const HostFunction> run_python;
    std::set<std::pair<const void*, const void*>> copied_memory;  ///< With the copy's memo.
    ska::flat_hash_set<const PyObject*> asked;
    std::unordered_map<const PyObject*, Choice> choices;  ///< By their stand-ins.
  } notes;

 private:
  enum class Stage : uint8_t {
    Recording,
    Draining,   ///< It waits for the instruction that broke to end.
    Unwinding,  ///< It has a continuation, and gets rid of the real frames.
    Stopped,
  };

  // engine.cpp
  void run_operator(bool foreign, c10::function_ref<void()> run) override;
  std::optional<Tape::Number> unbox(const c10::IValue& value) override;
  void fix_sizes() override;
  bool is_sized_by_data(const Operator& op) const override;
  Continuation watch(Registers& registers, c10::function_ref<py::object()> program);
  void adopt_arguments(Call& call);
  void finish(Continuation& end, Registers& registers);
  Author author_of(py::handle code);
  bool is_recording() const { return stage_ == Stage::Recording; }

  // breaks.cpp
  void give_up(Reason reason, std::string_view subject) override;
  void break_off(Reason reason, std::string_view subject);
  Refusal locate(Reason reason, std::string_view subject);
  void unwind(Continuation rest);
  void carry_on(const Step& step);
  void break_if_known(const Step& step);
  void note_result(py::handle result);
  void stop();
  void abort_if_due();

  // handlers.cpp
  bool would_notice_failure() override;
  bool has_handlers(const Continuation& start);

  // instructions.cpp
  bool watches(py::handle code) override;
  bool wants_new_frames() const override { return is_recording(); }
  void before(Step& step) override;
  bool is_muted(const Frame& frame);
  void start_frame(Step& step);
  void analyse(Step& step);
  bool needs_analysis(const Step& step) const;
  void analyse_drops(const Step& step);
  void analyse_write(Step& step);
  void analyse_display(const Step& step);
  void analyse_operands(Step& step);
  void analyse_call(Step& step);
  void analyse_with(const Step& step);
  void analyse_return(const Step& step);
  void analyse_import(const Step& step);
  void analyse_match(const Step& step);

  // calls.cpp
  py::object perform_function(Call& call);
  py::object perform_native(Call& call);
  py::object construct(const Call& call);
  py::object forward_of(py::handle module);

  Cache& cache_;
  Options options_;
  Engine* outer_;
  Stage stage_ = Stage::Recording;
  bool must_abort_ = false;
  bool has_dropped_frames_ = false;
  bool can_break_ = false;  ///< Whether the instruction under way has done nothing yet.
  bool is_direct_ = false;  ///< Whether the call in `perform` gives that instruction its result.
  bool is_substituted_ = false;
  bool began_with_handlers_ = false;
  std::optional<Refusal> refusal_;
  std::vector<const Place*> late_breaks_;
  /// Results of C calls that might prove impossible to make again, and where they came from.
  std::vector<std::pair<py::object, const Place*>> doubtful_;
  std::vector<const _PyInterpreterFrame*> awaited_;
  Continuation rest_;
  std::optional<CollectorPause> pause_;
  Stepper* stepper_ = nullptr;
  const _PyInterpreterFrame* muting_ = nullptr;  ///< What its instruction calls is not watched.
  uint64_t steps_ = 0;
  ska::flat_hash_map<const PyObject*, Author> authors_;
  ska::flat_hash_map<const void*, std::pair<py::object, const Rule*>> rules_;

  friend py::object construct(Engine& engine, Call& call, const Rule& rule);
};

/// A callable that makes each call of `callee` through the engine, if there is one at the time.
py::object diverted(py::handle callee);

}  // namespace fxx::compile
