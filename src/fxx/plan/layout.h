// Sizes and strides once they are plain numbers.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace fxx::plan {

using Dims = c10::DimVector;

struct Layout {
  c10::ScalarType dtype;
  Dims sizes;
  Dims strides;

  static Layout of(const at::Tensor& tensor);
  static Layout contiguous(c10::ScalarType dtype, c10::IntArrayRef sizes);
  /// With dimension 1 innermost.
  static Layout channels_last(c10::ScalarType dtype, c10::IntArrayRef sizes);
  /// Without gaps or overlap, and with the dimensions in the order of `strides`.
  static Layout dense(c10::ScalarType dtype, c10::IntArrayRef sizes, c10::IntArrayRef strides);

  Layout with(c10::ScalarType other) const { return {other, sizes, strides}; }

  /// Dimensions of one element may have any stride.
  bool fits(const at::Tensor& tensor) const;
  /// Whether a tensor of these sizes would fit, but for gaps and repeated elements.
  bool has_order_of(const at::Tensor& tensor) const;
  int64_t numel() const { return c10::multiply_integers(sizes); }
  /// From its first element to its last.
  size_t bytes() const;

  /// A new tensor on the CPU, and one on the given memory.
  at::Tensor allocate() const;
  at::Tensor on(c10::Storage storage, int64_t offset = 0) const;
};

/// Whether a plan keeps such a tensor in memory of its own: it is real, not empty and on the CPU.
/// Any other value is *boxed*, and is passed from call to call as eager would.
bool is_plannable(c10::ScalarType dtype, c10::IntArrayRef sizes, c10::Device device);
bool is_plannable(const at::Tensor& tensor);

/// Whether kernels that compute in float take it.
inline bool is_kernel_float(c10::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf;
}

/// Whether two tensors are the same elements in the same arrangement.
bool same_view(const at::Tensor& a, const at::Tensor& b);

}  // namespace fxx::plan
