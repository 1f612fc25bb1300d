#include "fxx/python/cpython/bytecode.h"

#include <opcode.h>

#include <algorithm>
#include <array>
#include <ranges>
#include <string_view>

#include "fxx/python/cpython/python.h"

namespace fxx {
namespace {

struct Meaning {
  Op op = Op::Other;
  bool flag = false;
  int direction = 0;  ///< Of a jump.
};

/// By name, so that one table serves every version. A name that a version lacks is skipped.
constexpr auto kMeanings = std::to_array<std::pair<std::string_view, Meaning>>({
    {"LOAD_ATTR LOAD_METHOD", {Op::LoadAttr}},
    {"LOAD_CONST", {Op::LoadConstant}},
    {"LOAD_SMALL_INT", {Op::LoadConstant, true}},
    {"STORE_ATTR", {Op::StoreAttr}},
    {"STORE_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST STORE_DEREF STORE_GLOBAL STORE_NAME "
     "STORE_SUBSCR "
     "STORE_SLICE DELETE_FAST DELETE_DEREF DELETE_GLOBAL DELETE_NAME DELETE_ATTR DELETE_SUBSCR "
     "BEFORE_WITH LOAD_SPECIAL",
     {Op::StoreOther}},
    {"CALL", {Op::Call}},
    {"CALL_KW", {Op::Call, true}},
    {"CALL_FUNCTION_EX", {Op::CallSpread}},
    {"COMPARE_OP", {Op::Compare}},
    {"IS_OP", {Op::Is}},
    {"CONTAINS_OP", {Op::Contains}},
    {"UNARY_NOT", {Op::Not}},
    {"TO_BOOL NOP", {Op::Keep}},
    {"POP_TOP POP_ITER", {Op::Drop}},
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
    {"PUSH_EXC_INFO", {Op::Catch}},
});

struct Touching {
  Touch touch = Touch::Unknown;
  int count = 0;  ///< Or -1 if the argument gives it.
};

constexpr auto kTouches = std::to_array<std::pair<std::string_view, Touching>>({
    {"BUILD_CONST_KEY_MAP BUILD_LIST BUILD_SLICE BUILD_TUPLE CALL_INTRINSIC_1 "
     "CALL_INTRINSIC_2 CHECK_EG_MATCH CHECK_EXC_MATCH CLEANUP_THROW COPY COPY_FREE_VARS "
     "DELETE_FAST END_FOR END_SEND IS_OP JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT "
     "JUMP_FORWARD KW_NAMES LOAD_ASSERTION_ERROR LOAD_CLOSURE LOAD_CONST "
     "LOAD_FAST LOAD_FAST_AND_CLEAR LOAD_FAST_CHECK LOAD_FAST_LOAD_FAST MAKE_CELL MAKE_FUNCTION "
     "MATCH_MAPPING MATCH_SEQUENCE NOP POP_EXCEPT POP_JUMP_BACKWARD_IF_NONE "
     "POP_JUMP_BACKWARD_IF_NOT_NONE POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE "
     "POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE PRECALL PREP_RERAISE_STAR PUSH_EXC_INFO "
     "PUSH_NULL RERAISE RESUME RETURN_CONST RETURN_GENERATOR SET_FUNCTION_ATTRIBUTE "
     "STORE_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST SWAP YIELD_VALUE "
     "BUILD_INTERPOLATION BUILD_TEMPLATE LOAD_COMMON_CONSTANT LOAD_FAST_BORROW "
     "LOAD_FAST_BORROW_LOAD_FAST_BORROW LOAD_SMALL_INT",
     {Touch::Nothing}},
    {"LOAD_GLOBAL", {Touch::LoadGlobal}},
    {"STORE_GLOBAL", {Touch::StoreGlobal}},
    {"DELETE_GLOBAL", {Touch::DeleteGlobal}},
    {"LOAD_DEREF", {Touch::LoadCell}},
    {"STORE_DEREF", {Touch::StoreCell}},
    {"DELETE_DEREF", {Touch::DeleteCell}},
    {"LOAD_ATTR LOAD_METHOD", {Touch::LoadAttr}},
    {"LOAD_SUPER_ATTR", {Touch::LoadSuperAttr}},
    {"LOAD_SPECIAL", {Touch::LoadSpecial}},
    {"STORE_ATTR", {Touch::StoreAttr}},
    {"DELETE_ATTR", {Touch::DeleteAttr}},
    {"BINARY_SUBSCR", {Touch::LoadItem}},
    {"STORE_SUBSCR", {Touch::StoreItem}},
    {"DELETE_SUBSCR", {Touch::DeleteItem}},
    {"BINARY_SLICE", {Touch::LoadSlice}},
    {"STORE_SLICE", {Touch::StoreSlice}},
    {"UNARY_INVERT UNARY_NEGATIVE UNARY_POSITIVE", {Touch::Operands, 1}},
    {"SET_ADD", {Touch::Hash, 1}},
    {"BINARY_OP COMPARE_OP", {Touch::Operands, 2}},
    {"FORMAT_VALUE FORMAT_SIMPLE CONVERT_VALUE", {Touch::Format, 1}},
    {"FORMAT_WITH_SPEC", {Touch::Format, 2}},
    {"BUILD_STRING", {Touch::Join, -1}},
    {"BUILD_SET", {Touch::Hash, -1}},
    {"BUILD_MAP", {Touch::Keys, -1}},
    {"MAP_ADD", {Touch::Keys, 1}},
    {"CONTAINS_OP", {Touch::Contains}},
    {"UNARY_NOT TO_BOOL POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_FORWARD_IF_TRUE "
     "POP_JUMP_FORWARD_IF_FALSE POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_BACKWARD_IF_FALSE "
     "JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP",
     {Touch::Truth}},
    {"GET_LEN", {Touch::Length}},
    {"GET_ITER GET_YIELD_FROM_ITER LIST_EXTEND UNPACK_SEQUENCE UNPACK_EX DICT_UPDATE DICT_MERGE",
     {Touch::Iterate}},
    {"LIST_TO_TUPLE", {Touch::Iterate}},
    {"LIST_APPEND", {Touch::Append}},
    {"FOR_ITER", {Touch::Advance, 1}},
    {"SEND", {Touch::Advance, 2}},
    {"POP_TOP POP_ITER", {Touch::Drop}},
    {"SET_UPDATE", {Touch::Collect}},
    {"CALL CALL_KW", {Touch::Call}},
    {"CALL_FUNCTION_EX", {Touch::CallSpread}},
    {"BEFORE_WITH", {Touch::Enter}},
    {"WITH_EXCEPT_START", {Touch::Exit, kSince314 ? 5 : 4}},
    {"RAISE_VARARGS", {Touch::Raise, -1}},
    {"RETURN_VALUE", {Touch::Return}},
    {"MATCH_CLASS", {Touch::MatchClass}},
    {"MATCH_KEYS", {Touch::MatchKeys}},
    {"IMPORT_NAME", {Touch::Import}},
    {"IMPORT_FROM", {Touch::ImportFrom}},
});

/// A letter for each variable that the argument holds: read or write.
constexpr auto kVariables = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_AND_CLEAR DELETE_FAST MAKE_CELL LOAD_CLOSURE LOAD_DEREF "
     "STORE_DEREF DELETE_DEREF LOAD_FAST_BORROW",
     "r"},
    {"STORE_FAST", "w"},
    {"LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW_LOAD_FAST_BORROW", "rr"},
    {"STORE_FAST_LOAD_FAST", "wr"},
    {"STORE_FAST_STORE_FAST", "ww"},
});

template <class Entry, size_t kSize>
std::array<Entry, 256> by_opcode(
    const std::array<std::pair<std::string_view, Entry>, kSize>& rows) {
  std::array<Entry, 256> table;
  const auto numbers = import_forever("opcode", "opmap").cast<py::dict>();
  for (const auto& [names, entry] : rows) {
    for (const auto& name : std::views::split(names, ' ')) {
      const py::str key(name.data(), name.size());
      if (numbers.contains(key) && numbers[key].template cast<size_t>() < table.size())
        table.at(numbers[key].template cast<size_t>()) = entry;
    }
  }
  return table;
}

void interpret_touch(Instruction& instruction, int opcode) {
  static const auto kByOpcode = by_opcode(kTouches);
  constexpr int kFirstInPlace = NB_INPLACE_ADD;
  const auto [touch, count] = kByOpcode.at(opcode);
  instruction.opcode = opcode;
  instruction.touch = touch;
  instruction.count = count < 0 ? instruction.arg : count;
  if (touch == Touch::LoadGlobal) instruction.arg /= 2;
  if (touch == Touch::LoadSuperAttr) instruction.arg /= 4;
  if (opcode == BINARY_OP && instruction.arg >= kFirstInPlace) instruction.touch = Touch::InPlace;
#ifdef NB_SUBSCR
  if (opcode == BINARY_OP && instruction.arg == NB_SUBSCR) instruction.touch = Touch::LoadItem;
#endif
#ifdef FORMAT_VALUE
  if (opcode == FORMAT_VALUE && (instruction.arg & FVS_MASK) != 0) instruction.count = 2;
#endif
#ifdef CALL_INTRINSIC_1
  constexpr int kUnaryPositive = 5;
  if (opcode == CALL_INTRINSIC_1 && instruction.arg == kUnaryPositive) {
    instruction.touch = Touch::Operands;
    instruction.count = 1;
  }
#endif
}

/// Fills in what an instruction's argument means.
void interpret(Instruction& instruction, int opcode, int end) {
  static const auto kByOpcode = by_opcode(kMeanings);
  const Meaning& meaning = kByOpcode.at(opcode);
  interpret_touch(instruction, opcode);
  instruction.op = meaning.op;
  instruction.flag = meaning.flag;
  if (meaning.direction != 0) instruction.target = end + (2 * meaning.direction * instruction.arg);
  if (meaning.op == Op::Is || meaning.op == Op::Contains)
    instruction.flag = instruction.arg % 2 == 1;
  if (meaning.op == Op::CallSpread) instruction.flag = kSince314 || instruction.arg % 2 == 1;
  if (meaning.op == Op::Compare) instruction.flag = kSince313 && (instruction.arg & 16) != 0;
  if (meaning.op == Op::LoadAttr && kSince312) instruction.arg /= 2;
  if (opcode == COPY && instruction.arg == 1) instruction.op = Op::Keep;
#ifdef CALL_INTRINSIC_1
  constexpr int kListToTuple = 6;
  if (opcode == CALL_INTRINSIC_1 && instruction.arg == kListToTuple) {
    instruction.op = Op::ListToTuple;
    instruction.touch = Touch::Iterate;
  }
#endif
}

bool prepares_call([[maybe_unused]] int opcode) {
#ifdef PRECALL
  if (opcode == PRECALL) return true;
#endif
#ifdef KW_NAMES
  if (opcode == KW_NAMES) return true;
#endif
  return false;
}

/// Such a mark is only for monitoring tools, and counts as part of the branch before it.
bool marks_branch([[maybe_unused]] int opcode) {
#ifdef NOT_TAKEN
  if (opcode == NOT_TAKEN) return true;
#endif
  return false;
}

int stack_effect(int opcode, int arg, bool jumps) {
  if (opcode == RETURN_GENERATOR) return 1;  // A generator starts with the value that it was sent.
  // The compiler of 3.11 reckons as if the arguments were gone before the call.
  if (prepares_call(opcode)) return 0;
  if (opcode == CALL) return -arg - 1;
  return PyCompile_OpcodeStackEffectWithJump(opcode, arg, jumps ? 1 : 0);
}

struct ExceptionRange {
  int begin;
  int end;
  int handler;
  int depth;  ///< Of the stack, where the handler starts.
};

std::vector<ExceptionRange> exception_ranges(py::handle code) {
  std::vector<int> numbers = {0};
  for (const unsigned char byte :
       std::string_view(borrow<py::bytes>(as_code(code)->co_exceptiontable))) {
    numbers.back() = (numbers.back() * 64) + (byte % 64);
    if (byte % 128 < 64) numbers.push_back(0);
  }
  std::vector<ExceptionRange> ranges;
  // Start, length, handler, and the depth doubled, plus one if the position is pushed as well.
  for (size_t i = 0; i + 4 <= numbers.size(); i += 4) {
    ranges.push_back({numbers[i] * 2, (numbers[i] + numbers[i + 1]) * 2, numbers[i + 2] * 2,
                      (numbers[i + 3] / 2) + (numbers[i + 3] % 2) + 1});
  }
  return ranges;
}

}  // namespace

int depth_of_display(const Instruction& instruction) {
  constexpr std::array kAddOne = {LIST_APPEND, LIST_EXTEND, SET_ADD,
                                  SET_UPDATE,  DICT_UPDATE, DICT_MERGE};
  if (instruction.opcode == MAP_ADD) return instruction.arg + 1;
  return std::ranges::count(kAddOne, instruction.opcode) > 0 ? instruction.arg : 0;
}

std::array<VariableUse, 2> variables_of(const Instruction& instruction) {
  static const auto kByOpcode = by_opcode(kVariables);
  const std::string_view uses = kByOpcode.at(instruction.opcode);
  if (uses.empty()) return {};
  if (uses.size() == 1) return {VariableUse{instruction.arg, uses[0] == 'r'}};
  return {VariableUse{instruction.arg / 16, uses[0] == 'r'},
          VariableUse{instruction.arg % 16, uses[1] == 'r'}};
}

py::handle special_name(const Instruction& instruction) {
  static const std::array kNames = {interned("__enter__"), interned("__exit__"),
                                    interned("__aenter__"), interned("__aexit__")};
  return kNames.at(instruction.arg);
}

Bytecode::Bytecode(py::handle code) : code_(borrow(code)) {
  const auto bytes = own<py::bytes>(PyCode_GetCode(as_code(code)));
  const std::string_view raw(bytes);
  const int size = static_cast<int>(raw.size());
  const auto byte = [&](int at) -> int { return static_cast<unsigned char>(raw[at]); };
  std::vector<std::pair<int, int>> opcodes;
  for (int at = 0; at < size;) {
    const bool is_prepared = at > 0 && prepares_call(instructions_.back().opcode);
    Instruction& instruction = instructions_.emplace_back(
        Instruction{.offset = at, .begin = is_prepared ? instructions_.back().begin : at});
    for (; byte(at) == EXTENDED_ARG; at += 2)
      instruction.arg = (instruction.arg + byte(at + 1)) * 256;
    instruction.arg += byte(at + 1);
    const int opcode = opcodes.emplace_back(byte(at), instruction.arg).first;
    do at += 2;
    while (at < size && byte(at) == CACHE);
    interpret(instruction, opcode, at);
    if (at < size && marks_branch(byte(at))) at += 2;
    index_.resize(at / 2, instructions_.size() - 1);
  }
  const auto resume = std::ranges::find(instructions_, RESUME, &Instruction::opcode);
  if (instructions_.end() - resume > 1) resume[1].starts = true;
  find_depths(opcodes);
}

const Instruction& Bytecode::whole_at(int offset) const {
  const Instruction* instruction = &at(offset);
  while (prepares_call(instruction->opcode)) instruction = after(*instruction);
  return *instruction;
}

const Instruction* Bytecode::handler_at(int offset) const {
  for (const ExceptionRange& range : exception_ranges(code_)) {
    if (range.begin <= offset && offset < range.end) return &at(range.handler);
  }
  return nullptr;
}

void Bytecode::find_depths(const std::vector<std::pair<int, int>>& opcodes) {
  std::vector<std::pair<int, int>> pending;
  for (const ExceptionRange& range : exception_ranges(code_))
    pending.emplace_back(range.handler, range.depth);
  pending.emplace_back(0, 0);
  while (!pending.empty()) {
    auto [offset, depth] = pending.back();
    pending.pop_back();
    for (size_t i = index_.at(offset / 2); i < instructions_.size() && instructions_[i].depth < 0;
         ++i) {
      Instruction& instruction = instructions_[i];
      const auto [opcode, arg] = opcodes[i];
      instruction.depth = depth;
      if (instruction.target >= 0)
        pending.emplace_back(instruction.target, depth + stack_effect(opcode, arg, /*jumps=*/true));
      if (instruction.op == Op::Jump || instruction.op == Op::Return || instruction.op == Op::Raise)
        break;
      depth += stack_effect(opcode, arg, /*jumps=*/false);
    }
  }
}

py::handle Bytecode::name(int index) const {
  return PyTuple_GET_ITEM(as_code(code_)->co_names, index);
}

}  // namespace fxx
