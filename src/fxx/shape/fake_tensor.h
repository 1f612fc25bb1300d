// Fake tensors: ordinary TensorImpls on their real device, with a storage that has a size but no
// memory, and one extra dispatch key. Because they are ordinary, libtorch's own composite kernels,
// autograd and autocast run on them unchanged. Reaching for their memory throws.
#pragma once

#include <ATen/core/Tensor.h>

#include "fxx/ir/value.h"
#include "fxx/shape/infer.h"

namespace fxx {

inline bool is_fake(const at::TensorBase& tensor) { return tensor.key_set().has(kShapeKey); }

inline bool has_symbolic_shape(const at::TensorBase& tensor) {
  return tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

/// Whether it is strided and has no behaviour of its own.
bool is_plain(const at::TensorBase& tensor);
/// Whether it would be plain, but for the `__torch_dispatch__` of its class.
bool has_python_dispatch(const at::TensorBase& tensor);
/// Whether it comes from a `FakeTensorMode`, and has plain sizes.
bool is_pytorchs_fake(const at::TensorBase& tensor);
/// Whether a fake tensor can stand in for it.
bool has_twin(const at::TensorBase& tensor);
/// Whether it is a sparse or an MKL-DNN tensor, or a fake for one.
inline bool is_formatted(const at::TensorBase& tensor) {
  return tensor.layout() != c10::kStrided && !tensor.is_nested();
}

c10::Storage fake_storage(const c10::SymInt& bytes, c10::Device device);

/// A fake tensor on a new storage.
at::Tensor make_fake(const TensorSpec& spec);
/// A fake tensor on the given storage.
at::Tensor make_fake(c10::Storage storage, const TensorSpec& spec);
/// A fake twin of a tensor that can have one.
at::Tensor fake_like(const at::TensorBase& real);
/// The same with other sizes, and with the strides that go with them.
at::Tensor fake_like(const at::TensorBase& real, c10::SymIntArrayRef sizes);
/// `tensor` if its shape is static, and otherwise a fake with its typical sizes and strides.
at::Tensor typical(const at::Tensor& tensor);
/// A view of the fake tensor `base`.
at::Tensor fake_view(const at::TensorBase& base, c10::SymIntArrayRef sizes,
                     c10::SymIntArrayRef strides, const c10::SymInt& offset);

/// Whether `error` came from an attempt to read or write a fake tensor's memory.
bool touched_fake_memory(const std::exception& error);

}  // namespace fxx
