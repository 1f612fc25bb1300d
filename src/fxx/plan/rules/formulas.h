// What the rules of elementwise operators and of reductions share.
#pragma once

#include "fxx/plan/rule.h"

namespace fxx::plan {

/// The arguments of one call as terms of a fusion.
class Terms {
 public:
  /// The call computes in `dtype` over `sizes`, and reduces along `axis` if it has one.
  Terms(Site& site, c10::ScalarType dtype, c10::IntArrayRef sizes,
        std::optional<int64_t> axis = {});

  /// Whether a fusion can compute as eager does. It cannot for integers, nor for 16-bit floats
  /// among tensors of other dtypes, which eager rounds first or not, from case to case.
  static bool cover(c10::ScalarType dtype, const Stack& args);

  bool has(size_t index) const;
  double number(size_t index) const { return args_[index].toScalar().toDouble(); }
  /// A tensor, or a number, which is first rounded to the dtype.
  Formula operator[](size_t index) const;
  /// The same, but a number keeps the precision of the arithmetic.
  Formula unrounded(size_t index) const;
  Formula constant(double value) const { return Formula::constant(fusion_, value); }

  /// A new tensor of the recorded dtype, laid out like the inputs.
  at::Tensor result(Formula value, c10::IntArrayRef sizes) const;

  const c10::ScalarType dtype;

 private:
  Site& site_;
  const Stack& args_;
  std::vector<at::Tensor> inputs_;
  Fusion& fusion_;
  bool per_row_;
};

}  // namespace fxx::plan
