#include <ATen/native/TypeProperties.h>

#include <algorithm>

#include "fxx/plan/rules/formulas.h"
#include "fxx/shape/tensors.h"

namespace fxx::plan {
namespace {

using Write = std::function<std::optional<Formula>(const Terms&)>;

at::Tensor compute(Site& site, c10::ScalarType dtype, const Write& write) {
  const Terms terms(site, dtype, site.recorded.sizes);
  const std::optional<Formula> value = write(terms);
  return value ? terms.result(*value, site.recorded.sizes) : at::Tensor();
}

/// It computes in the dtype of its result.
Rule arithmetic(Write write) {
  return [write = std::move(write)](Site& site) {
    const c10::ScalarType dtype = site.recorded.dtype;
    // Integers give the default dtype, which may have changed since the graph was recorded.
    const bool is_sure = dtype == c10::get_default_dtype_as_scalartype() ||
                         std::ranges::any_of(tensors_in(site.args), [&](const at::Tensor& tensor) {
                           return tensor.scalar_type() == dtype && !is_wrapped_number(tensor);
                         });
    return is_sure && Terms::cover(dtype, site.args) ? compute(site, dtype, write) : at::Tensor();
  };
}

Rule comparison(Write write) {
  return [write = std::move(write)](Site& site) {
    at::native::ResultTypeState state;
    for (const c10::IValue& arg : site.args) {
      state = arg.isTensor() ? at::native::update_result_type_state(arg.toTensor(), state)
                             : at::native::update_result_type_state(arg.toScalar(), state);
    }
    const c10::ScalarType dtype = at::native::result_type(state);
    return Terms::cover(dtype, site.args) ? compute(site, dtype, write) : at::Tensor();
  };
}

Rule logic(Write write) {
  return [write = std::move(write)](Site& site) {
    const bool on_truths = std::ranges::all_of(site.args, [](const c10::IValue& arg) {
      return arg.isTensor() && arg.toTensor().scalar_type() == at::kBool;
    });
    return on_truths ? compute(site, at::kFloat, write) : at::Tensor();
  };
}

Write unary(Op op) {
  return [op](const Terms& x) { return x[0](op); };
}
Write binary(Op op) {
  return [op](const Terms& x) { return x[0](op, x[1]); };
}
Write mirrored(Op op) {
  return [op](const Terms& x) { return x[1](op, x[0]); };
}

/// `a + alpha * b`, or the same with a minus.
Write scaled_sum(size_t a, size_t b, Op op) {
  return [=](const Terms& x) -> std::optional<Formula> {
    if (x.number(2) == 1) return x[a](op, x[b]);
    if (c10::isReducedFloatingType(x.dtype)) return std::nullopt;
    return x[b](Op::MultiplyAdd, op == Op::Add ? x.number(2) : -x.number(2), x[a]);
  };
}

std::optional<Formula> power(const Terms& x) {
  const double exponent = x.number(1);
  if (exponent == 1) return x[0] * x.constant(1);  // In the derivative of a square.
  if (exponent == 2) return x[0] * x[0];
  if (c10::isReducedFloatingType(x.dtype)) return std::nullopt;
  if (exponent == 3) return x[0] * x[0] * x[0];
  if (exponent == 0.5) return x[0](Op::Sqrt);
  if (exponent == -0.5) return x[0](Op::Rsqrt);
  if (exponent == -1) return x.constant(1) / x[0];
  if (exponent == -2) return x.constant(1) / (x[0] * x[0]);
  return x[0](Op::Pow, exponent);
}

/// The bounds are numbers at these positions, or None.
Write clamp(size_t low, size_t high) {
  return [=](const Terms& x) -> std::optional<Formula> {
    Formula value = x[0];
    for (const auto& [bound, op] : {std::pair(low, Op::AtLeast), std::pair(high, Op::AtMost)}) {
      if (!x.has(bound)) continue;
      if (std::isnan(x.number(bound))) return std::nullopt;
      value = value(op, x[bound]);
    }
    return value;
  };
}

at::Tensor cast(Site& site) {
  at::Tensor from = site.tensor(0);
  const c10::ScalarType dtype = site.recorded.dtype;
  if (from.scalar_type() == dtype) return from;
  if (dtype == at::kBool) {
    const c10::ScalarType wide = from.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
    return compute(site, wide, [](const Terms& x) { return x[0](Op::Ne, 0.); });
  }
  if (!c10::isFloatingType(dtype)) return {};
  return compute(site, dtype, [](const Terms& x) { return x[0]; });
}

void add_activations(Rules& rules) {
  rules.add({"gelu"}, [](Site& site) {
    const Op op = site.args[1].toStringView() == "tanh" ? Op::GeluTanh : Op::Gelu;
    return arithmetic(unary(op))(site);
  });
  rules.add({"gelu_backward"}, [](Site& site) {
    const Op slope = site.args[2].toStringView() == "tanh" ? Op::GeluTanhSlope : Op::GeluSlope;
    return arithmetic([slope](const Terms& x) { return x[0] * x[1](slope); })(site);
  });
  rules.add({"leaky_relu"}, arithmetic([](const Terms& x) {
              return x.constant(0)(Op::Lt, x[0])(Op::Where, x[0], x[0] * x.number(1));
            }));
  rules.add({"elu"}, arithmetic([](const Terms& x) {
              const Formula below = (x[0] * x.number(3))(Op::Expm1) * (x.number(1) * x.number(2));
              return x[0](Op::Lt, 0.)(Op::Where, below, x[0] * x.number(2));
            }));
  rules.add({"softplus"}, arithmetic([](const Terms& x) {
              const Formula scaled = x[0] * x.number(1);
              const Formula soft = scaled(Op::Exp)(Op::Log1p) / x.number(1);
              return x.constant(x.number(2))(Op::Lt, scaled)(Op::Where, x[0], soft);
            }));
  rules.add({"mish"},
            arithmetic([](const Terms& x) { return x[0] * x[0](Op::Exp)(Op::Log1p)(Op::Tanh); }));
}

}  // namespace

void add_pointwise_rules(Rules& rules) {
  // These instructions are named after their operators.
  for (const Op op : {Op::Neg,     Op::Abs,   Op::Sqrt,        Op::Rsqrt,    Op::Exp,  Op::Expm1,
                      Op::Log,     Op::Log1p, Op::Sin,         Op::Cos,      Op::Tanh, Op::Erf,
                      Op::Floor,   Op::Ceil,  Op::Round,       Op::Trunc,    Op::Relu, Op::Relu6,
                      Op::Sigmoid, Op::Silu,  Op::Hardsigmoid, Op::Hardswish})
    rules.add({info(op).name}, arithmetic(unary(op)));
  add_activations(rules);
  rules.add({"_to_copy", "to.dtype", "to.dtype_layout", "to.device"}, cast);

  rules.add({"add.Tensor", "add.Scalar"}, arithmetic(scaled_sum(0, 1, Op::Add)));
  rules.add({"sub.Tensor", "sub.Scalar"}, arithmetic(scaled_sum(0, 1, Op::Sub)));
  rules.add({"rsub.Tensor", "rsub.Scalar"}, arithmetic(scaled_sum(1, 0, Op::Sub)));
  rules.add({"mul.Tensor", "mul.Scalar"},
            arithmetic([](const Terms& x) { return x[0] * x.unrounded(1); }));
  rules.add({"div.Tensor", "div.Scalar", "true_divide.Tensor"},
            arithmetic([](const Terms& x) { return x[0] / x.unrounded(1); }));
  rules.add({"reciprocal"}, arithmetic([](const Terms& x) { return x.constant(1) / x[0]; }));
  rules.add({"square"}, arithmetic([](const Terms& x) { return x[0] * x[0]; }));
  rules.add({"pow.Tensor_Scalar"}, arithmetic(power));
  rules.add({"pow.Tensor_Tensor"}, arithmetic(binary(Op::Pow)));
  rules.add({"maximum", "max.other"}, arithmetic(binary(Op::Maximum)));
  rules.add({"minimum", "min.other"}, arithmetic(binary(Op::Minimum)));
  constexpr size_t kAbsent = 9;
  rules.add({"clamp", "clip", "hardtanh"}, arithmetic(clamp(1, 2)));
  rules.add({"clamp_min"}, arithmetic(clamp(1, kAbsent)));
  rules.add({"clamp_max"}, arithmetic(clamp(kAbsent, 1)));
  rules.add({"where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar"},
            arithmetic([](const Terms& x) { return x[0](Op::Where, x[1], x[2]); }));
  rules.add({"masked_fill.Scalar"},
            arithmetic([](const Terms& x) { return x[1](Op::Where, x[2], x[0]); }));

  rules.add({"eq.Tensor", "eq.Scalar"}, comparison(binary(Op::Eq)));
  rules.add({"ne.Tensor", "ne.Scalar"}, comparison(binary(Op::Ne)));
  rules.add({"lt.Tensor", "lt.Scalar"}, comparison(binary(Op::Lt)));
  rules.add({"le.Tensor", "le.Scalar"}, comparison(binary(Op::Le)));
  rules.add({"gt.Tensor", "gt.Scalar"}, comparison(mirrored(Op::Lt)));
  rules.add({"ge.Tensor", "ge.Scalar"}, comparison(mirrored(Op::Le)));
  rules.add({"isnan"}, comparison([](const Terms& x) { return x[0](Op::Ne, x[0]); }));
  rules.add({"logical_and", "bitwise_and.Tensor", "__and__.Tensor"}, logic(binary(Op::Mul)));
  rules.add({"logical_or", "bitwise_or.Tensor", "__or__.Tensor"}, logic(binary(Op::AtLeast)));
  rules.add({"logical_not", "bitwise_not"}, logic([](const Terms& x) { return x[0](Op::Eq, 0.); }));
}

}  // namespace fxx::plan
