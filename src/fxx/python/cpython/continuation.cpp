#include "fxx/python/cpython/continuation.h"

namespace fxx {
namespace {

/// A waiting frame has given up the operands that it passed on.
int height_of(const Bytecode& code, const Instruction& instruction, Wait wait) {
  if (wait == Wait::Return || wait == Wait::Next) return code.after(instruction)->depth - 1;
  return instruction.depth - (wait == Wait::Send ? 1 : 0);
}

}  // namespace

const Bytecode& ResumePoints::decoded(py::handle code) {
  if (const auto known = codes_.find(code.ptr()); known != codes_.end()) return *known->second;
  return *codes_.emplace(code.ptr(), std::make_unique<const Bytecode>(code)).first->second;
}

const ResumePoint& ResumePoints::find(const ResumePoint* caller, py::handle code, int offset,
                                      Wait wait) {
  const Bytecode& bytecode = decoded(code);
  const Instruction& instruction = bytecode.whole_at(offset);
  const ResumePoint*& known = by_key_[{caller, &instruction, wait}];
  if (known != nullptr) return *known;
  const size_t first = caller != nullptr ? caller->end_slot : 0;
  const size_t stack = first + ResumePoint::kFirstVariable + as_code(code)->co_nlocalsplus;
  known = &places_.emplace_back(caller, &bytecode, &instruction, wait, places_.size() + 1, first,
                                stack, stack + height_of(bytecode, instruction, wait));
  return *known;
}

void Continuation::push(const ResumePoint& at, const Frame& frame) {
  place = &at;
  slots.push_back(borrow(frame.function()));
  slots.push_back(borrow(frame.generator()));
  for (int i = 0; slots.size() < at.end_slot; ++i) slots.push_back(borrow(frame.slot(i)));
}

}  // namespace fxx
