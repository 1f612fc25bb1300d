// What linear layers and convolutions share.
#pragma once

#include "fxx/plan/rule.h"

namespace fxx::plan {

/// Whether all tensors of the call are float, and all but the first are constants.
bool is_float_layer(const Site& site);

/// The work that follows a layer, and that it does itself while the sums are at hand.
struct Epilogue {
  /// Takes over an addition of a tensor with the layout of the `output`, and then an activation.
  static Epilogue absorb(Site& site, const Layout& output);

  at::Tensor residual;
  std::optional<Op> activation;
};

/// Completes and emits a product whose rows and runs are set. The `weight` has the columns first,
/// then the elements of the runs in order. `output` and the residual start at the first column.
void emit_layer(Site& site, kernels::Gemm task, const at::Tensor& input, const at::Tensor& weight,
                const at::Tensor& bias, const Epilogue& epilogue, const at::Tensor& output);

}  // namespace fxx::plan
