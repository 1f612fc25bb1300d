#include "fxx/shape/range.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace fxx {
namespace {

Range truth(bool always, bool never) { return {always ? 1.0 : 0.0, never ? 0.0 : 1.0}; }

/// For a function that is monotonic in each operand.
template <class F>
Range corners(Range a, Range b, const F& f) {
  const auto [low, high] = std::ranges::minmax(
      std::array{f(a.low, b.low), f(a.low, b.high), f(a.high, b.low), f(a.high, b.high)});
  return {low, high};
}

Range floor_quotient(Range a, Range b) {
  // Division by zero raises, so it has no value to bound.
  if (b.low < 0 || b.high < 1) return {};
  return corners(a, {std::max(b.low, 1.0), std::min(b.high, 0x1p53)}, [](double x, double y) {
    if (std::isinf(x)) return x;
    return evaluate(Builtin::FloorDiv, static_cast<int64_t>(x), static_cast<int64_t>(y)).toDouble();
  });
}

}  // namespace

Range Range::operator&(Range other) const {
  return {std::max(low, other.low), std::min(high, other.high)};
}

Range Range::whole() const {
  constexpr double kExact = 0x1p53;
  const auto lower = [](double bound) {
    return bound > -kExact ? std::min(std::ceil(bound), kExact - 1) : -kInfinity;
  };
  return {lower(low), -lower(-high)};
}

Range integer_range(Builtin op, Range a, Range b) {
  const bool apart = a.high < b.low || b.high < a.low;
  const bool same = a.low == b.high && a.high == b.low;
  switch (op) {
    case Builtin::Add: return {a.low + b.low, a.high + b.high};
    case Builtin::Sub: return {a.low - b.high, a.high - b.low};
    case Builtin::Mul:
      return corners(a, b, [](double x, double y) { return x == 0 || y == 0 ? 0 : x * y; });
    case Builtin::FloorDiv: return floor_quotient(a, b);
    case Builtin::Mod: return b.low >= 0 && b.high > 0 ? Range{0, b.high - 1} : Range{};
    case Builtin::Pow: return a.low >= 0 ? Range{.low = std::min(a.low, 1.0)} : Range{};
    case Builtin::Min:
    case Builtin::And: return {std::min(a.low, b.low), std::min(a.high, b.high)};
    case Builtin::Max:
    case Builtin::Or: return {std::max(a.low, b.low), std::max(a.high, b.high)};
    case Builtin::Eq: return truth(same, apart);
    case Builtin::Ne: return truth(apart, same);
    case Builtin::Lt: return truth(a.high < b.low, a.low >= b.high);
    case Builtin::Le: return truth(a.high <= b.low, a.low > b.high);
    case Builtin::Not: return {1 - a.high, 1 - a.low};
    case Builtin::Neg: return {-a.high, -a.low};
    case Builtin::Abs: return {std::max({0.0, a.low, -a.high}), std::max(-a.low, a.high)};
    default: return {};
  }
}

// Rounding keeps the order of numbers, so the bounds go through the same operation as the value.
Range float_range(Builtin op, Range a, Range b) {
  if (!a.is_finite() || !b.is_finite()) return {};
  switch (op) {
    case Builtin::Float: return a;
    case Builtin::TrueDiv: return b.low > 0 || b.high < 0 ? corners(a, b, std::divides()) : Range{};
    case Builtin::Trunc: return {std::trunc(a.low), std::trunc(a.high)};
    case Builtin::Floor: return {std::floor(a.low), std::floor(a.high)};
    case Builtin::Ceil: return {std::ceil(a.low), std::ceil(a.high)};
    case Builtin::Round: return {std::nearbyint(a.low), std::nearbyint(a.high)};
    case Builtin::Sqrt: return a.low >= 0 ? Range{std::sqrt(a.low), std::sqrt(a.high)} : Range{};
    case Builtin::FloorDiv:
    case Builtin::Mod:
    case Builtin::Pow: return {};
    default: return integer_range(op, a, b);
  }
}

}  // namespace fxx
