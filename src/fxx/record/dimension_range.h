#pragma once

#include <algorithm>

#include "fxx/record/flat_program.h"
#include "fxx/shape/range.h"

namespace fxx {

/// The range for a dimension's symbol. It has at least two values, or there would be no symbol.
inline Range range_of(const FlatProgram::Dimension& dimension) {
  const auto low = static_cast<double>(dimension.admits_small ? 0 : dimension.min);
  return {low, std::max(static_cast<double>(dimension.max), low + 1)};
}

}  // namespace fxx
