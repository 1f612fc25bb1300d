// Interval arithmetic.
#pragma once

#include <limits>

#include "fxx/ir/builtin.h"

namespace fxx {

/// Inclusive bounds. An integer's are infinite where a double could not hold them exactly. A
/// float's are both finite, or else it may be anything, even NaN. A truth value is 0 or 1.
struct Range {
  static constexpr double kInfinity = std::numeric_limits<double>::infinity();
  double low = -kInfinity;
  double high = kInfinity;

  bool is_finite() const { return low > -kInfinity && high < kInfinity; }
  Range operator&(Range other) const;
  bool operator==(const Range&) const = default;
  /// The same for an integer, widened where a bound may have been rounded.
  Range whole() const;
};

Range integer_range(Builtin op, Range a, Range b);
/// For an operation with a float among its operands or as its result.
Range float_range(Builtin op, Range a, Range b);

}  // namespace fxx
