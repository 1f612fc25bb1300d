// What linear layers and convolutions share.
#pragma once

#include "fxx/plan/rule.h"

namespace fxx::plan {

/// Whether all tensors of the call have the dtype of its result, and that is float or narrower.
bool is_float_layer(const Site& site);

/// A batch norm in inference is `x * scale + shift`, with one of each for every channel.
struct ScaleAndShift {
  /// From the arguments of `batch_norm`. Nothing if they are double, or if it trains.
  static std::optional<ScaleAndShift> of_batch_norm(Builder& builder, const Stack& args);

  at::Tensor scale;
  at::Tensor shift;
};

/// The work that follows a layer, and that it does itself while the sums are at hand.
struct Epilogue {
  /// Takes over a batch norm, an addition of a tensor with the layout of the `output`, and an
  /// activation, as far as they follow in that order. `channel_dim` is its innermost dimension.
  static Epilogue absorb(Site& site, const at::Tensor& bias, const Layout& output,
                         int64_t channel_dim, bool takes_residual = true);

  /// That of `count` channels, which are dimension 1 of the residual.
  Epilogue narrow(int64_t first, int64_t count) const;
  kernels::Epilogue read_by(Step& step, Builder& builder) const;

  at::Tensor bias;
  ScaleAndShift norm;
  at::Tensor residual;
  std::optional<Op> activation;
};

/// Whether a layer of bfloat16 with this weight can use the processor's products for that.
bool suits_bfloat16_products(const at::Tensor& weight);

/// Completes and emits a product whose rows and runs are set. The dimensions of the `weight` are
/// the columns, the channels and the taps. `output` and the residual start at the first column.
void emit_layer(Site& site, kernels::Gemm task, const at::Tensor& input, const at::Tensor& weight,
                const Epilogue& epilogue, const at::Tensor& output);

}  // namespace fxx::plan
