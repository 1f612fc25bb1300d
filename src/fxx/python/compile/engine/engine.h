// Captures one segment of a call. It really runs, on real objects, and the engine watches:
//
//   instructions.cpp  sees each instruction before CPython runs it, and tells `Access`
//   calls.cpp         takes over each call of something that is not Python code, under its `Rule`
//   RealRecorder      sees each operator
//   breaks.cpp        ends the segment where the engine meets something that it cannot account for
#pragma once

#include "fxx/python/compile/engine/segmenter.h"
#include "fxx/python/compile/rules/context.h"
#include "fxx/python/convert/source_locator.h"
#include "fxx/python/cpython/collector.h"

namespace fxx::compile {

struct Rule;

// NOLINTNEXTLINE(misc-multiple-inheritance): `Observer` has a default, and no state.
class Engine final : public RuleContext, private Observer {
 public:
  struct Options {
    bool fullgraph;           ///< Whether a break ends the call.
    Undo* undo;               ///< Where to save tensors and generators before they change, or null.
    bool speculates_on_data;  ///< Whether a graph for each outcome of a comparison beats a break.
    Executable::Kernels kernels;  ///< Of subgraphs.
    bool is_subgraph;
  };

  Engine(CacheEntry& entry, Cache& cache, Options options);

  /// Runs a segment and fills in the entry. `registers` gets what a later call would find. It gives
  /// the frames that are left, or else the result as its only slot.
  Continuation capture(Call call, Registers& registers);
  Continuation capture(const Continuation& start, Registers& registers);
  /// Why the entry cannot be used.
  const std::optional<Refusal>& refusal() const { return refusal_; }
  /// Where breaking would have avoided that.
  const std::vector<const ResumePoint*>& late_breaks() const { return late_breaks_; }
  /// Whether the frames that are left stand before the instruction that broke, and not after it.
  bool stands_at_break() const { return entry_.break_cause.has_value(); }
  /// Whether it has got rid of the program's frames, whose handlers then hear of no error.
  bool has_dropped_frames() const { return has_dropped_frames_; }

  /// What a rule may do, as `RuleContext` describes it.
  py::object perform(Call call) override;
  py::object construct(const Call& call) override;
  py::object run(const Call& call) override;
  py::object run_in(Phase phase, RealRecorder::CallPolicy policy, const Call& call) override;
  bool attempt(c10::function_ref<void()> analysis) override;
  void attempt_within_call(c10::function_ref<void()> analysis) override;
  void refuse(Reason reason, std::string_view subject) override;
  void note_progress() override { can_break_ = is_direct_ = false; }
  void note_doubt(py::handle result) override;
  void substitute(Step& step, int depth, py::object deputy) override;
  void replace_operand(Step& step, int depth, py::object value) override;
  void replace_result(const Step& step, py::object result) override;
  std::vector<Frame> frames() const override { return segmenter_.frames(); }
  bool is_outermost(const Frame& frame) const override {
    return segmenter_.is_base(frame.caller());
  }
  bool is_called_from(py::handle codes) const override;
  bool is_called_by_user() override;
  bool may_speculate_on_data() const override { return options_.speculates_on_data; }
  bool may_break() const override { return !options_.fullgraph; }

 private:
  enum class Stage : uint8_t {
    Recording,
    Draining,   ///< It waits for the instruction that broke to end.
    Unwinding,  ///< It has a continuation, and gets rid of the real frames.
    Stopped,
  };

  // engine.cpp
  void run_operator(bool foreign, c10::function_ref<void()> run) override;
  std::optional<RealRecorder::Number> unbox(const c10::IValue& value) override;
  void fix_sizes() override;
  bool is_sized_by_data(const Operator& op) const override;
  Continuation watch(Registers& registers, c10::function_ref<py::object()> program);
  void adopt_arguments(Call& call);
  void finish(Continuation& end, Registers& registers);
  Author author_of(py::handle code);
  bool is_recording() const override { return stage_ == Stage::Recording; }

  // breaks.cpp
  void give_up(Reason reason, std::string_view subject) override;
  void break_off(Reason reason, std::string_view subject);
  Origin origin() override;
  void unwind(Continuation rest);
  void carry_on(const Step& step);
  void break_if_known(const Step& step);
  void note_result(py::handle result);
  void stop();
  void abort_if_due();
  /// Whether the program would notice that an operator failed in a graph, and not in Python.
  bool would_notice_failure() override;
  bool would_handle_failure() override;
  bool has_handlers(const Continuation& start);

  // instructions.cpp
  bool watches(py::handle code) override;
  bool wants_new_frames() const override { return is_recording(); }
  void before(Step& step) override;
  bool is_muted(const Frame& frame);
  void start_frame(Step& step);
  void start_override(const Frame& frame);
  void analyse(Step& step);
  bool needs_analysis(const Step& step) const;
  void analyse_drops(const Step& step);
  void analyse_write(Step& step);
  void analyse_display(const Step& step);
  void analyse_operands(Step& step);
  void analyse_call(Step& step);
  void analyse_with(const Step& step);
  void analyse_return(const Step& step);
  py::object import_unwatched(const Step& step);
  void pass_over(const Step& step);
  void analyse_import(const Step& step);
  void analyse_match(const Step& step);

  // calls.cpp
  py::object perform_function(Call& call);
  py::object new_subgraph();
  py::object perform_native(Call& call);
  py::object forward_of(py::handle module);

  CacheEntry& entry_;
  Cache& cache_;
  Segmenter segmenter_;
  SourceLocator locator_;
  Options options_;
  Objects first_modes_ = function_modes();
  at::impl::TorchFunctionDisabledState first_disabled_ = TorchFunctionTLS::get_disabled_state();
  /// The calls of a `__torch_function__` whose result C code looks at.
  std::vector<const _PyInterpreterFrame*> converting_;
  Stage stage_ = Stage::Recording;
  bool must_abort_ = false;
  bool has_dropped_frames_ = false;
  bool can_break_ = false;  ///< Whether the instruction under way has done nothing yet.
  bool is_direct_ = false;  ///< Whether the call in `perform` gives that instruction its result.
  bool is_substituted_ = false;
  bool began_with_handlers_ = false;
  std::optional<Refusal> refusal_;
  std::vector<const ResumePoint*> late_breaks_;
  /// Results of C calls that might prove impossible to make again, and where they came from.
  std::vector<std::pair<py::object, const ResumePoint*>> doubtful_;
  std::vector<const _PyInterpreterFrame*> awaited_;
  Continuation rest_;
  std::optional<CollectorPause> pause_;
  Stepper* stepper_ = nullptr;
  const _PyInterpreterFrame* muting_ = nullptr;  ///< What its instruction calls is not watched.
  uint64_t steps_ = 0;
  ska::flat_hash_map<const PyObject*, Author> authors_;
  ska::flat_hash_map<const void*, std::pair<py::object, const Rule*>> rules_;
};

}  // namespace fxx::compile
