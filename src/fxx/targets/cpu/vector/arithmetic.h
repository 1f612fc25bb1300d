// Each arithmetic instruction, as a loop over whole vectors. The formulas agree with ATen's CPU
// kernels on NaN, on the infinities and on the sign of zero.
#pragma once

#include <numbers>

#include "fxx/targets/cpu/vector/basics.h"

namespace fxx::kernels::CPU_CAPABILITY {

template <class T>
struct Arithmetic {
  using V = Vec<T>;

  static V Neg(V x) { return x.neg(); }
  static V Abs(V x) { return x.abs(); }
  static V Sqrt(V x) { return x.sqrt(); }
  static V Rsqrt(V x) { return V(1) / x.sqrt(); }
  static V Exp(V x) { return x.exp(); }
  static V Expm1(V x) { return x.expm1(); }
  static V Log(V x) { return x.log(); }
  static V Log1p(V x) { return x.log1p(); }
  static V Sin(V x) { return x.sin(); }
  static V Cos(V x) { return x.cos(); }
  static V Tanh(V x) { return x.tanh(); }
  static V Erf(V x) {
    if constexpr (std::is_same_v<T, double>) return x.erf();
    // The error of `at::vec` is absolute, so near zero Taylor's series takes over.
    V series(0);
    for (const T factor : {-1. / 1320, 1. / 216, -1. / 42, 1. / 10, -1. / 3, 1.})
      series = at::vec::fmadd(series, x * x, V(factor));
    return V::blendv(x.erf(), x * series * V(2 * std::numbers::inv_sqrtpi), x.abs() < V(0.5));
  }
  static V Floor(V x) { return x.floor(); }
  static V Ceil(V x) { return x.ceil(); }
  static V Round(V x) { return x.round(); }
  static V Trunc(V x) { return x.trunc(); }

  static V Relu(V x) { return AtLeast(x, V(0)); }
  static V Sigmoid(V x) { return V(1) / (V(1) + Exp(x.neg())); }
  static V Silu(V x) { return x / (V(1) + Exp(x.neg())); }
  static V Gelu(V x) { return x * V(0.5) * (V(1) + (x * V(std::numbers::sqrt2 / 2)).erf()); }
  static V GeluTanh(V x) {
    constexpr double kScale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
    return x * V(0.5) * (V(1) + Tanh(V(kScale) * (x + (V(0.044715) * (x * x * x)))));
  }
  static V Hardsigmoid(V x) { return AtMost(Relu(x + V(3)), V(6)) / V(6); }
  static V Hardswish(V x) { return x * AtMost(Relu(x + V(3)), V(6)) / V(6); }

  static V ToHalf(V x) { return rounded<c10::Half>(x); }
  static V ToBFloat16(V x) { return rounded<c10::BFloat16>(x); }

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
  template <class Narrow>
  static V rounded(V x) {
    if constexpr (std::is_same_v<T, float>) {
      return std::get<0>(at::vec::convert_to_float(at::vec::convert_from_float<Narrow>(x, x)));
    } else {
      return x.map([](T number) -> T { return static_cast<Narrow>(static_cast<float>(number)); });
    }
  }
};

/// A constant is a single vector, and its mask of zero keeps the index there.
template <class T>
struct Source {
  const T* data;
  int64_t mask;

  Vec<T> at(int64_t index) const { return Vec<T>::loadu(data + (index & mask)); }
};

/// `count` is a whole number of vectors, and `result` may be one of the sources.
template <class T>
using Loop = void (*)(T* result, const std::array<Source<T>, 3>& sources, int64_t count);

template <class T, size_t kArity, auto kFunction>
[[gnu::flatten]] void loop(T* result, const std::array<Source<T>, 3>& sources, int64_t count) {
  const auto [a, b, c] = sources;
#pragma GCC unroll 2
  for (int64_t i = 0; i < count; i += kLanes<T>) {
    if constexpr (kArity == 1) {
      kFunction(a.at(i)).store(result + i);
    } else if constexpr (kArity == 2) {
      kFunction(a.at(i), b.at(i)).store(result + i);
    } else {
      kFunction(a.at(i), b.at(i), c.at(i)).store(result + i);
    }
  }
}

template <class T>
Loop<T> loop_for(Op op) {
#define FXX_LOOP(enumerator, name, arity) Loop<T>(loop<T, arity, Arithmetic<T>::enumerator>),
  static constexpr std::array kLoops = {FXX_ARITHMETIC(FXX_LOOP)};
#undef FXX_LOOP
  return kLoops[static_cast<size_t>(op)];
}

}  // namespace fxx::kernels::CPU_CAPABILITY
