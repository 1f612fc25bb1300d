// Recognizes a check: a branch that either raises or changes nothing. A capture can go on as if it
// had passed, and leave the checking to the graph.
#pragma once

#include <optional>

#include "fxx/python/cpython/bytecode.h"

namespace fxx {

struct Check {
  /// Which way to decide the condition. It is the way that does not raise, if the other is sure to.
  bool truth;
  /// Otherwise it leads to further conditions, as in `if a and b: raise`, and this is the offset at
  /// which they rejoin the other way.
  int join = -1;
};

/// Nothing unless the truth that `instruction` asks for decides a check.
std::optional<Check> find_check(const Bytecode& code, const Instruction& instruction);

/// A key for the constant that the function is about to return, or -1. The compiler copies such
/// endings.
int returned_constant(const Bytecode& code, const Instruction& at);

}  // namespace fxx
