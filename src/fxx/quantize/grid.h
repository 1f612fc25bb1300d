// How bytes stand for real numbers.
#pragma once

#include <ATen/core/Tensor.h>

namespace fxx::int8 {

/// The byte `code` means `(code - zero_point) * scale`.
struct Grid {
  /// From its stored form, a float tensor of the two numbers.
  static Grid of(const at::Tensor& stored);

  /// The nearest byte. NaN, which has none, counts as too low.
  uint8_t code(float value) const;

  float scale;
  int64_t zero_point;
};

/// Both keep the layout of a dense tensor.
at::Tensor quantize(const at::Tensor& values, Grid grid);
at::Tensor dequantize(const at::Tensor& codes, Grid grid);

}  // namespace fxx::int8
