#include "fxx/python/cpython/step.h"

#include "fxx/python/cpython/internals.h"

namespace fxx {
namespace {

/// Before 3.13, the empty slot of a call without `self` lies under the function.
constexpr bool kNullComesFirst = !kSince313;

}  // namespace

Step::Step(const Frame& frame, const Bytecode& code, const Instruction& instruction)
    : frame_(frame), code_(code), instruction_(instruction) {
  // Since 3.12 the interpreter keeps the stack pointer to itself while it reports an instruction.
  const int variables = as_code(frame.code)->co_nlocalsplus;
  top_ = internals::slots_of(frame.raw) + variables + height() - 1;
}

/// How many slots lie above the function and `self`.
int Step::values_depth() const {
  return (instruction_.op == Op::Call ? instruction_.arg : 1) + (instruction_.flag ? 1 : 0);
}

std::pair<int, int> Step::call_depths() const {
  const int upper = values_depth();
  return peek(upper + 1) ? std::pair(upper + 1, upper) : std::pair(upper, upper + 1);
}

Step::CallOperands Step::call() const {
  const auto [function, self] = call_depths();
  const int count = instruction_.op == Op::Call ? instruction_.arg : values_depth();
  CallOperands call{peek(function), peek(self)};
  for (int i = 1; i <= count; ++i) {
    if (const py::handle value = peek(values_depth() - i)) call.values.push_back(value.ptr());
  }
  if (!call.self && PyMethod_Check(call.function.ptr())) {
    call.self = PyMethod_GET_SELF(call.function.ptr());
    call.function = PyMethod_GET_FUNCTION(call.function.ptr());
  }
  return call;
}

py::object Step::callee() const {
  const auto [function, self] = call_depths();
  return peek(self) ? own(PyMethod_New(peek(function).ptr(), peek(self).ptr()))
                    : borrow(peek(function));
}

void Step::set_callee(py::object callee) {
  put(values_depth() + (kNullComesFirst ? 1 : 0), {});
  put(values_depth() + (kNullComesFirst ? 0 : 1), std::move(callee));
}

}  // namespace fxx
