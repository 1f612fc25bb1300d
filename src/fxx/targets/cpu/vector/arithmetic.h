// Each arithmetic instruction, as a loop over whole vectors. The formulas agree with ATen's CPU
// kernels on NaN, on the infinities and on the sign of zero.
#pragma once

#include <numbers>

#include "fxx/targets/cpu/vector/basics.h"

namespace fxx::kernels::CPU_CAPABILITY {

/// The coefficients begin with that of the highest power.
template <class T, size_t kCount>
C10_ALWAYS_INLINE Vec<T> polynomial(Vec<T> x, const std::array<double, kCount>& coefficients) {
  Vec<T> sum(coefficients[0]);
  unrolled<kCount - 1>([&](auto i) { sum = at::vec::fmadd(sum, x, Vec<T>(coefficients[i + 1])); });
  return sum;
}

/// Within two units of the last place. That of `at::vec` is a call, and much slower.
C10_ALWAYS_INLINE Vec<float> inline_exp(Vec<float> x) {
  using V = Vec<float>;
  // Lanes below this are masked. Computing a result that underflows is slow, and attention has
  // many.
  const V lowest(-104);
  const V bounded = at::vec::clamp_max(x, V(89));
  // Adding this rounds to an integer, and leaves that in the low bits.
  const V shifter(0x1.8p23F);
  const V shifted = at::vec::fmadd(bounded, V(std::numbers::log2e_v<float>), shifter);
  const V n = shifted - shifter;
  // The logarithm of 2 in two parts, of which the first multiplies without rounding.
  const V rest = at::vec::fmadd(n, V(2.12194440e-4F), at::vec::fmadd(n, V(-355.F / 512), bounded));
  // Taylor's series in two halves, which shortens the chain of dependent instructions.
  const V square = rest * rest;
  const V even = polynomial(square, std::array{1. / 720, 1. / 24, 1. / 2});
  const V odd = polynomial(square, std::array{1. / 5040, 1. / 120, 1. / 6});
  const V series = at::vec::fmadd(at::vec::fmadd(odd, rest, even), square, rest) + V(1);
#ifdef CPU_CAPABILITY_AVX512
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, lowest, _CMP_NLT_UQ), series, n);
#else
  // Two factors of 2^(n / 2) reach infinity and the subnormal numbers.
  using Ints = Vec<int32_t>;
  const V vanishes = x < lowest;
  const Ints exponent = at::vec::cast<int32_t>(V::blendv(shifted, shifter, vanishes)) -
                        at::vec::cast<int32_t>(shifter);
  const Ints half = exponent >> Ints(1);
  const auto power = [](Ints e) { return at::vec::cast<float>((e + Ints(127)) << Ints(23)); };
  return V::blendv(series * power(half) * power(exponent - half), V(0), vanishes);
#endif
}

template <class T>
struct Arithmetic {
  using V = Vec<T>;

  static V Neg(V x) { return x.neg(); }
  static V Abs(V x) { return x.abs(); }
  static V Sqrt(V x) { return x.sqrt(); }
  static V Rsqrt(V x) { return V(1) / x.sqrt(); }
  static V Exp(V x) {
    if constexpr (std::is_same_v<T, float>) {
      return inline_exp(x);
    } else {
      return x.exp();
    }
  }
  static V Expm1(V x) { return x.expm1(); }
  static V Log(V x) { return x.log(); }
  static V Log1p(V x) { return x.log1p(); }
  static V Sin(V x) { return x.sin(); }
  static V Cos(V x) { return x.cos(); }
  static V Tanh(V x) {
    if constexpr (std::is_same_v<T, double>) return x.tanh();
    // A minimax fit up to where the result rounds to 1, within three units of the last place.
    constexpr std::array kAbove = {1.33842795e-8, 2.06358145e-5, 3.49745736e-3, 0.133826867, 1.};
    constexpr std::array kBelow = {7.79024504e-7, 3.2885166e-4, 2.58843601e-2, 0.467160076, 1.};
    const V z = within(x, 9.5);
    return within(z * polynomial(z * z, kAbove) / polynomial(z * z, kBelow), 1);
  }
  static V Erf(V x) {
    if constexpr (std::is_same_v<T, double>) return x.erf();
    // The error of `at::vec` is absolute, so near zero Taylor's series takes over.
    const V series =
        polynomial(x * x, std::array{-1. / 1320, 1. / 216, -1. / 42, 1. / 10, -1. / 3, 1.});
    return V::blendv(x.erf(), x * series * V(2 * std::numbers::inv_sqrtpi), x.abs() < V(0.5));
  }
  static V Floor(V x) { return x.floor(); }
  static V Ceil(V x) { return x.ceil(); }
  static V Round(V x) { return x.round(); }
  static V Trunc(V x) { return x.trunc(); }

  static V Relu(V x) { return AtLeast(x, V(0)); }
  static V Relu6(V x) { return AtMost(Relu(x), V(6)); }
  static V Sigmoid(V x) { return V(1) / (V(1) + Exp(x.neg())); }
  static V Silu(V x) { return x / (V(1) + Exp(x.neg())); }
  static V normal_distribution(V x) {
    if constexpr (std::is_same_v<T, double>)
      return V(0.5) * (V(1) + (x * V(std::numbers::sqrt2 / 2)).erf());
    // A minimax fit up to this bound, where it rounds to 1. It is within 2e-7, as `at::vec` is with
    // an exponential.
    constexpr T kBound = 5.5;
    constexpr std::array kAbove = {1.11757242e-10, -2.20822862e-8, 3.24105508e-6, 1.70373693e-4,
                                   4.50916309e-3,  3.59222144e-2,  0.398942143};
    constexpr std::array kBelow = {6.23263913e-5, 1.83064223e-3, 2.90914923e-2, 0.256708205, 1.};
    const V z = within(x, kBound);
    const V share = (z * polynomial(z * z, kAbove) / polynomial(z * z, kBelow)) + V(0.5);
    return share & (x > V(-kBound));
  }
  static V Gelu(V x) { return x * normal_distribution(x); }
  static V GeluSlope(V x) {
    const V density = Exp(x * x * V(-0.5)) * V(std::numbers::inv_sqrtpi / std::numbers::sqrt2);
    return at::vec::fmadd(x, density, normal_distribution(x));
  }
  static V GeluTanhSlope(V x) {
    constexpr double kScale = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
    const V gate = Sigmoid(x * at::vec::fmadd(x * x, V(0.044715 * kScale), V(kScale)));
    const V inner = x * at::vec::fmadd(x * x, V(3 * 0.044715 * kScale), V(kScale));
    return at::vec::fmadd(gate * (V(1) - gate), inner, gate);
  }
  static V GeluTanh(V x) {
    constexpr double kScale = -2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
    return x / (V(1) + Exp(x * at::vec::fmadd(x * x, V(0.044715 * kScale), V(kScale))));
  }
  static V Hardsigmoid(V x) { return Relu6(x + V(3)) * V(1. / 6); }
  static V Hardswish(V x) { return x * Hardsigmoid(x); }

  static V ToHalf(V x) { return rounded<c10::Half>(x); }
  static V ToBFloat16(V x) {
    if constexpr (std::is_same_v<T, float>) {
      // To the nearest even, without leaving the lanes.
      using Bits = Vec<int32_t>;
      const Bits bits = at::vec::cast<int32_t>(x);
      const Bits half = Bits(0x7FFF) - ((bits & Bits(0x1'0000)) != Bits(0));
      return V::blendv(at::vec::cast<float>((bits + half) & Bits(~0xFFFF)), x, x.isnan());
    } else {
      return rounded<c10::BFloat16>(x);
    }
  }

  static V Add(V a, V b) { return a + b; }
  static V Sub(V a, V b) { return a - b; }
  static V Mul(V a, V b) { return a * b; }
  static V Div(V a, V b) { return a / b; }
  static V Pow(V a, V b) { return a.pow(b); }
  static V Maximum(V a, V b) { return at::vec::maximum(a, b); }
  static V Minimum(V a, V b) { return at::vec::minimum(a, b); }
  static V AtLeast(V x, V low) { return at::vec::clamp_min(x, low); }
  static V AtMost(V x, V high) { return at::vec::clamp_max(x, high); }
  static V Eq(V a, V b) { return a.eq(b); }
  static V Ne(V a, V b) { return a.ne(b); }
  static V Lt(V a, V b) { return a.lt(b); }
  static V Le(V a, V b) { return a.le(b); }

  static V MultiplyAdd(V a, V b, V c) { return at::vec::fmadd(a, b, c); }
  static V Where(V condition, V a, V b) { return V::blendv(a, b, condition == V(0)); }

 private:
  static V within(V x, T bound) { return AtMost(AtLeast(x, V(-bound)), V(bound)); }

  template <class Narrow>
  static V rounded(V x) {
    if constexpr (std::is_same_v<T, float>) {
      return std::get<0>(at::vec::convert_to_float(at::vec::convert_from_float<Narrow>(x, x)));
    } else {
      return x.map([](T number) -> T { return static_cast<Narrow>(static_cast<float>(number)); });
    }
  }
};

/// The vectors of one turn of a loop. With fewer, its counting would take longer than a sum.
constexpr int kTurn = 4;

/// A constant has the vectors of a single turn, and its mask of zero keeps the index there.
template <class T>
struct Source {
  const T* data;
  int64_t mask;

  Vec<T> at(int64_t turn, int64_t offset) const {
    return Vec<T>::loadu(data + (turn & mask) + offset);
  }
};

/// `count` is a whole number of vectors, and `result` may be one of the sources.
template <class T>
using Loop = void (*)(T* result, const std::array<Source<T>, 3>& sources, int64_t count);

template <size_t kArity, auto kFunction, class T>
Vec<T> apply_at(const std::array<Source<T>, 3>& sources, int64_t turn, int64_t offset) {
  const auto& [a, b, c] = sources;
  if constexpr (kArity == 1) {
    return kFunction(a.at(turn, offset));
  } else if constexpr (kArity == 2) {
    return kFunction(a.at(turn, offset), b.at(turn, offset));
  } else {
    return kFunction(a.at(turn, offset), b.at(turn, offset), c.at(turn, offset));
  }
}

template <class T, size_t kArity, auto kFunction>
[[gnu::flatten]] void loop(T* result, const std::array<Source<T>, 3>& sources, int64_t count) {
  const std::array<Source<T>, 3> own = sources;  // No store can change these.
  int64_t i = 0;
  // Most unary functions are long.
  for (; kArity > 1 && i + ((kTurn - 1) * kLanes<T>) < count; i += kTurn * kLanes<T>) {
#pragma GCC unroll 4
    for (int64_t n = 0; n < kTurn * kLanes<T>; n += kLanes<T>)
      apply_at<kArity, kFunction>(own, i, n).store(result + i + n);
  }
#pragma GCC unroll 2
  for (; i < count; i += kLanes<T>) apply_at<kArity, kFunction>(own, i, 0).store(result + i);
}

template <class T>
Loop<T> loop_for(Op op) {
#define FXX_LOOP(enumerator, name, arity) Loop<T>(loop<T, arity, Arithmetic<T>::enumerator>),
  static constexpr std::array kLoops = {FXX_ARITHMETIC(FXX_LOOP)};
#undef FXX_LOOP
  return kLoops[static_cast<size_t>(op)];
}

/// Applies a unary instruction in place, to any number of elements.
inline void activate(Op op, float* data, int64_t count) {
  const Loop<float> apply = loop_for<float>(op);
  const int64_t whole = count - (count % kLanes<float>);
  apply(data, {Source<float>{data, -1}}, whole);
  if (whole == count) return;
  std::array<float, kLanes<float>> rest{};
  std::copy(data + whole, data + count, rest.data());
  apply(rest.data(), {Source<float>{rest.data(), -1}}, kLanes<float>);
  std::copy_n(rest.data(), count - whole, data + whole);
}

}  // namespace fxx::kernels::CPU_CAPABILITY
