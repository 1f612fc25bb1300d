// How a segment ends before the call does.
//
// Mostly the engine sees the trouble before the instruction has done anything. It then copies the
// frames into a continuation, and unwinds the real ones by raising an exception at each instruction
// that they try to run, so that no handler does. If the instruction is already under way, the
// segment is lost: the engine lets the instruction end and unwinds then, and the next capture
// breaks before it.
#include <algorithm>

#include "fxx/python/compile/cache/cache.h"
#include "fxx/python/compile/engine/engine.h"
#include "fxx/python/compile/rules/support.h"
#include "fxx/python/convert/hooks.h"

namespace fxx::compile {
namespace {

/// An opaque call runs again each time, so it may do what the engine cannot follow.
bool matters_in_opaque_call(Reason reason) {
  return reason == Reason::OutOfOrder || reason == Reason::CannotUndo || reason == Reason::TooLong;
}

/// An error in a graph restores grad mode and autocast too.
bool only_restores_mode(py::handle exit) {
  PyObject* function = PyMethod_Check(exit.ptr()) ? PyMethod_GET_FUNCTION(exit.ptr()) : exit.ptr();
  return std::ranges::count(items_of(hooks().MODE_EXITS), function) > 0;
}

/// `stack` gives the values of the frame, from the bottom.
bool has_handler(const Bytecode& code, int offset, c10::function_ref<py::handle(int)> stack) {
  for (const Instruction* handler = code.handler_at(offset); handler != nullptr;
       handler = code.handler_at(handler->offset)) {
    if (handler->op != Op::Catch) continue;  // It only cleans up the stack.
    const Instruction& first = *code.after(*handler);
    if (first.touch != Touch::Exit || !only_restores_mode(stack(first.depth - first.count)))
      return true;
  }
  return false;
}

}  // namespace

bool Engine::attempt(c10::function_ref<void()> analysis) {
  if (!is_recording()) {
    abort_if_due();
    return false;
  }
  const size_t written = side_effects.size() + reconstructor.size();
  std::optional<Refusal> refusal;
  try {
    analysis();
    return true;
  } catch (const Refusal& thrown) {
    refusal = thrown;
  } catch (...) {
    const py::error_already_set error = as_python_error(std::current_exception());
    if (!error.matches(PyExc_Exception)) throw error;
    refusal.emplace(Reason::UnknownInstruction,
                    c10::str("this, because of ", as_type(error.type())->tp_name, ": ",
                             std::string(py::str(error.value()))));
  }
  if (side_effects.size() + reconstructor.size() != written) note_progress();
  refuse(refusal->reason(), refusal->subject());
  return false;
}

void Engine::attempt_within_call(c10::function_ref<void()> analysis) {
  try {
    if (is_recording()) analysis();
  } catch (const Refusal& refusal) {
    give_up(refusal.reason(), refusal.subject());
  }
}

void Engine::refuse(Reason reason, std::string_view subject) {
  if (heap.phase() == Phase::Program || matters_in_opaque_call(reason)) break_off(reason, subject);
  abort_if_due();
}

void Engine::give_up(Reason reason, std::string_view subject) {
  const py::gil_scoped_acquire gil;
  note_progress();
  break_off(reason, subject);
}

Origin Engine::origin() {
  const py::gil_scoped_acquire gil;
  return {locator_.now()};
}

void Engine::break_off(Reason reason, std::string_view subject) {
  const Stepper::Switch off(false);
  if (!is_recording()) return;
  const bool is_passing = passes(reason);
  if (options_.fullgraph && !is_passing) {
    if (!refusal_) refusal_ = Refusal(reason, subject, origin());
    // If nothing catches the operator's error, the user should get that, and not this refusal.
    if (reason == Reason::CaughtOperatorError) return;
    recorder.stop();
    stage_ = Stage::Stopped;
    must_abort_ = true;
    return;
  }

  recorder.stop();
  const bool goes_on = stepper_ != nullptr && reason != Reason::TooLong && !is_passing;
  if (std::optional<Continuation> rest =
          goes_on && can_break_ ? segmenter_.snapshot() : std::nullopt) {
    entry_.break_cause = Refusal(reason, subject, origin()).what();
    // What follows a class statement would be captured anew for each new class. And a segment would
    // keep alive what `pop` and its like have taken out.
    const bool pops =
        reason == Reason::Finalizer && stepper_->position().instruction->op == Op::Call;
    entry_.abandons_frame = reason == Reason::UnknownInstruction || pops;
    return unwind(std::move(*rest));
  }
  refusal_ = Refusal(reason, subject, origin());
  const ResumePoint* place = goes_on ? segmenter_.last_chance() : nullptr;
  if (place == nullptr) return stop();
  late_breaks_.push_back(place);
  awaited_ = segmenter_.resumable();
  stage_ = Stage::Draining;
  pause_.reset();
}

void Engine::unwind(Continuation rest) {
  rest_ = std::move(rest);
  awaited_ = segmenter_.resumable();
  stage_ = Stage::Unwinding;
  must_abort_ = true;
}

void Engine::carry_on(const Step& step) {
  const Instruction& instruction = step.instruction();
  const bool is_awaited = std::ranges::count(awaited_, step.frame().raw) > 0;
  if (stage_ == Stage::Unwinding) {
    // A finalizer may have taken over the memory of a frame that is gone.
    if (instruction.starts) std::erase(awaited_, step.frame().raw);
    must_abort_ = is_awaited && !instruction.starts;
  } else if (stage_ == Stage::Draining && is_awaited && instruction.op != Op::Catch &&
             instruction.op != Op::Raise && instruction.begin == instruction.offset) {
    if (std::optional<Continuation> rest = segmenter_.snapshot()) unwind(std::move(*rest));
  }
  abort_if_due();
}

void Engine::break_if_known(const Step& step) {
  if (!cache_.may_break_at(step.frame().code, step.instruction().offset) ||
      segmenter_.is_in_handler()) {
    return;
  }
  const std::optional<Continuation> rest = segmenter_.snapshot();
  if (!rest) return;
  const Refusal* cause = cache_.late_break_at(rest->place);
  if (cause == nullptr) return;
  recorder.stop();
  entry_.break_cause = cause->what();
  unwind(*rest);
  abort_if_due();
}

void Engine::note_result(py::handle result) {
  note_progress();
  if (heap.phase() != Phase::Program || is_atom(result)) return;
  attempt([&] {
    heap.note_if_fresh(result);
    if (may_break() && heap.is_doubtful(result)) note_doubt(result);
  });
}

void Engine::note_doubt(py::handle result) {
  if (const ResumePoint* place = options_.fullgraph ? nullptr : segmenter_.last_chance())
    doubtful_.emplace_back(borrow(result), place);
}

void Engine::stop() {
  stage_ = Stage::Stopped;
  pause_.reset();
  if (stepper_ != nullptr) stepper_->stop();
}

void Engine::abort_if_due() {
  if (!std::exchange(must_abort_, false)) return;
  if (stage_ != Stage::Unwinding) stop();
  PyErr_SetNone(hooks().Abort.ptr());
  throw py::error_already_set();
}

bool Engine::has_handlers(const Continuation& start) {
  for (const ResumePoint* at = start.place; at != nullptr; at = at->caller) {
    const auto stack = [&](int index) -> py::handle {
      return start.slots[at->first_of_stack + index];
    };
    if (!is_machinery(author_of(at->code->code())) &&
        has_handler(*at->code, at->instruction->offset, stack)) {
      return true;
    }
  }
  return false;
}

bool Engine::would_notice_failure() {
  // There can be no break, and the error would not be a silent one.
  if (options_.fullgraph && recorder.mutations().irreversible) return false;
  return notes.has_effects || !side_effects.is_early() || would_handle_failure();
}

bool Engine::would_handle_failure() {
  if (began_with_handlers_) return true;
  const py::gil_scoped_acquire gil;
  const Stepper::Switch off(false);
  return std::ranges::any_of(segmenter_.frames(), [&](const Frame& frame) {
    const auto* code = as_code(frame.code);
    const auto stack = [&](int index) { return frame.slot(code->co_nlocalsplus + index); };
    return PyBytes_GET_SIZE(code->co_exceptiontable) > 0 && !is_machinery(author_of(frame.code)) &&
           has_handler(cache_.places.decoded(frame.code), frame.offset, stack);
  });
}

}  // namespace fxx::compile
