// A function's instructions, in terms that are the same for every version of CPython.
#pragma once

#include <cstdint>
#include <vector>

#include "fxx/cpython/python.h"

namespace fxx {

enum class Op : uint8_t {
  Other,
  LoadConstant,
  LoadAttr,  ///< `arg` indexes the names.
  StoreAttr,
  StoreOther,  ///< Any other assignment or deletion.
  Call,        ///< `arg` counts the arguments.
  CallSpread,  ///< `f(*args, **kwargs)`. `flag` says whether there are keywords.
  Compare,
  Is,        ///< `flag` says whether it is negated.
  Contains,  ///< Likewise.
  Not,
  Keep,  ///< It leaves the truth of the top of the stack as it is.
  Drop,
  Jump,
  JumpIf,      ///< It jumps if the truth of the top of the stack is `flag`.
  JumpIfNone,  ///< It jumps if whether the top is None is `flag`.
  Loop,        ///< It advances an iterator or a generator, and jumps when that has ended.
  ListExtend,  ///< The list lies `arg` below the top.
  ListAppend,
  ListToTuple,
  Unpack,      ///< Into `arg` variables.
  UnpackStar,  ///< The low byte of `arg` counts the variables before the star, and the rest those
               ///< after.
  Yield,
  Return,  ///< With `flag`, of the constant `arg`.

  Raise,
};

struct Instruction {
  Op op = Op::Other;
  bool flag = false;
  int arg = 0;
  int offset = 0;     ///< In bytes, of its first prefix.
  int target = -1;    ///< The offset that it may jump to.
  int depth = -1;     ///< Of the value stack before it, where the interpreter does not tell.
  int keywords = -1;  ///< The constant that names the last arguments of a call.
};

class Bytecode {
 public:
  explicit Bytecode(py::handle code);

  py::handle code() const { return code_; }
  /// The instruction that an offset lies in.
  const Instruction& at(int offset) const { return instructions_[index_.at(offset / 2)]; }
  /// Null after the last one.
  const Instruction* after(const Instruction& instruction) const {
    return &instruction != &instructions_.back() ? &instruction + 1 : nullptr;
  }
  py::handle name(int index) const;
  py::handle constant(int index) const;

 private:
  void find_depths(const std::vector<std::pair<int, int>>& opcodes);

  py::object code_;
  std::vector<Instruction> instructions_;
  std::vector<uint32_t> index_;
};

}  // namespace fxx
