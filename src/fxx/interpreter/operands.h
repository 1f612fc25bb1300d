// The arguments of a node, planned so that a call finds them quickly. Node `n` keeps its result in
// slot `n.id()`.
#pragma once

#include <vector>

#include "fxx/ir/graph.h"

namespace fxx {

struct Operand {
  enum class Kind : uint8_t { Constant, Copy, Move, List, Tuple };

  Kind kind = Kind::Constant;
  bool wrap_number = false;  ///< The slot holds a number, and the operator takes a tensor.
  uint32_t slot = 0;
  c10::IValue constant;
  c10::TypePtr item_type;
  std::vector<Operand> items;

  c10::IValue load(Stack& slots) const {
    if (wrap_number) [[unlikely]] {
      return load_slowly(slots);
    }
    switch (kind) {
      case Kind::Constant: return constant;
      case Kind::Copy: return slots[slot];
      case Kind::Move: return std::move(slots[slot]);
      default: return load_slowly(slots);
    }
  }

 private:
  c10::IValue load_slowly(Stack& slots) const;
};

/// For an operator there is one for each argument of its schema.
std::vector<Operand> plan_operands(const Node& node);
/// Whether a node calls an operator with arguments of the very types that its schema declares.
/// Python converts others, such as one number for a list of them.
bool fits_schema(const Node& node);
Stack load_each(const std::vector<Operand>& operands, Stack& slots);

}  // namespace fxx
