// The last resort of shape inference: PyTorch's own kernels for the meta device.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "fxx/ir/refusal.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/rule.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

/// Pairs fake tensors with meta ones for one call, and keeps which of them share a storage.
class Mirror {
 public:
  at::Tensor to_meta(const at::Tensor& tensor) {
    if (!is_fake(tensor)) return tensor;
    if (!device_ || (device_->is_cpu() && tensor.dim() > 0)) device_ = tensor.device();
    at::Tensor meta = at::detail::make_tensor<c10::TensorImpl>(
        meta_storage(tensor.storage()), c10::DispatchKeySet(c10::DispatchKey::Meta),
        tensor.dtype());
    copy_geometry(tensor, meta);
    tensors_.push_back({tensor, meta});
    return meta;
  }

  at::Tensor to_fake(const at::Tensor& meta) {
    for (const auto& [fake, twin] : tensors_) {
      if (!twin.is_same(meta)) continue;
      // The kernel returned one of its arguments, and may have resized it.
      fake.unsafeGetTensorImpl()->set_storage_keep_dtype(storage_for(meta.storage()));
      copy_geometry(meta, fake);
      return fake;
    }
    if (!is_plain(meta)) refuse(Reason::UnsupportedTensor, "a sparse, nested or quantized result");
    TensorSpec spec = TensorSpec::of(meta);
    spec.requires_grad = false;
    at::Tensor fake = make_fake(storage_for(meta.storage()), spec);
    copy_geometry(meta, fake);
    return fake;
  }

  void place_results_on(c10::Device device) { device_ = device; }

 private:
  template <class T>
  struct Pair {
    T fake;
    T meta;
  };

  /// `is_alias_of` would look at their memory.
  static bool same(const c10::Storage& a, const c10::Storage& b) {
    return a.unsafeGetStorageImpl() == b.unsafeGetStorageImpl();
  }

  static void copy_geometry(const at::Tensor& from, const at::Tensor& to) {
    to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sym_sizes(), from.sym_strides(),
                                                    from.sym_storage_offset());
    to._set_conj(from.is_conj());
    to._set_neg(from.is_neg());
  }

  c10::Storage meta_storage(const c10::Storage& fake) {
    for (const auto& pair : storages_) {
      if (same(pair.fake, fake)) return pair.meta;
    }
    c10::Storage meta(c10::Storage::use_byte_size_t(), fake.sym_nbytes(),
                      c10::GetAllocator(c10::kMeta), /*resizable=*/true);
    storages_.push_back({fake, meta});
    return meta;
  }

  c10::Storage storage_for(const c10::Storage& meta) {
    for (const auto& pair : storages_) {
      if (!same(pair.meta, meta)) continue;
      pair.fake.set_nbytes(meta.sym_nbytes());
      return pair.fake;
    }
    storages_.push_back({fake_storage(meta.sym_nbytes(), device_.value_or(c10::kCPU)), meta});
    return storages_.back().fake;
  }

  std::vector<Pair<at::Tensor>> tensors_;
  std::vector<Pair<c10::Storage>> storages_;
  std::optional<c10::Device> device_;
};

bool is_device(const c10::Argument& formal) {
  return formal.type()->isSubtypeOf(*c10::OptionalType::create(c10::DeviceObjType::get()));
}

}  // namespace

Stack run_meta_kernel(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const std::string& name = Operator::of(op).path();
  if (has_symbols(arguments)) throw Refusal(Reason::NumberFromData);

  Mirror mirror;
  Stack stack;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (is_device(op.schema().arguments()[i])) {
      if (arguments[i].isDevice()) mirror.place_results_on(arguments[i].toDevice());
      stack.emplace_back(c10::Device(c10::kMeta));
    } else {
      stack.push_back(map_tensors(arguments[i], [&](auto& t) { return mirror.to_meta(t); }));
    }
  }
  try {
    const c10::impl::ExcludeDispatchKeyGuard unrecorded(
        c10::autocast_dispatch_keyset.add(kRecordKey));
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    if (any_tensor_in(arguments, &at::Tensor::defined)) {
      op.callBoxed(stack);
    } else {
      op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &stack);
    }
  } catch (...) {
    // The kernel's own error goes on its way, as the cause of the refusal or as an interrupt.
    RefusalLog::note(
        op.hasTag(at::Tag::dynamic_output_shape) ? Reason::SizeFromData : Reason::NoShapeRule,
        name);
    throw;
  }
  for (c10::IValue& result : stack) {
    result = map_tensors(result, [&](auto& t) { return mirror.to_fake(t); });
  }
  return stack;
}

}  // namespace fxx
