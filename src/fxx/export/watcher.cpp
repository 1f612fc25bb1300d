#include "fxx/export/watcher.h"

#include <c10/util/ScopeExit.h>

#include "fxx/export/module_calls.h"
#include "fxx/export/python_values.h"
#include "fxx/record/recorder.h"

namespace fxx {
namespace {

bool needs_steps(const CodeFacts& facts) {
  const Recorder* recorder = Recorder::listening();
  return facts.asks_identity || (facts.asks_type && recorder != nullptr && recorder->has_symbols());
}

void note_identity(Step& step) {
  static const py::handle id = import_forever("builtins", "id");
  static const py::handle is_same = import_forever("operator", "is_");
  static const py::handle is_other = import_forever("operator", "is_not");
  const Instruction& instruction = step.instruction();
  const py::handle callee = instruction.op == Op::Call ? step.call().function : py::handle();
  const bool is_asked = callee.is(id) || callee.is(is_same) || callee.is(is_other);
  const int count = instruction.op == Op::Is ? 2 : is_asked ? instruction.arg : 0;
  Stack tensors;
  for (int depth = 0; depth < count; ++depth) {
    if (!is_tensor(step.peek(depth))) return;
    step.put(depth, borrow(ModuleCalls::original_of(step.peek(depth))));
    tensors.emplace_back(as_tensor(step.peek(depth)));
  }
  if (Recorder* recorder = count > 0 ? Recorder::listening() : nullptr)
    recorder->host().note_condition({Condition::Kind::SameTensor}, tensors);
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
  if (!facts.is_users()) return;
  surroundings_.note_call(frame, facts, model_);
  if (stepper_ || !needs_steps(facts)) return;
  has_missed_steps_ |= run_ == Run::Audited;
  if (has_missed_steps_) return;
  stepper_ = std::make_unique<Stepper>(static_cast<Observer&>(*this));
  stepped_frame_ = frame.raw;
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

void Watcher::before(Step& step) {
  note_identity(step);
  if (is_call(step)) SizesAsInts::disguise_type(step);
  if (run_ != Run::Replay) return;
  sizes_.follow_text(step, *stepper_);
  if (probes_ != nullptr) probes_->before(step, *stepper_, callees_);
  if (is_call(step)) callees_.mute(step);
}

}  // namespace fxx
