#include "fxx/shape/strides.h"

#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <numeric>
#include <ranges>

#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

/// Dimensions, from the one that varies fastest in memory to the slowest.
using Order = c10::DimVector;

Order row_major(size_t rank) {
  Order order(rank);
  std::iota(order.rbegin(), order.rend(), 0);
  return order;
}

/// The stride of `operand` along dimension `d` of the result. Zero where it is broadcast.
int64_t stride_along(const at::Tensor& operand, c10::IntArrayRef sizes, int64_t d) {
  const int64_t own = d - (static_cast<int64_t>(sizes.size()) - operand.dim());
  return own < 0 || operand.sizes()[own] != sizes[d] ? 0 : operand.strides()[own];
}

/// The first operand with a view on which of two dimensions is the faster one decides.
Order operand_order(c10::IntArrayRef sizes, c10::ArrayRef<at::Tensor> operands) {
  const auto compare = [&](int64_t first, int64_t second) {
    for (const at::Tensor& operand : operands) {
      const int64_t a = stride_along(operand, sizes, first);
      const int64_t b = stride_along(operand, sizes, second);
      if (a == 0 || b == 0) continue;
      if (a != b) return a <=> b;
      if (sizes[first] > sizes[second]) return std::strong_ordering::greater;
    }
    return std::strong_ordering::equal;
  };
  // The comparison is no strict order, so the outcome depends on this very way of sorting.
  Order order = row_major(sizes.size());
  for (size_t next = 1; next < order.size(); ++next) {
    for (size_t at = next, before = next; before-- > 0;) {
      const std::strong_ordering verdict = compare(order[before], order[at]);
      if (std::is_lt(verdict)) break;
      if (std::is_gt(verdict)) std::swap(order[before], order[std::exchange(at, before)]);
    }
  }
  return order;
}

/// Sizes that are equal in the example are taken to be meant so. One that is 1 there may vary.
std::optional<c10::SymInt> broadcast_size(const c10::SymInt& x, const c10::SymInt& y) {
  if (known(y.sym_eq(1)) || known(x.sym_eq(y))) return x;
  if (known(x.sym_eq(1))) return y;
  const auto has_example = [](const c10::SymInt& size) {
    return expr_of(size) == nullptr || expr_of(size)->example;
  };
  if (!has_example(x) || !has_example(y)) {
    if (x.is_symbolic() && y.is_symbolic()) return Inference::current()->unknown_size();
    return x.is_symbolic() ? y : x;
  }
  if (expect(x.sym_eq(y))) return x;
  if (expect(x.sym_eq(y).sym_or(y.sym_eq(1)))) return x;
  return expect(x.sym_eq(y).sym_or(x.sym_eq(1))) ? std::optional(y) : std::nullopt;
}

/// In bytes from the start of the storage.
struct ByteSpan {
  explicit ByteSpan(const at::Tensor& tensor) {
    c10::SymInt elements = 1;
    for (int64_t d = 0; d < tensor.dim(); ++d)
      elements += (tensor.sym_size(d) - 1) * tensor.sym_stride(d);
    begin = tensor.sym_storage_offset() * tensor.element_size();
    end = begin + elements * tensor.element_size();
  }

  c10::SymInt begin;
  c10::SymInt end;
};

bool is_known_empty(const at::Tensor& tensor) { return known(tensor.sym_numel().sym_eq(0)); }

}  // namespace

Sizes strides_in(c10::IntArrayRef order, c10::SymIntArrayRef sizes, bool empty_counts_as_one) {
  Sizes strides(sizes.size());
  c10::SymInt step = 1;
  for (const int64_t d : order) {
    strides[d] = step;
    if (!empty_counts_as_one || !known(sizes[d].sym_eq(0))) step *= sizes[d];
  }
  return strides;
}

Sizes dense_strides(c10::SymIntArrayRef sizes, c10::MemoryFormat format) {
  Order order = row_major(sizes.size());
  if (format != c10::MemoryFormat::ChannelsLast && format != c10::MemoryFormat::ChannelsLast3d) {
    return strides_in(order, sizes, /*empty_counts_as_one=*/true);
  }
  const size_t rank = format == c10::MemoryFormat::ChannelsLast ? 4 : 5;
  TORCH_CHECK(sizes.size() == rank, "required rank ", rank, " tensor to use ", format, " format");
  std::rotate(order.begin(), order.end() - 2, order.end() - 1);
  return strides_in(order, sizes, /*empty_counts_as_one=*/false);
}

Sizes strides_like(c10::SymIntArrayRef sizes, c10::IntArrayRef its_sizes,
                   c10::IntArrayRef its_strides) {
  Order order = row_major(sizes.size());
  std::ranges::sort(order, {},
                    [&](int64_t d) { return std::tuple(its_strides[d], its_sizes[d], -d); });
  return strides_in(order, sizes, /*empty_counts_as_one=*/true);
}

Sizes copy_strides(const at::Tensor& tensor, c10::MemoryFormat format) {
  if (format != c10::MemoryFormat::Preserve) return dense_strides(tensor.sym_sizes(), format);
  if (has_symbolic_shape(tensor)) {
    const at::Tensor usual = typical(tensor);
    return strides_like(tensor.sym_sizes(), usual.sizes(),
                        c10::asIntArrayRefUnchecked(copy_strides(usual, format)));
  }
  if (tensor.is_non_overlapping_and_dense()) return Sizes(tensor.sym_strides());
  const std::vector<int64_t> strides = at::infer_dense_strides(tensor.sizes(), tensor.strides());
  return {strides.begin(), strides.end()};
}

Sizes elementwise_strides(c10::SymIntArrayRef sizes, c10::ArrayRef<at::Tensor> operands) {
  const auto all = [&](const auto& holds) { return std::ranges::all_of(operands, holds); };
  if (!all([](const at::Tensor& t) { return !has_symbolic_shape(t); }) ||
      std::ranges::any_of(sizes, &c10::SymInt::is_heap_allocated)) {
    c10::DimVector usual_sizes;
    c10::SmallVector<at::Tensor, 3> usual;
    for (const c10::SymInt& size : sizes)
      usual_sizes.push_back(std::max<int64_t>(typical(size), 0));
    for (const at::Tensor& operand : operands) usual.push_back(typical(operand));
    const Sizes strides =
        elementwise_strides(c10::fromIntArrayRefKnownNonNegative(usual_sizes), usual);
    return strides_like(sizes, usual_sizes, c10::asIntArrayRefUnchecked(strides));
  }

  const c10::IntArrayRef concrete = c10::asIntArrayRefUnchecked(sizes);
  if (all([&](const at::Tensor& t) { return t.sizes() == concrete; })) {
    for (const auto format : {c10::MemoryFormat::Contiguous, c10::MemoryFormat::ChannelsLast}) {
      if (all([&](const at::Tensor& t) { return t.is_contiguous(format); })) {
        return dense_strides(sizes, format);
      }
    }
    if (operands[0].is_non_overlapping_and_dense() &&
        all([&](const at::Tensor& t) { return t.strides() == operands[0].strides(); })) {
      return Sizes(operands[0].sym_strides());
    }
  }
  const Order order = operand_order(concrete, operands);
  return strides_in(order, sizes, /*empty_counts_as_one=*/order == row_major(sizes.size()));
}

bool strides_agree(c10::SymIntArrayRef sizes, c10::SymIntArrayRef a, c10::SymIntArrayRef b) {
  if (std::ranges::any_of(sizes, [](const c10::SymInt& size) { return known(size.sym_eq(0)); }))
    return true;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (known(sizes[d].sym_gt(1)) && known(a.at(d).sym_ne(b.at(d)))) return false;
  }
  return true;
}

c10::SymBool reshape_copies(const at::Tensor& tensor, c10::SymIntArrayRef sizes) {
  c10::SymBool copies = false;
  c10::SymInt elements = 1;  // In the dimensions after `d`.
  c10::SymInt reach = 0;     // The stride that would continue them.
  for (int64_t d = tensor.dim(); d-- > 0;) {
    const c10::SymInt size = tensor.sym_size(d);
    // A gap in memory does no harm where the new shape has a border too.
    c10::SymBool has_gap = size.sym_ne(1).sym_and(tensor.sym_stride(d).sym_ne(reach));
    c10::SymInt new_elements = 1;
    for (const c10::SymInt& new_size : std::views::reverse(sizes)) {
      has_gap = has_gap.sym_and(new_elements.sym_ne(elements));
      new_elements *= new_size;
    }
    copies = copies.sym_or(has_gap);
    elements *= size;
    const c10::SymInt counts = size.min(2) - 1;  // A dimension of one element has no say.
    reach += counts * (size * tensor.sym_stride(d) - reach);
  }
  return copies;
}

c10::SymBool relayout_copies(const at::Tensor& tensor, c10::SymIntArrayRef strides) {
  c10::DimVector order(strides.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int64_t d) { return std::pair(typical(strides[d]), -d); });
  c10::SymBool copies = false;
  c10::SymInt dense = 1;
  for (const int64_t d : order) {
    copies =
        copies.sym_or(tensor.sym_size(d).sym_ne(1).sym_and(tensor.sym_stride(d).sym_ne(dense)));
    dense *= tensor.sym_size(d);
  }
  return copies;
}

Sizes broadcast(c10::SymIntArrayRef a, c10::SymIntArrayRef b) {
  Sizes result(std::max(a.size(), b.size()));
  for (size_t back = 1; back <= result.size(); ++back) {
    const c10::SymInt x = back <= a.size() ? a[a.size() - back] : 1;
    const c10::SymInt y = back <= b.size() ? b[b.size() - back] : 1;
    const std::optional<c10::SymInt> size = broadcast_size(x, y);
    TORCH_CHECK(size, "The size of tensor a (", x, ") must match the size of tensor b (", y,
                ") at non-singleton dimension ", result.size() - back);
    result[result.size() - back] = *size;
  }
  return result;
}

bool spans_may_meet(const at::Tensor& a, const at::Tensor& b) {
  if (storage_of(a) != storage_of(b) || is_known_empty(a) || is_known_empty(b)) return false;
  const ByteSpan first(a);
  const ByteSpan second(b);
  return !known(first.end.sym_le(second.begin)) && !known(second.end.sym_le(first.begin));
}

bool lies_within(const at::Tensor& part, const at::Tensor& whole) {
  const ByteSpan inner(part);
  const ByteSpan outer(whole);
  return storage_of(part) == storage_of(whole) && known(outer.begin.sym_le(inner.begin)) &&
         known(inner.end.sym_le(outer.end));
}

bool may_repeat_elements(const at::Tensor& tensor) {
  if (is_known_empty(tensor)) return false;
  const c10::DimVector order = memory_order(tensor);
  int64_t spanned = 1;
  for (const int64_t d : std::views::reverse(order)) {
    const int64_t size = typical(tensor.sym_size(d));
    const int64_t stride = typical(tensor.sym_stride(d));
    if (size <= 1) continue;
    if (stride < spanned) return true;
    spanned += (size - 1) * stride;
  }
  return false;
}

c10::DimVector memory_order(const at::Tensor& tensor) {
  c10::DimVector order(tensor.dim());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {},
                    [&](int64_t d) { return std::pair(-typical(tensor.sym_stride(d)), d); });
  return order;
}

}  // namespace fxx
