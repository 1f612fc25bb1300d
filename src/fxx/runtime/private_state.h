#pragma once

#include <ATen/core/Tensor.h>

#include <span>

namespace fxx {

/// Copies those of `state` that share memory with the `originals`. Tensors that share it among them
/// still do. All are detached.
void make_private(std::span<at::Tensor> state, std::span<const at::Tensor> originals);

}  // namespace fxx
