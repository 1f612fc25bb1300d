// Weights that a graph makes of integers on each call. A product reads the integers instead, and
// the fusion that would have made the floats is then dropped.
#pragma once

#include "fxx/plan/rule.h"

namespace fxx::plan {

/// `(codes - zero) * scale`, where the last two may be undefined.
struct Dequantized {
  /// Nothing unless an open fusion computes this matrix in such a way, however it is spelled.
  static std::optional<Dequantized> find(Builder& builder, const at::Tensor& weight);

  /// For a product with that many rows. Nothing if there is no scale.
  std::optional<kernels::Quantization> read_by(Step& step, Builder& builder, int64_t rows) const;

  at::Tensor codes;
  at::Tensor scale;
  at::Tensor zero;
  int64_t group = 0;
};

}  // namespace fxx::plan
