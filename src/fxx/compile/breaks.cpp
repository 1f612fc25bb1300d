// How a segment ends before the call does.
//
// Mostly the engine sees the trouble before the instruction has done anything. It then copies the
// frames into a continuation, and unwinds the real ones by raising an exception at each instruction
// that they try to run, so that no handler does. If the instruction is already under way, the
// segment is lost: the engine lets the instruction end and unwinds then, and the next capture
// breaks before it.
#include <algorithm>

#include "fxx/compile/engine.h"
#include "fxx/compile/support.h"

namespace fxx::compile {
namespace {

/// An opaque call runs again each time, so it may do what the engine cannot follow.
bool matters_in_opaque_call(Reason reason) {
  return reason == Reason::OutOfOrder || reason == Reason::CannotUndo || reason == Reason::TooLong;
}

}  // namespace

bool Engine::attempt(c10::function_ref<void()> analysis) {
  if (!is_recording()) return abort_if_due(), false;
  const size_t written = journal.size() + builder.size();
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
  if (journal.size() + builder.size() != written) note_progress();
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

Refusal Engine::locate(Reason reason, std::string_view subject) {
  Origin origin;
  for (const Frame& frame : segmenter.frames()) {
    auto code = describe_code(borrow(frame.code), author_of(frame.code) == Author::User);
    origin.site = std::make_shared<CallSite>(CallSite{origin.site, std::move(code), frame.offset});
  }
  return Refusal(reason, subject, origin);
}

void Engine::break_off(Reason reason, std::string_view subject) {
  const Stepper::Switch off(false);
  if (!is_recording()) return;
  // The program is not to blame, and may fit one graph on the next call.
  const bool is_contended = reason == Reason::Contended;
  if (options_.fullgraph && !is_contended) {
    if (!refusal_) refusal_ = locate(reason, subject);
    // If nothing catches the operator's error, the user should get that, and not this refusal.
    if (reason == Reason::CaughtOperatorError) return;
    tape.stop();
    stage_ = Stage::Stopped;
    must_abort_ = true;
    return;
  }

  tape.stop();
  const bool goes_on = stepper_ != nullptr && reason != Reason::TooLong && !is_contended;
  if (std::optional<Continuation> rest =
          goes_on && can_break_ ? segmenter.snapshot() : std::nullopt) {
    entry.break_cause = locate(reason, subject).what();
    // What follows a class statement would be captured anew for each new class. And a segment would
    // keep alive what `pop` and its like have taken out.
    const bool pops =
        reason == Reason::Finalizer && stepper_->position().instruction->op == Op::Call;
    entry.abandons_frame = reason == Reason::UnknownInstruction || pops;
    return unwind(std::move(*rest));
  }
  refusal_ = locate(reason, subject);
  const Place* place = goes_on ? segmenter.last_chance() : nullptr;
  if (place == nullptr) return stop();
  late_breaks_.push_back(place);
  awaited_ = segmenter.resumable();
  stage_ = Stage::Draining;
  pause_.reset();
}

void Engine::unwind(Continuation rest) {
  rest_ = std::move(rest);
  awaited_ = segmenter.resumable();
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
    if (std::optional<Continuation> rest = segmenter.snapshot()) unwind(std::move(*rest));
  }
  abort_if_due();
}

void Engine::break_if_known(const Step& step) {
  if (!cache_.may_break_at(step.frame().code, step.instruction().offset) ||
      segmenter.is_in_handler()) {
    return;
  }
  const std::optional<Continuation> rest = segmenter.snapshot();
  if (!rest) return;
  const Refusal* cause = cache_.late_break_at(rest->place);
  if (cause == nullptr) return;
  tape.stop();
  entry.break_cause = cause->what();
  unwind(*rest);
  abort_if_due();
}

void Engine::note_result(py::handle result) {
  note_progress();
  if (heap.phase() != Phase::Program || is_atom(result)) return;
  attempt([&] {
    heap.note_if_fresh(result);
    if (options_.fullgraph || !heap.is_doubtful(result)) return;
    if (const Place* place = segmenter.last_chance()) doubtful_.emplace_back(borrow(result), place);
  });
}

void Engine::stop() {
  stage_ = Stage::Stopped;
  pause_.reset();
  if (stepper_ != nullptr) stepper_->stop();
}

void Engine::abort_if_due() {
  static const py::handle abort = support("Abort");
  if (!std::exchange(must_abort_, false)) return;
  if (stage_ != Stage::Unwinding) stop();
  PyErr_SetNone(abort.ptr());
  throw py::error_already_set();
}

}  // namespace fxx::compile
