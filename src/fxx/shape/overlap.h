// Which tensors may have elements in common. These read no memory, so they suit fakes too.
#pragma once

#include <ATen/core/Tensor.h>

namespace fxx {

/// Whether two tensors have one storage, and the stretches that they span are not known to be
/// apart.
bool spans_may_meet(const at::Tensor& a, const at::Tensor& b);

/// Whether all that `part` spans is known to lie within what `whole` spans, in the same storage.
bool lies_within(const at::Tensor& part, const at::Tensor& whole);

/// Whether two of its elements may be one in memory at typical sizes, as after `expand`.
bool may_repeat_elements(const at::Tensor& tensor);

/// Its dimensions, from the one that varies slowest in memory at typical sizes.
c10::DimVector memory_order(const at::Tensor& tensor);

}  // namespace fxx
