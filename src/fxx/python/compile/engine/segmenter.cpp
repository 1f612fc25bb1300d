#include "fxx/python/compile/engine/segmenter.h"

#include <algorithm>

#include "fxx/python/compile/rules/support.h"
#include "fxx/python/convert/hooks.h"

namespace fxx::compile {

std::vector<Frame> Segmenter::frames() const {
  std::vector<Frame> frames;
  frames_below(base_, frames);
  return frames;
}

bool Segmenter::is_in_handler() const {
  return !py::reinterpret_steal<py::object>(PyErr_GetHandledException()).is(handled_at_start_);
}

void Segmenter::note_catch(const Step& step) {
  if (is_in_handler()) return;
  const auto trace = py::reinterpret_steal<py::object>(PyException_GetTraceback(step.peek().ptr()));
  catcher_ = {};
  if (trace && !trace.is_none()) catcher_ = {step.frame().raw, trace.attr("tb_lasti").cast<int>()};
}

void Segmenter::save_operand(const Step& step, int depth) {
  operands_.emplace_back(depth, borrow(step.peek(depth)));
}

std::optional<Wait> Segmenter::wait_of(const Frame& caller, const Frame& callee) const {
  // Their ids pass for constants, which holds only within one segment.
  if (!callee.is_of_plain_function_or_generator() ||
      std::ranges::count(items_of(hooks().ID_USERS), callee.code.ptr()) > 0) {
    return std::nullopt;
  }
  const py::handle generator = callee.generator();
  const Instruction* instruction =
      is_base(caller) ? nullptr : &places_.decoded(caller.code).at(caller.offset);
  if (instruction != nullptr && instruction->touch == Touch::Advance) {
    const int variables = as_code(caller.code)->co_nlocalsplus;
    if (!generator ||
        !caller.slot(variables + instruction->depth - instruction->count).is(generator))
      return std::nullopt;
    return instruction->count == 1 ? Wait::Loop : Wait::Send;
  }
  if (instruction != nullptr && instruction->op != Op::Call && instruction->op != Op::CallSpread)
    return std::nullopt;
  const auto link = links_.find(caller.raw);
  if (link == links_.end() || link->second != (generator ? generator : callee.function()).ptr())
    return std::nullopt;
  return generator ? Wait::Next : Wait::Return;
}

std::vector<const ResumePoint*> Segmenter::waiting_places(const std::vector<Frame>& frames,
                                                          size_t& depth) const {
  // Each break saves all the frames, so breaks all through a deep recursion would cost its square.
  constexpr size_t kMaxDepth = 256;
  std::vector<const ResumePoint*> places(start_.begin(), start_.end() - (start_.empty() ? 0 : 1));
  if (frames.size() <= places.size() || (start_.empty() && !wait_of(base_, frames[0]))) {
    depth = 0;
    return {};
  }
  for (depth = places.size() + 1; depth < std::min(frames.size(), kMaxDepth); ++depth) {
    const Frame& caller = frames[depth - 1];
    const std::optional<Wait> wait = wait_of(caller, frames[depth]);
    if (!wait) break;
    places.push_back(
        &places_.find(places.empty() ? nullptr : places.back(), caller.code, caller.offset, *wait));
  }
  return places;
}

std::optional<Continuation> Segmenter::snapshot() const {
  const std::vector<Frame> stack = frames();
  size_t depth = 0;
  const std::vector<const ResumePoint*> waiting = waiting_places(stack, depth);
  if (depth == 0 || depth < stack.size() || is_in_handler()) return std::nullopt;
  Continuation rest;
  for (size_t i = 0; i < waiting.size(); ++i) rest.push(*waiting[i], stack[i]);
  const Frame& innermost = stack.back();
  rest.push(places_.find(rest.place, innermost.code, innermost.offset, Wait::Nothing), innermost);
  for (const auto& [below_top, operand] : operands_) rest.slots.end()[-1 - below_top] = operand;
  return rest;
}

const ResumePoint* Segmenter::last_chance() const {
  std::vector<Frame> stack = frames();
  size_t depth = 0;
  const std::vector<const ResumePoint*> waiting = waiting_places(stack, depth);
  stack.resize(depth);
  // A continuation cannot hold an exception that is being handled, so the break comes before that.
  const auto catcher = std::ranges::find(stack, catcher_.first, &Frame::raw);
  if (catcher != stack.end() && is_in_handler()) {
    catcher->offset = catcher_.second;
    stack.erase(catcher + 1, stack.end());
  }
  if (stack.empty()) return nullptr;
  return &places_.find(stack.size() > 1 ? waiting[stack.size() - 2] : nullptr, stack.back().code,
                       stack.back().offset, Wait::Nothing);
}

std::vector<const _PyInterpreterFrame*> Segmenter::resumable() const {
  const std::vector<Frame> stack = frames();
  size_t depth = 0;
  waiting_places(stack, depth);
  std::vector<const _PyInterpreterFrame*> raw(depth);
  for (size_t i = 0; i < depth; ++i) raw[i] = stack[i].raw;
  return raw;
}

void Segmenter::begin_at(const Continuation& start) {
  Guards& guards = heap_.guards();
  for (const ResumePoint* at = start.place; at != nullptr; at = at->caller) {
    start_.insert(start_.begin(), at);
    const auto* code = as_code(at->code->code());
    const auto names = items_of(code->co_localsplusnames);
    for (size_t slot = at->first_slot; slot < at->end_slot; ++slot) {
      const size_t variable = slot - at->first_slot - ResumePoint::kFirstVariable;
      const bool is_result = slot + 1 == start.slots.size() && slot >= at->first_of_stack;
      const Path::Root root = slot == at->first_slot ? Path::Root::State
                              : is_result            ? Path::Root::Result
                                                     : Path::Root::Variable;
      guards.name(slot, {Path{start.place->id}.child(slot).hash, root},
                  variable < names.size()  ? borrow(names[variable])
                  : slot == at->first_slot ? borrow(code->co_name)
                                           : py::str("a value in the making"));
    }
  }
  start_slots_ = start.slots;
  handed_on_.assign(start.slots.size(), true);
}

void Segmenter::read_slot(size_t slot) {
  if (!handed_on_[slot]) return;
  handed_on_[slot] = false;
  const auto index =
      static_cast<int>(slot - start_.back()->first_slot - ResumePoint::kFirstVariable);
  // The result of a `yield from` may have taken its place.
  if (entered_.slot(index).is(start_slots_[slot]))
    entered_.set_slot(index, heap_.take(start_slots_[slot], slot));
}

void Segmenter::enter(const Frame& frame) {
  entered_ = frame;
  const ResumePoint& start = *start_.back();
  heap_.adopt(frame.function(), start.first_slot);
  heap_.enter_function(frame.function());
  if (const py::handle generator = frame.generator()) {
    heap_.adopt(generator, start.first_slot + 1);
    side_effects_.open_generator(generator);
  }
  for (size_t slot = start.first_of_stack; slot < start.end_slot; ++slot) read_slot(slot);
  handed_on_.resize(start.first_of_stack);

  // `super()` finds its arguments in the frame.
  const auto names = items_of(as_code(frame.code)->co_localsplusnames);
  const auto cell = std::ranges::find(names, "__class__", text_of);
  if (cell == names.end()) return;
  read_slot(start.first_slot + ResumePoint::kFirstVariable);
  read_slot(start.first_slot + ResumePoint::kFirstVariable + (cell - names.begin()));
  heap_.member(frame.slot(static_cast<int>(cell - names.begin())), offsetof(PyCellObject, ob_ref),
               *cell);
}

void Segmenter::leave() {
  handed_on_.resize(start_.back()->first_slot);
  start_.pop_back();
  entered_ = {};
}

void Segmenter::use_variables(const Step& step) {
  // They are about to become the contents of a generator.
  if (step.instruction().op == Op::Yield) {
    const ResumePoint& start = *start_.back();
    for (size_t slot = start.first_slot + ResumePoint::kFirstVariable; slot < start.first_of_stack;
         ++slot)
      read_slot(slot);
  }
  for (const auto [index, reads] : variables_of(step.instruction())) {
    if (index < 0) continue;
    const size_t slot = start_.back()->first_slot + ResumePoint::kFirstVariable + index;
    if (reads) read_slot(slot);
    handed_on_[slot] = false;
  }
}

}  // namespace fxx::compile
