#include "fxx/record/undo.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/InferenceMode.h>

#include <cstring>
#include <ranges>

#include "fxx/shape/infer.h"
#include "fxx/shape/tensors.h"

namespace fxx {

void Undo::save(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return;
  const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordKey);
  // The memory from the first element to the last can be copied even if elements overlap.
  const auto length = static_cast<int64_t>(spanned_bytes(tensor) / tensor.itemsize());
  const int64_t version = tensor.is_inference() ? 0 : tensor._version();
  if (tensor.is_cpu() && tensor.const_data_ptr() != nullptr) {
    // This happens on every call, and two operators would cost more than most copies.
    at::Tensor copy = at::detail::empty_cpu({length}, tensor.scalar_type());
    std::memcpy(copy.mutable_data_ptr(), tensor.const_data_ptr(), copy.nbytes());
    return memory_.push_back({tensor, at::Tensor(), std::move(copy), version});
  }
  const at::Tensor span = tensor.variable_data().as_strided({length}, {1});
  memory_.push_back({tensor, span, span.clone(), version});
}

void Undo::save(const at::Tensor& tensor, c10::List<std::optional<at::Tensor>> indices) try {
  const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordKey);
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  for (size_t i = 0; i < indices.size(); ++i) {
    if (const std::optional<at::Tensor> index = indices.get(i)) indices.set(i, index->clone());
  }
  const int64_t version = tensor.is_inference() ? 0 : tensor._version();
  memory_.push_back({tensor, at::Tensor(), tensor.index(indices), version, indices});
} catch (const c10::Error&) {
  save(tensor);  // The write will fail too, but perhaps not at once.
}

void Undo::save(at::Generator generator) {
  const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordKey);
  const std::scoped_lock lock(generator.mutex());
  generators_.emplace_back(generator, generator.get_state());
}

void Undo::restore() {
  const c10::InferenceMode any_tensor;
  const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordKey);
  for (const auto& [owner, span, copy, version, indices] : std::views::reverse(memory_)) {
    if (indices) {
      owner.variable_data().index_put_(*indices, copy);
    } else if (span.defined()) {
      span.copy_(copy);
    } else {
      std::memcpy(owner.mutable_data_ptr(), copy.const_data_ptr(), copy.nbytes());
    }
    if (owner.is_inference()) continue;
    c10::VariableVersion counter = owner.unsafeGetTensorImpl()->version_counter();
    counter.set_version(version);
  }
  for (auto& [generator, state] : generators_) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(state);
  }
}

}  // namespace fxx
