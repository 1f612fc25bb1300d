// An instruction that is about to run, with its operands on the frame's real value stack.
#pragma once

#include <span>

#include "fxx/cpython/bytecode.h"
#include "fxx/cpython/frames.h"

namespace fxx {

class Step {
 public:
  Step(const Frame& frame, const Bytecode& code, const Instruction& instruction);

  const Frame& frame() const { return frame_; }
  const Bytecode& code() const { return code_; }
  const Instruction& instruction() const { return instruction_; }

  /// How many values the stack holds.
  int height() const { return instruction_.depth; }
  /// The top of the stack has depth 0.
  py::handle peek(int depth = 0) const { return *(top_ - depth); }
  void put(int depth, py::object value);

  /// A `Call` or a `CallSpread`. A method is split into its function and its `self`.
  struct Call {
    py::handle function;
    py::handle self;  ///< May be null.
    std::span<PyObject* const>
        values;  ///< The arguments, or the tuple and the dict that hold them.
  };
  Call call() const;
  /// What the program would say that it calls: a method is bound.
  py::object callee() const;
  void set_callee(py::object callee);
  /// The depths of the function and of `self`, one of which is empty for a plain function.
  std::pair<int, int> call_depths() const;

 private:
  int values_depth() const;

  Frame frame_;
  const Bytecode& code_;
  const Instruction& instruction_;
  PyObject** top_;
};

}  // namespace fxx
