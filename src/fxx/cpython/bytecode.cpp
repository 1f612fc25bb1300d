#include "fxx/cpython/bytecode.h"

#include <opcode.h>

#include <array>
#include <ranges>
#include <string_view>

namespace fxx {
namespace {

constexpr bool kSince312 = PY_VERSION_HEX >= 0x030C0000;

struct Meaning {
  Op op = Op::Other;
  bool flag = false;
  int direction = 0;  ///< Of a jump.
};

/// By name, so that one table serves every version. A name that a version lacks is skipped.
constexpr auto kMeanings = std::to_array<std::pair<std::string_view, Meaning>>({
    {"LOAD_ATTR LOAD_METHOD", {Op::LoadAttr}},
    {"LOAD_CONST", {Op::LoadConstant}},
    {"STORE_ATTR", {Op::StoreAttr}},
    {"STORE_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST STORE_DEREF STORE_GLOBAL STORE_NAME "
     "STORE_SUBSCR "
     "STORE_SLICE DELETE_FAST DELETE_DEREF DELETE_GLOBAL DELETE_NAME DELETE_ATTR DELETE_SUBSCR "
     "BEFORE_WITH",
     {Op::StoreOther}},
    {"CALL", {Op::Call}},
    {"CALL_KW", {Op::Call, true}},
    {"CALL_FUNCTION_EX", {Op::CallSpread}},
    {"COMPARE_OP", {Op::Compare}},
    {"IS_OP", {Op::Is}},
    {"CONTAINS_OP", {Op::Contains}},
    {"UNARY_NOT", {Op::Not}},
    {"TO_BOOL NOP", {Op::Keep}},
    {"POP_TOP", {Op::Drop}},
    {"JUMP_FORWARD", {Op::Jump, false, 1}},
    {"JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT", {Op::Jump, false, -1}},
    {"POP_JUMP_IF_TRUE POP_JUMP_FORWARD_IF_TRUE JUMP_IF_TRUE_OR_POP", {Op::JumpIf, true, 1}},
    {"POP_JUMP_IF_FALSE POP_JUMP_FORWARD_IF_FALSE JUMP_IF_FALSE_OR_POP", {Op::JumpIf, false, 1}},
    {"POP_JUMP_BACKWARD_IF_TRUE", {Op::JumpIf, true, -1}},
    {"POP_JUMP_BACKWARD_IF_FALSE", {Op::JumpIf, false, -1}},
    {"POP_JUMP_IF_NONE POP_JUMP_FORWARD_IF_NONE", {Op::JumpIfNone, true, 1}},
    {"POP_JUMP_IF_NOT_NONE POP_JUMP_FORWARD_IF_NOT_NONE", {Op::JumpIfNone, false, 1}},
    {"POP_JUMP_BACKWARD_IF_NONE", {Op::JumpIfNone, true, -1}},
    {"POP_JUMP_BACKWARD_IF_NOT_NONE", {Op::JumpIfNone, false, -1}},
    {"FOR_ITER SEND", {Op::Loop, false, 1}},
    {"LIST_EXTEND", {Op::ListExtend}},
    {"LIST_APPEND", {Op::ListAppend}},
    {"LIST_TO_TUPLE", {Op::ListToTuple}},
    {"UNPACK_SEQUENCE", {Op::Unpack}},
    {"UNPACK_EX", {Op::UnpackStar}},
    {"YIELD_VALUE", {Op::Yield}},
    {"RETURN_VALUE", {Op::Return}},
    {"RETURN_CONST", {Op::Return, true}},
    {"RAISE_VARARGS RERAISE", {Op::Raise}},
});

const Meaning& meaning_of(int opcode) {
  static const auto kByOpcode = [] {
    std::array<Meaning, 256> table;
    const auto numbers = import_forever("opcode", "opmap").cast<py::dict>();
    for (const auto& [names, meaning] : kMeanings) {
      for (const auto& name : std::views::split(names, ' ')) {
        const py::str key(name.data(), name.size());
        if (numbers.contains(key) && numbers[key].cast<size_t>() < table.size())
          table.at(numbers[key].cast<size_t>()) = meaning;
      }
    }
    return table;
  }();
  return kByOpcode.at(opcode);
}

/// Fills in what an instruction's argument means.
void interpret(Instruction& instruction, int opcode, int end) {
  const Meaning& meaning = meaning_of(opcode);
  instruction.op = meaning.op;
  instruction.flag = meaning.flag;
  if (meaning.direction != 0) instruction.target = end + (2 * meaning.direction * instruction.arg);
  if (meaning.op == Op::Is || meaning.op == Op::Contains || meaning.op == Op::CallSpread)
    instruction.flag = instruction.arg % 2 == 1;
  if (meaning.op == Op::LoadAttr && kSince312) instruction.arg /= 2;
  if (opcode == COPY && instruction.arg == 1) instruction.op = Op::Keep;
#ifdef CALL_INTRINSIC_1
  constexpr int kListToTuple = 6;
  if (opcode == CALL_INTRINSIC_1 && instruction.arg == kListToTuple)
    instruction.op = Op::ListToTuple;
#endif
}

PyCodeObject* as_code(py::handle code) { return reinterpret_cast<PyCodeObject*>(code.ptr()); }

/// The offset and the stack depth at which each exception handler starts.
std::vector<std::pair<int, int>> handlers_of(py::handle code) {
  std::vector<int> numbers = {0};
  for (const unsigned char byte :
       std::string_view(borrow<py::bytes>(as_code(code)->co_exceptiontable))) {
    numbers.back() = (numbers.back() * 64) + (byte % 64);
    if (byte % 128 < 64) numbers.push_back(0);
  }
  std::vector<std::pair<int, int>> handlers;
  // Start, length, handler, and the depth doubled, plus one if the position is pushed as well.
  for (size_t i = 0; i + 4 <= numbers.size(); i += 4) {
    handlers.emplace_back(numbers[i + 2] * 2, (numbers[i + 3] / 2) + (numbers[i + 3] % 2) + 1);
  }
  return handlers;
}

}  // namespace

Bytecode::Bytecode(py::handle code) : code_(borrow(code)) {
  const auto bytes = own<py::bytes>(PyCode_GetCode(as_code(code)));
  const std::string_view raw(bytes);
  const int size = static_cast<int>(raw.size());
  const auto byte = [&](int at) -> int { return static_cast<unsigned char>(raw[at]); };
  std::vector<std::pair<int, int>> opcodes;
  int keywords = -1;
  for (int at = 0; at < size;) {
    Instruction& instruction = instructions_.emplace_back(Instruction{.offset = at});
    for (; byte(at) == EXTENDED_ARG; at += 2)
      instruction.arg = (instruction.arg + byte(at + 1)) * 256;
    instruction.arg += byte(at + 1);
    const int opcode = opcodes.emplace_back(byte(at), instruction.arg).first;
    do at += 2;
    while (at < size && byte(at) == CACHE);
    index_.resize(at / 2, instructions_.size() - 1);
    interpret(instruction, opcode, at);
#ifdef KW_NAMES
    if (opcode == KW_NAMES) keywords = instruction.arg;
#endif
    if (instruction.op == Op::Call) instruction.keywords = std::exchange(keywords, -1);
  }
  if (kSince312) find_depths(opcodes);
}

void Bytecode::find_depths(const std::vector<std::pair<int, int>>& opcodes) {
  std::vector<std::pair<int, int>> todo = handlers_of(code_);
  todo.emplace_back(0, 0);
  while (!todo.empty()) {
    auto [offset, depth] = todo.back();
    todo.pop_back();
    for (size_t i = index_.at(offset / 2); i < instructions_.size() && instructions_[i].depth < 0;
         ++i) {
      Instruction& instruction = instructions_[i];
      const auto [opcode, arg] = opcodes[i];
      instruction.depth = depth;
      if (instruction.target >= 0)
        todo.emplace_back(instruction.target,
                          depth + PyCompile_OpcodeStackEffectWithJump(opcode, arg, 1));
      if (instruction.op == Op::Jump || instruction.op == Op::Return || instruction.op == Op::Raise)
        break;
      // A generator starts with the value that it was sent.
      depth += opcode == RETURN_GENERATOR ? 1 : PyCompile_OpcodeStackEffectWithJump(opcode, arg, 0);
    }
  }
}

py::handle Bytecode::name(int index) const {
  return PyTuple_GET_ITEM(as_code(code_)->co_names, index);
}

py::handle Bytecode::constant(int index) const {
  return PyTuple_GET_ITEM(as_code(code_)->co_consts, index);
}

}  // namespace fxx
