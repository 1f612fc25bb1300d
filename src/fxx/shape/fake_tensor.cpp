#include "fxx/shape/fake_tensor.h"

#include <algorithm>

#include "fxx/ir/refusal.h"
#include "fxx/shape/strides.h"
#include "fxx/shape/symbolic.h"

namespace fxx {
namespace {

constexpr c10::DispatchKeySet kLazyBits({c10::DispatchKey::Conjugate, c10::DispatchKey::Negative});

const std::string& no_memory_message() {
  static const std::string message = Refusal(Reason::StrayTensor).what();
  return message;
}

/// A SymInt may box a constant, and libtorch would take the whole tensor to be symbolic for it.
c10::SymInt unboxed(const c10::SymInt& value) {
  const std::optional<int64_t> constant = value.maybe_as_int();
  return constant ? c10::SymInt(*constant) : value;
}

Sizes unboxed(c10::SymIntArrayRef values) {
  Sizes result;
  for (const c10::SymInt& value : values) result.push_back(unboxed(value));
  return result;
}

at::Tensor assemble(c10::Storage storage, c10::ScalarType dtype, c10::SymIntArrayRef sizes,
                    c10::SymIntArrayRef strides, const c10::SymInt& offset) {
  const c10::DispatchKey backend = c10::computeDispatchKey(dtype, c10::kStrided, storage.device());
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(backend).add(kShapeKey),
      c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(unboxed(sizes), unboxed(strides),
                                                      unboxed(offset));
  return tensor;
}

void copy_lazy_bits(const at::TensorBase& from, const at::TensorBase& to) {
  if (!from.key_set().has_any(kLazyBits)) return;
  to._set_conj(from.is_conj());
  to._set_neg(from.is_neg());
}

c10::SymInt bytes_spanned(const TensorSpec& spec) {
  // Nothing asks for it then, and it would cost as much as the rest of the tensor.
  if (std::ranges::any_of(spec.sizes, &c10::SymInt::is_heap_allocated)) return 0;
  c10::SymInt elements = spec.storage_offset + 1;
  for (size_t d = 0; d < spec.sizes.size(); ++d) {
    if (known(spec.sizes[d].sym_eq(0))) return 0;
    elements += (spec.sizes[d] - 1) * spec.strides[d];
  }
  return elements * static_cast<int64_t>(c10::elementSize(spec.dtype));
}

bool is_strided(const at::TensorBase& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kSpecial(
      {Key::Functionalize, Key::FuncTorchBatched, Key::FuncTorchGradWrapper, Key::Batched});
  return tensor.key_set().has(Key::Dense) && !tensor.key_set().has_any(kSpecial) &&
         tensor.has_storage() && tensor.layout() == c10::kStrided;
}

bool is_python_subclass(const at::TensorBase& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Python) && is_strided(tensor);
}

}  // namespace

bool is_plain(const at::TensorBase& tensor) {
  return !tensor.key_set().has(c10::DispatchKey::Python) && is_strided(tensor);
}

bool has_python_dispatch(const at::TensorBase& tensor) {
  return is_python_subclass(tensor) && !tensor.storage().device().is_meta();
}

bool is_pytorchs_fake(const at::TensorBase& tensor) {
  // It lies on the meta device, and claims another.
  return is_python_subclass(tensor) && tensor.storage().device().is_meta() &&
         !tensor.device().is_meta() && !has_symbolic_shape(tensor);
}

bool has_twin(const at::TensorBase& tensor) {
  return is_plain(tensor) || is_pytorchs_fake(tensor) ||
         (!tensor.key_set().has(c10::DispatchKey::Python) && is_formatted(tensor));
}

c10::Storage fake_storage(const c10::SymInt& bytes, c10::Device device) {
  auto impl = c10::make_intrusive<c10::StorageImpl>(
      c10::StorageImpl::use_byte_size_t(), unboxed(bytes), c10::DataPtr(nullptr, device),
      c10::GetAllocator(c10::kMeta), /*resizable=*/true);
  impl->release_data_and_set_meta_custom_data_ptr_error_msg_(no_memory_message());
  return {std::move(impl)};
}

at::Tensor make_fake(const TensorSpec& spec) {
  return make_fake(fake_storage(bytes_spanned(spec), spec.device), spec);
}

at::Tensor make_fake(c10::Storage storage, const TensorSpec& spec) {
  at::Tensor tensor =
      assemble(std::move(storage), spec.dtype, spec.sizes, spec.strides, spec.storage_offset);
  if (!spec.format.is_strided()) tensor = at::Tensor(in_format(tensor, spec.format));
  if (spec.requires_grad) tensor.set_requires_grad(true);
  return tensor;
}

at::Tensor fake_like(const at::TensorBase& real) {
  if (is_formatted(real)) return make_fake(TensorSpec::of(real));
  at::Tensor twin =
      make_fake(fake_storage(real.storage().sym_nbytes(), real.device()), TensorSpec::of(real));
  copy_lazy_bits(real, twin);
  return twin;
}

at::Tensor fake_like(const at::TensorBase& real, c10::SymIntArrayRef sizes) {
  TensorSpec spec = TensorSpec::of(real);
  spec.sizes = Sizes(sizes);
  if (is_formatted(real)) return make_fake(spec);
  if (real.is_contiguous()) {
    spec.strides = dense_strides(sizes);
  } else if (real.is_non_overlapping_and_dense()) {
    spec.strides = strides_like(sizes, real.sizes(), real.strides());
  }
  at::Tensor twin = make_fake(spec);
  copy_lazy_bits(real, twin);
  return twin;
}

at::Tensor typical(const at::Tensor& tensor) {
  if (!has_symbolic_shape(tensor)) return tensor;
  Sizes sizes;
  Sizes strides;
  for (const c10::SymInt& size : tensor.sym_sizes()) sizes.emplace_back(typical(size));
  for (const c10::SymInt& stride : tensor.sym_strides()) strides.emplace_back(typical(stride));
  return fake_view(tensor, sizes, strides, 0);
}

at::Tensor fake_view(const at::TensorBase& base, c10::SymIntArrayRef sizes,
                     c10::SymIntArrayRef strides, const c10::SymInt& offset) {
  at::Tensor view = assemble(base.storage(), base.scalar_type(), sizes, strides, offset);
  copy_lazy_bits(base, view);
  return view;
}

bool touched_fake_memory(const std::exception& error) {
  return std::string_view(error.what()).find(no_memory_message()) != std::string_view::npos;
}

}  // namespace fxx
