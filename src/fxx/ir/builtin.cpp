#include "fxx/ir/builtin.h"

#include <array>
#include <cmath>

namespace fxx {
namespace {

constexpr std::array kBuiltins = {
#define FXX_INFO(name, ...) BuiltinInfo{__VA_ARGS__},
    FXX_BUILTINS(FXX_INFO)
#undef FXX_INFO
};

void check_fits(bool fits) { TORCH_CHECK(fits, "an integer in this graph outgrew 64 bits"); }

template <class T>
void check_divisor(T divisor) {
  TORCH_CHECK(divisor != 0, "division by zero");
}

int64_t to_int(double whole) {
  check_fits(whole >= -0x1p63 && whole < 0x1p63);
  return static_cast<int64_t>(whole);
}

// Each operation below has an overload for integers and one for floats.

int64_t add(int64_t a, int64_t b) {
  check_fits(!__builtin_add_overflow(a, b, &a));
  return a;
}
double add(double a, double b) { return a + b; }

int64_t sub(int64_t a, int64_t b) {
  check_fits(!__builtin_sub_overflow(a, b, &a));
  return a;
}
double sub(double a, double b) { return a - b; }

int64_t mul(int64_t a, int64_t b) {
  check_fits(!__builtin_mul_overflow(a, b, &a));
  return a;
}
double mul(double a, double b) { return a * b; }

// The remainder takes the sign of the divisor, and the quotient rounds down to match.
int64_t mod(int64_t a, int64_t b) {
  check_divisor(b);
  const int64_t rest = b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
double mod(double a, double b) {
  check_divisor(b);
  const double rest = std::fmod(a, b);
  if (rest == 0) return std::copysign(0.0, b);
  return (rest < 0) != (b < 0) ? rest + b : rest;
}

int64_t floor_div(int64_t a, int64_t b) {
  check_divisor(b);
  if (b == -1) return sub(int64_t{0}, a);
  return (a / b) - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}
double floor_div(double a, double b) { return std::round((a - mod(a, b)) / b); }

double power(double a, double b) {
  if (b < 0) check_divisor(a);
  TORCH_CHECK(!(a < 0) || b == std::floor(b), "a negative number has no real fractional power");
  const double result = std::pow(a, b);
  TORCH_CHECK(std::isfinite(result) || !std::isfinite(a) || !std::isfinite(b),
              "a power in this graph is too large for a float");
  return result;
}
int64_t power(int64_t base, int64_t exponent) {
  TORCH_CHECK(exponent >= 0, "an integer power in this graph has a negative exponent");
  int64_t result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) result = mul(result, base);
    if (exponent > 1) base = mul(base, base);
  }
  return result;
}

int64_t negate(int64_t a) { return sub(int64_t{0}, a); }
double negate(double a) { return -a; }

c10::Scalar bitwise(Builtin builtin, const c10::Scalar& a, const c10::Scalar& b) {
  TORCH_CHECK_TYPE(!a.isFloatingPoint() && !b.isFloatingPoint(), "& and | take no floats");
  const int64_t bits = builtin == Builtin::And ? a.toLong() & b.toLong() : a.toLong() | b.toLong();
  return a.isBoolean() && b.isBoolean() ? c10::Scalar(bits != 0) : c10::Scalar(bits);
}

template <class T>
c10::Scalar evaluate_as(Builtin builtin, T a, T b) {
  const auto real = static_cast<double>(a);
  const auto whole = [&](double rounded) -> int64_t {
    if constexpr (std::is_integral_v<T>) return a;
    return to_int(rounded);
  };
  switch (builtin) {
    case Builtin::Add: return add(a, b);
    case Builtin::Sub: return sub(a, b);
    case Builtin::Mul: return mul(a, b);
    case Builtin::TrueDiv: check_divisor(b); return real / static_cast<double>(b);
    case Builtin::FloorDiv: return floor_div(a, b);
    case Builtin::Mod: return mod(a, b);
    case Builtin::Pow: return power(a, b);
    case Builtin::Min: return b < a ? b : a;
    case Builtin::Max: return b > a ? b : a;
    case Builtin::Eq: return a == b;
    case Builtin::Ne: return a != b;
    case Builtin::Lt: return a < b;
    case Builtin::Le: return a <= b;
    case Builtin::Not: return a == 0;
    case Builtin::Neg: return negate(a);
    case Builtin::Abs: return std::signbit(real) ? negate(a) : a;
    case Builtin::Float: return real;
    case Builtin::Trunc: return whole(std::trunc(real));
    case Builtin::Floor: return whole(std::floor(real));
    case Builtin::Ceil: return whole(std::ceil(real));
    case Builtin::Round: return whole(std::nearbyint(real));
    case Builtin::Sqrt: TORCH_CHECK_VALUE(!(real < 0), "math domain error"); return std::sqrt(real);
    default: break;
  }
  TORCH_INTERNAL_ASSERT(false, info(builtin).function, " is not arithmetic");
}

}  // namespace

const BuiltinInfo& info(Builtin builtin) { return kBuiltins.at(static_cast<size_t>(builtin)); }

c10::Scalar evaluate(Builtin builtin, const c10::Scalar& a, const c10::Scalar& b) {
  if (builtin == Builtin::And || builtin == Builtin::Or) return bitwise(builtin, a, b);
  if (a.isFloatingPoint() || b.isFloatingPoint()) {
    return evaluate_as(builtin, a.toDouble(), b.toDouble());
  }
  return evaluate_as(builtin, a.toLong(), b.toLong());
}

}  // namespace fxx
