#include "fxx/shape/overlap.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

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
