// The tensors among boxed values.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/ivalue.h>

#include <algorithm>
#include <functional>
#include <vector>

namespace fxx {

inline bool is_tensor_list(const c10::IValue& value) {
  return value.isTensorList() || value.isOptionalTensorList();
}

/// Calls `f` on each defined tensor in `values` and in the lists among them.
template <class F>
void for_each_tensor(c10::ArrayRef<c10::IValue> values, const F& f) {
  for (const c10::IValue& value : values) {
    if (value.isTensor()) {
      if (value.toTensor().defined()) f(value.toTensor());
    } else if (value.isTuple()) {
      for_each_tensor(value.toTupleRef().elements().asArrayRef(), f);
    } else if (value.isList()) {
      for_each_tensor(value.toListRef(), f);
    }
  }
}

/// Whether `test` holds for one of those tensors.
template <class Test>
bool any_tensor_in(c10::ArrayRef<c10::IValue> values, const Test& test) {
  bool found = false;
  for_each_tensor(values,
                  [&](const at::Tensor& tensor) { found = found || std::invoke(test, tensor); });
  return found;
}

inline std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for_each_tensor(values, [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
  return tensors;
}

/// `value` with each defined tensor replaced by `f` of it. Lists are copied, never changed.
template <class F>
c10::IValue map_tensors(const c10::IValue& value, const F& f) {
  if (value.isTensor() && value.toTensor().defined()) return f(value.toTensor());
  if (!is_tensor_list(value)) return value;
  c10::impl::GenericList list(value.toList().elementType());
  list.reserve(value.toListRef().size());
  for (const c10::IValue& item : value.toListRef()) list.push_back(map_tensors(item, f));
  return list;
}

/// What has been assumed since it was made may have settled it, and `toScalar` then gives a plain
/// one.
inline bool is_symbolic(const c10::IValue& value) {
  return value.isSymInt() || value.isSymFloat() || value.isSymBool();
}

/// Whether a size or a number among `values` is symbolic.
inline bool has_symbols(c10::ArrayRef<c10::IValue> values) {
  return std::ranges::any_of(values, [](const c10::IValue& value) {
    if (value.isTensor()) return value.unsafeToTensorImpl()->has_symbolic_sizes_strides();
    return value.isList() ? has_symbols(value.toListRef()) : is_symbolic(value);
  });
}

inline bool is_wrapped_number(const at::TensorBase& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

inline const c10::StorageImpl* storage_of(const at::TensorBase& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

/// From the start of its first element to the end of its last. None if it is empty.
inline size_t spanned_bytes(const at::TensorBase& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

/// Of a list or a tuple.
inline c10::ArrayRef<c10::IValue> elements_of(const c10::IValue& value) {
  return value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef();
}

}  // namespace fxx
