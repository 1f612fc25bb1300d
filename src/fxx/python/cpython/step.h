// An instruction that is about to run, with its operands on the frame's real value stack.
#pragma once

#include <c10/util/SmallVector.h>

#include "fxx/python/cpython/bytecode.h"
#include "fxx/python/cpython/frames.h"
#include "fxx/python/cpython/slot.h"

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
  py::handle peek(int depth = 0) const { return (top_ - depth)->get(); }
  /// Whether the reference count of that value includes the stack's reference.
  bool counts(int depth) const { return (top_ - depth)->is_counted(); }
  void put(int depth, py::object value) { (top_ - depth)->replace(std::move(value)); }

  /// A `CallOperands` or a `CallSpread`. A method is split into its function and its `self`.
  struct CallOperands {
    py::handle function;
    py::handle self;  ///< May be null.
    /// The arguments, or the tuple and any dict that hold them.
    c10::SmallVector<PyObject*, 8> values;

    /// The object that a method is called on, whether it is written in Python or in C.
    py::handle receiver() const {
      return self || !PyCFunction_Check(function.ptr()) ? self
                                                        : PyCFunction_GET_SELF(function.ptr());
    }
  };
  CallOperands call() const;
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
  Slot* top_;
};

}  // namespace fxx
