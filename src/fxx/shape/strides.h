// How eager PyTorch lays out results, and which tensors may have elements in common. Where a
// symbolic size leaves a choice open, these functions take the layout that its typical value would
// give. None reads memory, so they suit fakes too.
#pragma once

#include <ATen/core/Tensor.h>

#include "fxx/ir/value.h"

namespace fxx {

/// Dense strides for dimensions in `order`, from the one that varies fastest.
Sizes strides_in(c10::IntArrayRef order, c10::SymIntArrayRef sizes, bool empty_counts_as_one);
Sizes dense_strides(c10::SymIntArrayRef sizes,
                    c10::MemoryFormat format = c10::MemoryFormat::Contiguous);

/// Dense strides that order the dimensions as those of a static tensor do.
Sizes strides_like(c10::SymIntArrayRef sizes, c10::IntArrayRef its_sizes,
                   c10::IntArrayRef its_strides);

/// The strides of a copy of `tensor`. `Preserve` keeps the order of its dimensions in memory.
Sizes copy_strides(const at::Tensor& tensor, c10::MemoryFormat format);

/// The strides of an elementwise result, which follow those of the operands, the first foremost.
Sizes elementwise_strides(c10::SymIntArrayRef sizes, c10::ArrayRef<at::Tensor> operands);

/// Whether two layouts place the elements alike. A dimension of one element has no say.
bool strides_agree(c10::SymIntArrayRef sizes, c10::SymIntArrayRef a, c10::SymIntArrayRef b);

/// Whether reshaping `tensor` to `sizes` takes a copy, unless it is empty.
c10::SymBool reshape_copies(const at::Tensor& tensor, c10::SymIntArrayRef sizes);
/// The same for making it dense, with its dimensions in the order of `strides`.
c10::SymBool relayout_copies(const at::Tensor& tensor, c10::SymIntArrayRef strides);
/// The sizes that `a` and `b` broadcast to.
Sizes broadcast(c10::SymIntArrayRef a, c10::SymIntArrayRef b);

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
