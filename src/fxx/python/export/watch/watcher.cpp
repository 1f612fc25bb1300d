#include "fxx/python/export/watch/watcher.h"

#include <c10/util/ScopeExit.h>

#include "fxx/ir/words.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/export/capture/argument_attributes.h"
#include "fxx/python/export/capture/module_calls.h"
#include "fxx/python/model/channels.h"
#include "fxx/record/recorder.h"

namespace fxx {
namespace {

bool needs_steps(const CodeFacts& facts) {
  const Recorder* recorder = Recorder::listening();
  return facts.asks_identity || facts.asks_class ||
         (facts.asks_type && recorder != nullptr && recorder->has_symbols());
}

void note_identity(Step& step) {
  if (step.instruction().op != Op::Is || !is_tensor(step.peek(0)) || !is_tensor(step.peek(1)))
    return;
  for (const int depth : {0, 1})
    step.put(depth, borrow(ModuleCalls::original_of(step.peek(depth))));
  if (Recorder* recorder = Recorder::listening()) {
    recorder->host().note_condition({Condition::Kind::SameTensor},
                                    {as_tensor(step.peek(0)), as_tensor(step.peek(1))});
  }
}

/// An argument may be a `Tensor` in one call and a `Parameter` in the next.
void note_class(const Step& step) {
  static const py::handle class_name = interned("__class__");
  static const py::handle type = import_forever("builtins", "type");
  static const py::handle isinstance = import_forever("builtins", "isinstance");
  static const py::handle parameter = import_forever("torch.nn", "Parameter");
  const Instruction& instruction = step.instruction();
  const auto note = [](py::handle value) {
    ArgumentAttributes::note(ModuleCalls::original_of(value), class_name);
  };
  if (instruction.op == Op::LoadAttr && step.code().name(instruction.arg).is(class_name))
    note(step.peek());
  if (instruction.op != Op::Call) return;
  const Step::CallOperands call = step.call();
  if (call.function.is(type) && call.values.size() == 1) note(call.values[0]);
  if (!call.function.is(isinstance) || call.values.size() != 2) return;
  // A union keeps its classes in `__args__`.
  const py::object classes = py::getattr(call.values[1], "__args__", call.values[1]);
  if (classes.is(parameter) || (PyTuple_Check(classes.ptr()) && classes.contains(parameter) &&
                                !classes.contains(tensor_type())))
    note(call.values[0]);
}

}  // namespace

py::object Watcher::watch(c10::function_ref<py::object()> call) {
  const CallWatch calls(*this);
  if (run_ != Run::Replay) return call();
  stepper_ = std::make_unique<Stepper>(static_cast<Observer&>(*this));
  const auto stop = c10::make_scope_exit([this] { stepper_.reset(); });
  py::object result = call();
  sizes_.use_loose_text();
  return result;
}

void Watcher::begin(const Frame& frame) {
  const CodeFacts& facts = CodeFacts::of(frame.code);
  if (facts.author == Author::Python) note_channel(frame);
  if (!facts.is_users()) return;
  outer_state_.note_call(frame, facts, model_);
  if (stepper_ || !needs_steps(facts)) return;
  has_missed_steps_ |= run_ == Run::Audited;
  if (has_missed_steps_) return;
  stepper_ = std::make_unique<Stepper>(static_cast<Observer&>(*this));
  stepped_frame_ = frame.raw;
}

/// A queue or a stream may lie deeper than `OuterState` searches, but its library is called.
void Watcher::note_channel(const Frame& frame) {
  const auto* code = reinterpret_cast<PyCodeObject*>(frame.code.ptr());
  const py::handle self = code->co_argcount > 0 ? frame.local(0) : nullptr;
  if (self && is_channel(self)) outer_state_.note_channel();
}

void Watcher::end(const _PyInterpreterFrame* frame) noexcept {
  if (frame != stepped_frame_) return;
  const py::error_scope pending;
  stepper_.reset();
  stepped_frame_ = nullptr;
}

bool Watcher::watches(py::handle code) {
  const CodeFacts& facts = CodeFacts::of(code);
  return facts.is_users() && (run_ == Run::Replay || needs_steps(facts));
}

/// A first call may keep the answer of a program as a setting. The later calls tell.
bool Watcher::may_ask_program(const Step& step) const {
  return is_call(step) && runs_program(step.call().function) &&
         step.code().after(step.instruction())->op != Op::Drop &&
         (trials_ == nullptr || (trials_->changes_state && trials_->is_first_call));
}

/// No trial can stand in for what a channel gives, nor for the items that a loop or C code takes
/// from an iterator. One that the call has made itself begins anew each time.
void Watcher::refuse_consumption(Step& step) {
  if (step.height() > 0 && step.peek() && Py_REFCNT(step.peek().ptr()) == 1 && step.counts(0) &&
      is_channel(step.peek()))
    own_channels_.insert(step.peek().ptr());
  if (const py::handle channel = channel_read_by(step)) {
    if (own_channels_.contains(channel.ptr())) return;
    const bool only_waits =
        is_call(step) && step.code().after(step.instruction())->op == Op::Drop &&
        (Words("get input readline").contains(function_name(step.call().function)) ||
         runs_program(step.call().function));
    if (!only_waits) refuse(Reason::ChangingNumber);
    return Callees::skip(step);
  }
  const auto outlives_call = [&](py::handle value) {
    return PyIter_Check(value.ptr()) != 0 && !is_channel(value) &&
           std::ranges::count(items_of(outer_state_.sources()), value.ptr()) > 0;
  };
  const Instruction& instruction = step.instruction();
  bool consumes = (instruction.touch == Touch::Iterate || instruction.touch == Touch::Contains) &&
                  outlives_call(step.peek());
  if (is_call(step)) {
    const Step::CallOperands call = step.call();
    consumes = ((call.self && outlives_call(call.self)) ||
                std::ranges::any_of(call.values, outlives_call)) &&
               callees_.role_of(call.function) == Callees::Role::Harmless &&
               !is_type_test(call.function) &&
               !Words("next __next__ send").contains(function_name(call.function));
  }
  if (consumes) refuse(Reason::ChangingNumber);
}

bool Watcher::fills_own_queue(py::handle receiver) const {
  return own_channels_.contains(receiver.ptr()) && is_channel(receiver) &&
         py::hasattr(receiver, "put") && !py::hasattr(receiver, "_callmethod");
}

void Watcher::before(Step& step) {
  note_identity(step);
  if (CodeFacts::of(step.frame().code).asks_class) note_class(step);
  if (is_call(step)) SizesAsInts::disguise_type(step);
  if (run_ != Run::Replay) return;
  sizes_.follow_text(step, *stepper_);
  if (may_ask_program(step)) return;
  refuse_consumption(step);
  if (trials_ != nullptr) trials_->before(step, *stepper_, callees_);
  if (is_call(step) && !fills_own_queue(step.call().receiver())) callees_.mute(step);
}

}  // namespace fxx
