// The last resort of shape inference: PyTorch's own kernels for the meta device. An operator that
// has none is tried on the CPU, with made-up data.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_sparse_compressed_tensor_with_dims.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims.h>
#include <ATen/ops/ones.h>

#include <algorithm>
#include <array>

#include "fxx/ir/refusal.h"
#include "fxx/ir/words.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/rule.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

/// A real tensor like `fake`. If it is sparse, it stores no element.
at::Tensor in_its_format(const at::Tensor& fake) {
  const Format format = Format::of(fake);
  const auto options = at::TensorOptions(fake.scalar_type());
  if (format.layout == c10::kMkldnn) return at::ones(fake.sizes(), options).to_mkldnn();
  if (format.layout == c10::kSparse) {
    return at::_sparse_coo_tensor_with_dims(fake.dim() - format.dense_dims, format.dense_dims,
                                            fake.sizes(), options.layout(format.layout));
  }
  const std::vector<int64_t> block(format.block.begin(),
                                   format.block.begin() + (format.block[0] > 0 ? 2 : 0));
  at::Tensor empty = at::_sparse_compressed_tensor_with_dims(
      0, format.dense_dims, fake.sizes(), block, format.index_dtype, options.layout(format.layout));
  const bool by_rows = format.layout == c10::kSparseCsr || format.layout == c10::kSparseBsr;
  (by_rows ? empty.crow_indices() : empty.ccol_indices()).zero_();
  return empty;
}

/// Pairs fake tensors with meta ones for one call, and keeps which of them share a storage.
class Mirror {
 public:
  explicit Mirror(bool has_data) : has_data_(has_data) {}

  at::Tensor to_meta(const at::Tensor& tensor) {
    if (!is_fake(tensor)) return tensor;
    if (!device_ || (device_->is_cpu() && tensor.dim() > 0)) device_ = tensor.device();
    // It is paired with nothing: with data, `coalesce` and others might not return it as it is.
    if (is_formatted(tensor)) return in_its_format(tensor);
    at::Tensor meta = at::detail::make_tensor<c10::TensorImpl>(
        meta_storage(tensor.storage()),
        c10::DispatchKeySet(has_data_ ? c10::DispatchKey::CPU : c10::DispatchKey::Meta),
        tensor.dtype());
    copy_geometry(tensor, meta);
    // 0 is a valid index, and 1 a valid scale or probability.
    if (has_data_) meta.fill_(meta.is_floating_point() ? 1 : 0);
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
    if (!has_twin(meta)) refuse(Reason::UnsupportedTensor, "a nested or quantized result");
    TensorSpec spec = TensorSpec::of(meta);
    spec.requires_grad = false;
    spec.device = device_.value_or(c10::kCPU);
    if (is_formatted(meta)) return make_fake(spec);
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
                      c10::GetAllocator(has_data_ ? c10::kCPU : c10::kMeta), /*resizable=*/true);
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

  bool has_data_;
  std::vector<Pair<at::Tensor>> tensors_;
  std::vector<Pair<c10::Storage>> storages_;
  std::optional<c10::Device> device_;
};

template <class Type>
bool accepts(const c10::Argument& formal) {
  return formal.type()->isSubtypeOf(*c10::OptionalType::create(Type::get()));
}

/// ATen tags an operator if the sizes of its results depend on data. Other libraries need not.
bool needs_trial(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  // Their meta kernels read data, although it has no say in the sizes.
  static constexpr Words kReadData(
      "aten.cov.default aten.corrcoef.default "
      "aten._foreach_addcdiv.Tensor aten._foreach_addcdiv_.Tensor aten._foreach_addcmul.Tensor "
      "aten._foreach_addcmul_.Tensor");
  if (kReadData.contains(Operator::of(op).path())) return true;
  using Key = c10::DispatchKey;
  constexpr std::array kServeMeta = {Key::Meta, Key::CompositeImplicitAutograd,
                                     Key::CompositeExplicitAutograd,
                                     Key::CompositeExplicitAutogradNonFunctional};
  const auto is_tensor = [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::TensorType;
  };
  return op.operator_name().name.starts_with("aten::") && op.hasKernelForDispatchKey(Key::CPU) &&
         std::ranges::none_of(kServeMeta, [&](Key k) { return op.hasKernelForDispatchKey(k); }) &&
         !op.hasTag(at::Tag::dynamic_output_shape) &&
         std::ranges::all_of(op.schema().returns(), is_tensor) && any_tensor_in(arguments, is_fake);
}

Stack run_kernel(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                 bool is_trial) {
  const std::string& name = Operator::of(op).path();
  if (has_symbols(arguments)) throw Refusal(Reason::NumberFromData);

  Mirror mirror(is_trial);
  Stack stack;
  try {
    const c10::impl::ExcludeDispatchKeyGuard unrecorded(
        c10::autocast_dispatch_keyset.add(kRecordKey));
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    for (size_t i = 0; i < arguments.size(); ++i) {
      const c10::Argument& formal = op.schema().arguments()[i];
      if (accepts<c10::DeviceObjType>(formal)) {
        if (arguments[i].isDevice()) mirror.place_results_on(arguments[i].toDevice());
        stack.emplace_back(c10::Device(is_trial ? c10::kCPU : c10::kMeta));
      } else if (is_trial && accepts<c10::GeneratorType>(formal)) {
        stack.emplace_back(at::detail::createCPUGenerator());
      } else {
        stack.push_back(map_tensors(arguments[i], [&](auto& t) { return mirror.to_meta(t); }));
      }
    }
    if (is_trial || any_tensor_in(arguments, &at::Tensor::defined)) {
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

}  // namespace

Stack run_meta_kernel(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  return run_kernel(op, arguments, needs_trial(op, arguments));
}

Stack run_trial(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  return run_kernel(op, arguments, /*is_trial=*/true);
}

}  // namespace fxx
