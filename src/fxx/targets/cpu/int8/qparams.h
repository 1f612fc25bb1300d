// How bytes stand for real numbers.
#pragma once

#include <ATen/core/Tensor.h>

namespace fxx::int8 {

/// The byte `code` means `(code - zero_point) * scale`.
struct QParams {
  /// From its stored form, a float tensor of the two numbers.
  static QParams of(const at::Tensor& stored);

  /// The nearest byte, for any value but NaN.
  uint8_t code(float value) const;

  float scale;
  int64_t zero_point;
};

/// Both keep the layout of a dense tensor. No byte stands for NaN, so that throws, and with
/// `finite` so does an infinity.
at::Tensor quantize(const at::Tensor& values, QParams grid, bool finite = false);
at::Tensor dequantize(const at::Tensor& codes, QParams grid);

}  // namespace fxx::int8
