#include "fxx/python/compile/engine/engine.h"

#include <c10/util/ScopeExit.h>

#include "fxx/python/compile/numbers/boxes.h"
#include "fxx/python/compile/numbers/numbers.h"
#include "fxx/python/compile/rules/rules.h"
#include "fxx/python/compile/rules/support.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/cpython/resumed_frames.h"

namespace fxx::compile {

Engine::Engine(CacheEntry& entry, Cache& cache, Options options)
    : RuleContext(entry.guards, cache.profile, options.undo),
      entry_(entry),
      cache_(cache),
      segmenter_(cache.places, heap, side_effects),
      options_(options) {}

Continuation Engine::capture(Call call, Registers& registers) {
  return watch(registers, [&] {
    attempt([&] { adopt_arguments(call); });
    is_direct_ = true;
    return perform(std::move(call));
  });
}

Continuation Engine::capture(const Continuation& start, Registers& registers) {
  return watch(registers, [&] {
    ResumedFrames frames(cache_.places, start);
    segmenter_.begin_at(start);
    attempt([&] { began_with_handlers_ = has_handlers(start); });
    for (; !frames.is_done(); segmenter_.leave()) {
      attempt([&] { segmenter_.enter(frames.innermost()); });
      const Stepper::Switch on(true);
      frames.finish_frame();
      if (stage_ == Stage::Unwinding) return py::object();
    }
    return frames.take_result();
  });
}

Continuation Engine::watch(Registers& registers, c10::function_ref<py::object()> program) {
  // Finalizers of unrelated garbage would pass for part of the program.
  pause_.emplace();
  const TrackingLock lock;
  const auto untrack = c10::make_scope_exit([this] {
    heap.untrack_numbers();
    reconstructor.untrack_numbers();
  });
  Continuation end;
  try {
    Stepper stepper(*this);
    const Stepper::Switch off(false);
    stepper_ = &stepper;
    const auto done = c10::make_scope_exit([this] {
      stepper_ = nullptr;
      recorder.close();
    });
    attempt([&] { heap.adopt_modes(); });
    end.slots.push_back(program());
  } catch (const py::error_already_set&) {
    if (stage_ != Stage::Unwinding) throw;
  }
  has_dropped_frames_ = stage_ == Stage::Unwinding;
  segmenter_.forget_operands();
  if (has_dropped_frames_) end = std::move(rest_);
  if (!refusal_) {
    stage_ = Stage::Recording;
    if (!attempt([&] { finish(end, registers); })) {
      for (const auto& [object, place] : doubtful_) {
        if (Py_REFCNT(object.ptr()) > 1) late_breaks_.push_back(place);
      }
    }
  }
  stop();
  entry_.needs_no_handler = notes.needs_no_handler;
  entry_.autocast_nesting = notes.autocast_nesting;
  entry_.opaque_calls = std::move(notes.opaque_calls);
  entry_.guards.seal();
  for (py::object& slot : end.slots) slot = borrow(numbers.original(slot));
  return end;
}

void Engine::adopt_arguments(Call& call) {
  const py::object keywords = call.keywords ? call.keywords : py::tuple();
  const py::tuple names = hooks().name_arguments(call.callee, call.count(), keywords);
  for (Reg reg = 0; reg <= call.values.size(); ++reg) {
    const Path path = Path().child(py::hash(names[reg]));
    entry_.guards.name(reg, {path.hash, reg == 0 ? Path::Root::State : Path::Root::Argument},
                       names[reg]);
  }
  heap.adopt(call.callee, 0);
  for (Reg i = 0; i < call.values.size(); ++i) call.values[i] = heap.take(call.values[i], i + 1);
}

void Engine::finish(Continuation& end, Registers& registers) {
  const TorchState state;
  if (const std::string_view changed = entry_.state.difference(state, /*modes=*/false);
      !changed.empty()) {
    throw Refusal(Reason::GlobalState, changed);
  }
  side_effects.flush(/*all=*/true);
  const size_t first_step_for_result = reconstructor.epilogue().size();
  reconstructor.allow_iterators();
  for (Reg slot = 0; slot < end.slots.size(); ++slot) {
    const bool is_handed_on = end.place != nullptr && segmenter_.is_handed_on(slot);
    entry_.results.push_back(is_handed_on ? Operand::in(slot)
                                          : reconstructor.operand(end.slots[slot]));
  }
  const size_t end_of_result = reconstructor.epilogue().size();
  if (TorchFunctionTLS::get_disabled_state() != first_disabled_ ||
      !std::ranges::equal(pointers_to(function_modes()), pointers_to(first_modes_)))
    entry_.final_modes = reconstructor.function_state();
  reconstructor.catch_up(/*all=*/true);
  recorder.finish();
  heap.guard_wrappers();

  entry_.exit = end.place;
  entry_.disabled_functions = heap.has_subclasses()
                                  ? std::max(first_disabled_, at::impl::SUBCLASSES_DISABLED)
                                  : first_disabled_;
  entry_.mutations = recorder.mutations();
  if (entry_.mutations.changes_modes || !entry_.state.difference(state).empty())
    entry_.final_state = state;
  for (const auto& [tensor, source] : recorder.inputs()) {
    entry_.inputs.push_back(source ? Operand::in(*source) : Operand::constant(to_python(tensor)));
    entry_.varying_inputs.push_back(tensor.defined() ? numbers.varying_sizes(tensor) : 0);
  }
  if (graph->node_count() > 1) entry_.graph = graph;
  entry_.epilogue = std::move(reconstructor.epilogue());
  entry_.early_writes = std::move(side_effects.early_writes());
  heap.note_updates();
  heap.fill(registers);
  numbers.fill(registers);
  reconstructor.fill(registers);
  if (reconstructor.used_stand_in() && end.place == nullptr) {
    const FunctionStateGuard unseen(entry_.disabled_functions);
    entry_.epilogue.run(registers, reconstructor.results(), first_step_for_result, end_of_result);
    end.slots[0] = borrow(entry_.results[0].get(registers, reconstructor.results()));
  }
}

py::object Engine::run(const Call& call) {
  note_progress();
  py::object result;
  {
    const auto done = c10::make_scope_exit([this] { note_progress(); });
    const Stepper::Switch on(true);
    result = call.run();
  }
  attempt([&] {
    if (heap.phase() == Phase::Repeated) return;
    access.deliver(result);
    heap.note_if_fresh(result);
  });
  return result;
}

py::object Engine::run_in(Phase phase, RealRecorder::CallPolicy policy, const Call& call) {
  try {
    const auto resume =
        c10::make_scope_exit([this, outer = heap.enter_phase(phase)] { heap.enter_phase(outer); });
    const RealRecorder::CallPolicyGuard guard(recorder, policy);
    return run(call);
  } catch (const py::error_already_set&) {
    if (heap.phase() == Phase::Program) give_up(Reason::CaughtOperatorError, describe_callee(call));
    throw;
  }
}

void Engine::run_operator(bool foreign, c10::function_ref<void()> run) {
  // ATen's own operators run Python only for the hooks of saved tensors.
  const Stepper::Switch watching(foreign && Stepper::is_on());
  const Phase inside = foreign && heap.phase() == Phase::Program ? Phase::Opaque : heap.phase();
  const auto resume =
      c10::make_scope_exit([this, outer = heap.enter_phase(inside)] { heap.enter_phase(outer); });
  run();
}

std::optional<RealRecorder::Number> Engine::unbox(const c10::IValue& value) {
  Term* term = term_in_box(value);
  if (term == nullptr) return std::nullopt;
  const py::gil_scoped_acquire gil;
  RealRecorder::Number number{nullptr, to_ivalue(term->value).toScalar(),
                              term->source >= Term::Source::LikelyStatic,
                              term->source == Term::Source::LikelyStatic};
  attempt_within_call([&] { number.node = numbers.node_of(*term); });
  return number;
}

bool Engine::is_sized_by_data(const Operator& op) const {
  const py::gil_scoped_acquire gil;
  return cache_.profile.sized_by_data.count(&op) > 0;
}

void Engine::fix_sizes() {
  const py::gil_scoped_acquire gil;
  numbers.pin_inputs();
}

void Engine::substitute(Step& step, int depth, py::object deputy) {
  replace_operand(step, depth, std::move(deputy));
  is_substituted_ = true;
}

void Engine::replace_operand(Step& step, int depth, py::object value) {
  segmenter_.save_operand(step, depth);
  step.put(depth, std::move(value));
}

void Engine::replace_result(const Step& step, py::object result) {
  stepper_->after(step, [result = std::move(result)](Step& next) { next.put(0, result); });
}

bool Engine::is_called_from(py::handle codes) const {
  const Frame caller = Frame::current();
  return !segmenter_.is_base(caller) && std::ranges::count(items_of(codes), caller.code.ptr()) > 0;
}

bool Engine::is_called_by_user() {
  const Frame caller = Frame::current();
  return caller.raw == nullptr || author_of(caller.code) == Author::User;
}

Author Engine::author_of(py::handle code) {
  if (const auto known = authors_.find(code.ptr()); known != authors_.end()) return known->second;
  return authors_[code.ptr()] = find_author(code);
}

}  // namespace fxx::compile
