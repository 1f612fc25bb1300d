#include "fxx/python/cpython/resumed_frames.h"

#include <opcode.h>

#include <algorithm>

#include "fxx/python/cpython/generators.h"
#include "fxx/python/cpython/internals.h"
#include "fxx/python/cpython/stepper.h"

namespace fxx {
namespace {

using internals::push;

PyGenObject* raw_generator(const py::object& host) { return internals::as_generator(host.ptr()); }

_PyInterpreterFrame* raw_frame(const py::object& host) {
  return internals::frame_of(raw_generator(host));
}

bool is_suspended(const py::object& host) {
  return raw_generator(host)->gi_frame_state < FRAME_EXECUTING;
}

/// 3.14 crashes on yielding an empty slot or a bare number. So a stub has pads, which push a zero
/// for the `yield` after them, wherever the instruction may lead with such a slot on top. That is
/// never so at a handler, or after a turn of a loop. These are their offsets.
c10::SmallVector<int, 2> pads_of(const ResumePoint& place) {
  const Instruction& instruction = *place.instruction;
  const Op op = instruction.op;
  if (!kSince314 || op == Op::Loop || op == Op::Raise || op == Op::Return) return {};
  c10::SmallVector<int, 2> pads;
  if (op != Op::Jump) pads.push_back(place.code->after(instruction)->offset);
  if (instruction.target >= 0) pads.push_back(instruction.target);
  return pads;
}

/// Whether a stub can stop the frame after its instruction.
bool can_stop(const ResumePoint& place) {
  const Instruction& instruction = *place.instruction;
  if (instruction.op == Op::Yield) return false;
  // A `yield` needs a slot to take, if only a variable's.
  if (!kSince314) {
    return place.first_of_stack > place.first_slot + ResumePoint::kFirstVariable ||
           instruction.op == Op::Call || instruction.op == Op::CallSpread;
  }
  // The program's own generators have no spare slots.
  const auto* code = as_code(place.code->code());
  const int room = code->co_stacksize + ((code->co_flags & CO_GENERATOR) != 0 ? 0 : kSpareSlots);
  const auto pads = pads_of(place);
  return std::ranges::all_of(pads, [&](int pad) {
    const bool runs_into_instruction = pad <= instruction.offset && pad + 2 >= instruction.offset;
    const int pushed = std::ranges::count(pads, pad + 2) > 0 ? 2 : 1;
    return !runs_into_instruction && place.code->at(pad).depth + pushed <= room;
  });
}

py::object make_stub(const ResumePoint& place) {
  const py::handle code = place.code->code();
  auto* raw = as_code(code);
  std::string bytes = own<py::bytes>(PyCode_GetCode(raw));
  const Instruction* next = place.code->after(*place.instruction);
  const int end = next != nullptr ? next->offset : static_cast<int>(bytes.size());
  for (int at = 2 * (raw->_co_firsttraceable + 1); at < std::ssize(bytes); at += 2) {
    if (at < place.instruction->begin || at >= end)
      bytes.replace(at, 2, {static_cast<char>(YIELD_VALUE), 0});
  }
#ifdef LOAD_SMALL_INT
  bytes += {static_cast<char>(YIELD_VALUE), 0};
  for (const int pad : pads_of(place)) {
    if (pad != place.instruction->offset)
      bytes.replace(pad, 2, {static_cast<char>(LOAD_SMALL_INT), 0});
  }
#endif
  return code.attr("replace")(py::arg("co_code") = py::bytes(bytes));
}

/// Undoes what a stub did to stop, with the `yield` at `offset`, and gives where the frame stands.
int undo_stop(const ResumePoint& place, _PyInterpreterFrame* frame, py::object yielded,
              int offset) {
  if (pads_of(place).empty() || PyExceptionInstance_Check(yielded.ptr())) {
    push(frame, std::move(yielded));
    return offset;
  }
  // Both ways of a branch have one depth, so a slot too many means that it ran through two pads.
  const int height =
      internals::slot_count(frame) -
      static_cast<int>(place.first_of_stack - place.first_slot - ResumePoint::kFirstVariable);
  if (height == place.code->at(offset - 2).depth) return offset - 2;
  internals::pop(frame);
  return offset - 4;
}

/// The code unit that a frame must point at to go on from `place`, or to raise there. Since 3.13 a
/// frame points at the instruction that comes next, and not at the one before it.
int unit_to_resume(const ResumePoint& place, bool raises) {
  const Instruction& instruction = *place.instruction;
  if (!raises) return (instruction.begin / 2) - (kSince313 ? 0 : 1);
  // It also looks for the handler one unit earlier. A call has the handler of its arguments.
  return (instruction.offset / 2) + (kSince313 && place.wait == Wait::Nothing ? 1 : 0);
}

/// A profiler will see the frame return, so it must see it begin.
void tell_profiler(const py::object& host) {
  PyThreadState* thread = PyThreadState_Get();
  if (thread->c_profilefunc == nullptr || thread->tracing != 0) return;
  const py::object frame = host.attr("gi_frame");
  PyThreadState_EnterTracing(thread);
  if (thread->c_profilefunc(thread->c_profileobj, reinterpret_cast<PyFrameObject*>(frame.ptr()),
                            PyTrace_CALL, Py_None) != 0) {
    PyErr_WriteUnraisable(frame.ptr());
  }
  PyThreadState_LeaveTracing(thread);
}

py::error_already_set stop_iteration(const py::object& value) {
  PyErr_SetObject(PyExc_StopIteration, py::handle(PyExc_StopIteration)(value).ptr());
  return {};
}

}  // namespace

ResumedFrames::ResumedFrames(ResumePoints& places, const Continuation& from) : places_(places) {
  const auto* slots = reinterpret_cast<PyObject* const*>(from.slots.data());
  for (const ResumePoint* at = from.place; at != nullptr; at = at->caller) {
    const py::object& generator = from.slots[at->first_slot + 1];
    py::object host = generator ? generator : blank_generator(at->code->code());
    load_frame(host, slots[at->first_slot],
               {slots + at->first_slot + ResumePoint::kFirstVariable, slots + at->end_slot});
    internals::point_at(raw_frame(host), at->instruction->offset / 2);
    raw_generator(host)->gi_frame_state = FRAME_EXECUTING;
    hosts_.push_back({std::move(host), at});
  }
  std::ranges::reverse(hosts_);
}

// NOLINTNEXTLINE(bugprone-exception-escape): emptying a frame allocates nothing.
ResumedFrames::~ResumedFrames() {
  for (const Host& host : hosts_) set_generator_state(host.generator, {});
}

Frame ResumedFrames::innermost() const { return frame_of_generator(hosts_.back().generator); }

/// Null if the frame raised, and then `error_` is set.
py::object ResumedFrames::evaluate() {
  const py::object& host = hosts_.back().generator;
  PyGenObject* generator = raw_generator(host);
  PyThreadState* thread = PyThreadState_Get();
  internals::point_at(raw_frame(host), unit_to_resume(place(), error_.has_value()));

  // The callers only wait, but whoever looks at the call stack must find them.
  _PyInterpreterFrame* const outside = internals::innermost_frame();
  const auto callers = std::span(hosts_.data(), hosts_.size() - 1);
  for (const Host& caller : callers) {
    _PyInterpreterFrame* frame = raw_frame(caller.generator);
    frame->previous = std::exchange(internals::innermost_frame(), frame);
  }
  const bool raises = error_.has_value();
  if (!raises) tell_profiler(host);
  if (error_) error_->restore();
  error_.reset();
  _PyErr_StackItem* const outer_handlers = thread->exc_info;
  generator->gi_exc_state.previous_item = std::exchange(thread->exc_info, &generator->gi_exc_state);
  PyObject* outcome = _PyEval_EvalFrameDefault(thread, raw_frame(host), raises ? 1 : 0);
  thread->exc_info = outer_handlers;
  generator->gi_exc_state.previous_item = nullptr;
  if (generator->gi_frame_state == FRAME_EXECUTING) generator->gi_frame_state = FRAME_COMPLETED;
  internals::innermost_frame() = outside;
  for (const Host& each : hosts_) raw_frame(each.generator)->previous = nullptr;

  if (outcome == nullptr && !is_suspended(host)) error_.emplace();
  return py::reinterpret_steal<py::object>(outcome);
}

void ResumedFrames::finish_frame() {
  Stepper::take_in(hosts_.back().generator);
  py::object outcome = evaluate();
  hand_over(std::move(outcome), is_suspended(hosts_.back().generator));
}

void ResumedFrames::step() {
  const ResumePoint& at = place();
  if (!error_ && !can_stop(at)) return finish_frame();
  if (!at.stub) at.stub = make_stub(at);

  const py::object& host = hosts_.back().generator;
  _PyInterpreterFrame* frame = raw_frame(host);
  internals::set_code(frame, at.stub.ptr());
  py::object outcome = evaluate();
  const int unit = _PyInterpreterFrame_LASTI(frame);
  internals::set_code(frame, at.code->code().ptr());
  internals::point_at(frame, unit);
  if (!is_suspended(host)) return hand_over(std::move(outcome), /*yielded=*/false);
  raw_generator(host)->gi_frame_state = FRAME_EXECUTING;
  move_to(undo_stop(at, frame, std::move(outcome), 2 * (kSince313 ? unit - 1 : unit)));
}

void ResumedFrames::hand_over(py::object outcome, bool yielded) {
  const bool is_generator = innermost().generator().ptr() != nullptr;
  hosts_.pop_back();
  if (error_ && is_generator && error_->matches(PyExc_StopIteration)) {
    py::raise_from(*error_, PyExc_RuntimeError, "generator raised StopIteration");
    error_.emplace();
  }
  if (is_done()) {
    result_ = std::move(outcome);
    return;
  }
  if (error_) return;

  const ResumePoint& at = place();
  _PyInterpreterFrame* frame = raw_frame(hosts_.back().generator);
  if (yielded || at.wait == Wait::Return) {
    push(frame, std::move(outcome));
    move_to(at.code->after(*at.instruction)->offset);
  } else if (at.wait == Wait::Next) {
    error_ = stop_iteration(outcome);
  } else if (at.wait == Wait::Loop) {
    move_to(at.instruction->offset);  // It will find the generator exhausted.
  } else {
    if (!kSince312) internals::pop(frame);
    push(frame, std::move(outcome));
    move_to(at.instruction->target);
  }
}

void ResumedFrames::move_to(int offset) {
  const ResumePoint*& at = hosts_.back().place;
  at = &places_.find(at->caller, at->code->code(), offset, Wait::Nothing);
}

bool ResumedFrames::is_in_handler() const {
  const PyObject* handled = raw_generator(hosts_.back().generator)->gi_exc_state.exc_value;
  return (handled != nullptr && handled != Py_None) || place().instruction->op == Op::Catch ||
         place().instruction->op == Op::Raise;
}

bool ResumedFrames::is_held() const {
  return std::ranges::any_of(hosts_, [](const Host& host) {
    const _PyInterpreterFrame* frame = raw_frame(host.generator);
    return frame->f_locals != nullptr ||
           (frame->frame_obj != nullptr && Py_REFCNT(frame->frame_obj) > 1);
  });
}

void ResumedFrames::settle() {
  while (!is_done()) {
    if (error_ || is_in_handler()) {
      step();
    } else if (is_held()) {
      finish_frame();
    } else {
      return;
    }
  }
}

py::object ResumedFrames::take_result() {
  if (error_) throw *error_;
  return std::move(result_);
}

Continuation ResumedFrames::freeze() const {
  Continuation frozen;
  for (const Host& host : hosts_) frozen.push(*host.place, frame_of_generator(host.generator));
  return frozen;
}

}  // namespace fxx
