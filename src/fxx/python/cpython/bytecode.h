// A function's instructions, in terms that are the same for every version of CPython.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "fxx/python/cpython/python.h"

namespace fxx {

enum class Op : uint8_t {
  Other,
  LoadConstant,  ///< `arg` indexes the constants, or with `flag` is the number itself.
  LoadAttr,      ///< `arg` indexes the names.
  StoreAttr,
  StoreOther,  ///< Any other assignment or deletion.
  Call,        ///< `arg` counts the arguments.
  CallSpread,  ///< `f(*args, **kwargs)`. `flag` says whether there is a slot for the keywords.
  Compare,     ///< `flag` says whether it also takes the truth of the result.
  Is,          ///< `flag` says whether it is negated.
  Contains,    ///< Likewise.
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
  Catch,  ///< It begins a handler.
};

/// What an instruction does to objects, where `Op` tells its part in the flow of values.
enum class Touch : uint8_t {
  Unknown,
  Nothing,
  LoadGlobal,  ///< `arg` indexes the names, here and for attributes and imports.
  StoreGlobal,
  DeleteGlobal,
  LoadCell,  ///< `arg` indexes the variables.
  StoreCell,
  DeleteCell,
  LoadAttr,
  LoadSuperAttr,  ///< Of `super`, the class and `self`.
  LoadSpecial,  ///< A method for `with`, from the class of the top. `special_name` gives its name.
  StoreAttr,
  DeleteAttr,
  LoadItem,
  StoreItem,
  DeleteItem,
  LoadSlice,  ///< Of a container, a start and a stop.
  StoreSlice,
  Operands,  ///< It compares or computes with the top `count` values.
  Hash,      ///< The top `count` values.
  Format,    ///< The value lies `count` - 1 below the top.
  Keys,      ///< It hashes the keys of the top `count` pairs.
  Join,      ///< The top `count` strings.
  InPlace,
  Contains,
  Truth,
  Length,
  Iterate,
  Advance,  ///< The iterator lies `count` - 1 below the top.
  Drop,
  Append,
  Collect,  ///< It hashes what the top yields.
  Call,
  CallSpread,
  Enter,
  Exit,  ///< It calls `__exit__` for an exception. The method lies `count` - 1 below the top.
  Raise,
  Return,
  MatchClass,
  MatchKeys,
  Import,
  ImportFrom,
};

struct Instruction {
  Op op = Op::Other;
  Touch touch = Touch::Unknown;
  bool starts = false;  ///< Whether it is the first that a call reports.
  uint8_t opcode = 0;
  int count = 0;
  bool flag = false;
  int arg = 0;
  int offset = 0;   ///< In bytes, of its first prefix.
  int begin = 0;    ///< The same, but a call begins with the instructions that prepare it.
  int target = -1;  ///< The offset that it may jump to.
  int depth = -1;   ///< Of the value stack before it.
};

/// A variable of the frame that an instruction names.
struct VariableUse {
  int index = -1;
  bool reads = true;  ///< False if it is only overwritten.
};
/// An index of -1 stands for none.
std::array<VariableUse, 2> variables_of(const Instruction& instruction);

/// The depth of the list, set or dict in the making that an instruction adds to, or 0.
int depth_of_display(const Instruction& instruction);

py::handle special_name(const Instruction& instruction);

class Bytecode {
 public:
  explicit Bytecode(py::handle code);

  py::handle code() const { return code_; }
  /// The instruction that an offset lies in.
  const Instruction& at(int offset) const { return instructions_[index_.at(offset / 2)]; }
  /// Likewise, but the call itself in place of an instruction that prepares it.
  const Instruction& whole_at(int offset) const;
  /// Null after the last one.
  const Instruction* after(const Instruction& instruction) const {
    return &instruction != &instructions_.back() ? &instruction + 1 : nullptr;
  }
  /// Where an exception at an offset leads, or null if it leaves the frame.
  const Instruction* handler_at(int offset) const;
  py::handle name(int index) const;

 private:
  void find_depths(const std::vector<std::pair<int, int>>& opcodes);

  py::object code_;
  std::vector<Instruction> instructions_;
  std::vector<uint32_t> index_;
};

}  // namespace fxx
