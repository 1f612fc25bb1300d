#include "fxx/plan/layout.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <c10/util/strides.h>

#include "fxx/shape/fake_tensor.h"

namespace fxx::plan {

Layout Layout::of(const at::Tensor& tensor) {
  return {tensor.scalar_type(), Dims(tensor.sizes()), Dims(tensor.strides())};
}

Layout Layout::contiguous(c10::ScalarType dtype, c10::IntArrayRef sizes) {
  return {dtype, Dims(sizes), c10::contiguous_strides(sizes)};
}

Layout Layout::channels_last(c10::ScalarType dtype, c10::IntArrayRef sizes) {
  Layout layout{dtype, Dims(sizes), Dims(sizes.size(), 1)};
  int64_t stride = sizes[1];
  for (size_t d = sizes.size() - 1; d > 1; stride *= sizes[d--]) layout.strides[d] = stride;
  layout.strides[0] = stride;
  return layout;
}

Layout Layout::dense(c10::ScalarType dtype, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  return {dtype, Dims(sizes), Dims(at::infer_dense_strides(sizes, strides))};
}

bool Layout::fits(const at::Tensor& tensor) const {
  if (tensor.scalar_type() != dtype || !tensor.sizes().equals(sizes)) return false;
  const c10::IntArrayRef actual = tensor.strides();
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] > 1 && actual[d] != strides[d]) return false;
  }
  return true;
}

bool Layout::has_order_of(const at::Tensor& tensor) const {
  const c10::IntArrayRef actual = tensor.strides();
  const auto moves = [&](size_t d) { return sizes[d] > 1 && actual[d] > 0; };
  for (size_t a = 0; a < sizes.size(); ++a) {
    for (size_t b = 0; b < sizes.size(); ++b) {
      if (moves(a) && moves(b) && strides[a] < strides[b] && actual[a] > actual[b]) return false;
    }
  }
  return true;
}

size_t Layout::bytes() const {
  return at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(dtype));
}

at::Tensor Layout::allocate() const { return at::detail::empty_strided_cpu(sizes, strides, dtype); }

at::Tensor Layout::on(c10::Storage storage, int64_t offset) const {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

bool is_plannable(c10::ScalarType dtype, c10::IntArrayRef sizes, c10::Device device) {
  constexpr size_t kMaxRank = 8;
  constexpr std::array kTypes = {at::kFloat, at::kLong,  at::kBool, at::kDouble, at::kBFloat16,
                                 at::kHalf,  at::kShort, at::kInt,  at::kByte,   at::kChar};
  return device.is_cpu() && std::ranges::count(kTypes, dtype) > 0 && sizes.size() <= kMaxRank &&
         std::ranges::all_of(sizes, [](int64_t size) { return size > 0; });
}

bool is_plannable(const at::Tensor& tensor) {
  return is_plain(tensor) && !tensor.is_neg() && !tensor._is_zerotensor() &&
         is_plannable(tensor.scalar_type(), tensor.sizes(), tensor.device());
}

bool same_view(const at::Tensor& a, const at::Tensor& b) {
  return a.storage().unsafeGetStorageImpl() == b.storage().unsafeGetStorageImpl() &&
         a.storage_offset() == b.storage_offset() && Layout::of(a).fits(b);
}

}  // namespace fxx::plan
