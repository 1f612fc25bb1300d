// The kernel is only ever shown inputs whose zero point is 0: the true one goes into the padding
// and the bias. A packed weight then serves every grid, and the kernel takes its fastest path.
#include "fxx/targets/cpu/int8/onednn.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <unordered_map>

#include "fxx/interpreter/storage.h"

namespace fxx::int8::onednn {

struct Packed {
  at::Tensor weight;
  at::Tensor sums;   ///< Of each output channel's weights.
  at::Tensor zeros;  ///< Their zero points.

  mutable std::mutex mutex;
  /// By the sizes of an input, and then its zero point.
  mutable std::map<std::vector<int64_t>, bool> verdicts;
};

namespace {

struct Kernels {
  c10::OperatorHandle pack;
  c10::OperatorHandle convolve;
  c10::OperatorHandle convolve_and_add;
};

std::optional<Kernels> find_kernels() {
#ifdef __x86_64__
  // These operators are private to libtorch, so another version may have changed them.
  const auto find = [](const c10::OperatorName& name, size_t arguments) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    return op && op->schema().arguments().size() == arguments ? op : std::nullopt;
  };
  const auto pack = find({"onednn::qconv_prepack", ""}, 9);
  const auto convolve = find({"onednn::qconv_pointwise", ""}, 17);
  const auto add = find({"onednn::qconv2d_pointwise", "binary"}, 22);
  if (at::hasMKLDNN() && pack && convolve && add) return Kernels{*pack, *convolve, *add};
#endif
  return std::nullopt;
}

const Kernels* kernels() {
  static const std::optional<Kernels> kFound = find_kernels();
  return kFound ? &*kFound : nullptr;
}

template <class... Values>
at::Tensor call(const c10::OperatorHandle& op, const Values&... values) {
  torch::jit::Stack stack = {c10::IValue(values)...};
  op.callBoxed(stack);
  return std::move(stack.front()).toTensor();
}

/// For other groups oneDNN has only its reference kernel, which is far slower than floats.
bool has_fast_groups(const Filter& filter) {
  const int64_t groups = filter.geometry.groups;
  const int64_t inputs = filter.weight.size(1);
  const int64_t outputs = filter.weight.size(0) / groups;
  return groups == 1 || (inputs == 1 && outputs == 1) || (inputs % 4 == 0 && outputs % 4 == 0);
}

/// Without VNNI, the kernel adds two products of a byte and a weight in 16 bits. It adds all the
/// products of an output in 32.
bool can_overflow(const at::Tensor& rows) {
  const at::Tensor magnitudes = rows.to(at::kShort).abs_();
  return magnitudes.max().item<int64_t>() * UINT8_MAX * 2 > INT16_MAX ||
         UINT8_MAX * magnitudes.sum(1).max().item<int64_t>() > INT32_MAX;
}

std::shared_ptr<const Packed> pack_anew(const Filter& filter, const at::Tensor& input) {
  const auto& [stride, padding, dilation, groups] = filter.geometry;
  const at::Tensor weight = filter.shaped_weight().contiguous();
  const at::Tensor rows = weight.flatten(1);
  if (can_overflow(rows)) return nullptr;
  const at::Tensor ones = at::ones(rows.size(0), at::kFloat);
  const auto packed = std::make_shared<Packed>();
  const c10::IValue sizes = input.numel() > 0 ? input.sizes() : c10::IValue();
  packed->weight =
      call(kernels()->pack, weight, ones, 1.0, 0, stride, padding, dilation, groups, sizes);
  packed->sums = rows.sum(1).to(at::kFloat);
  packed->zeros = at::zeros(rows.size(0), at::kLong);
  return packed;
}

/// A write through `.data` or NumPy leaves the version as it is. So each call compares the weight's
/// bytes with a copy. A weight that was made copy-on-write shares its memory with that copy
/// instead, until the first mutable access.
class PackCache {
 public:
  std::shared_ptr<const Packed> get(const Filter& filter, const at::Tensor& input) {
    const at::Tensor& weight = filter.weight;
    std::shared_ptr<const Entry> entry = find(filter);
    if (entry && has_same_bytes(weight, entry->copy)) return entry->packed;
    std::shared_ptr<const Packed> packed = pack_anew(filter, input);
    // Someone may have kept a pointer to any other.
    const bool shares =
        weight.is_contiguous() && is_copy_on_write(*weight.storage().unsafeGetStorageImpl());
    entry = std::make_shared<Entry>(
        Entry{WeakTensor(weight.getIntrusivePtr()),
              shares ? weight._lazy_clone() : weight.clone(c10::MemoryFormat::Contiguous),
              filter.geometry, std::move(packed)});
    const std::scoped_lock lock(mutex_);
    std::erase_if(entries_, [&](const auto& item) {
      return item.second->weight.expired() ||
             (item.first == key_of(filter) && item.second->geometry == filter.geometry);
    });
    entries_.emplace(key_of(filter), entry);
    return entry->packed;
  }

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  struct Entry {
    WeakTensor weight;
    at::Tensor copy;
    Geometry geometry;
    std::shared_ptr<const Packed> packed;
  };

  static const c10::TensorImpl* key_of(const Filter& filter) {
    return filter.weight.unsafeGetTensorImpl();
  }

  static bool has_same_bytes(const at::Tensor& weight, const at::Tensor& copy) {
    const at::Tensor dense = weight.contiguous();
    return dense.sizes() == copy.sizes() &&
           (dense.const_data_ptr() == copy.const_data_ptr() ||
            std::memcmp(dense.const_data_ptr(), copy.const_data_ptr(), copy.nbytes()) == 0);
  }

  std::shared_ptr<const Entry> find(const Filter& filter) {
    const std::scoped_lock lock(mutex_);
    for (auto [item, end] = entries_.equal_range(key_of(filter)); item != end; ++item) {
      if (item->second->geometry == filter.geometry) return item->second;
    }
    return nullptr;
  }

  std::mutex mutex_;
  std::unordered_multimap<const c10::TensorImpl*, std::shared_ptr<const Entry>> entries_;
};

c10::MemoryFormat channels_last(const at::Tensor& like) {
  return like.dim() == 4 ? c10::MemoryFormat::ChannelsLast : c10::MemoryFormat::ChannelsLast3d;
}

at::Tensor padded(const at::Tensor& codes, c10::IntArrayRef padding, int64_t zero_point) {
  std::vector<int64_t> sizes = codes.sizes().vec();
  for (size_t d = 0; d < padding.size(); ++d) sizes[d + 2] += 2 * padding[d];
  at::Tensor whole = at::empty(sizes, codes.options(), channels_last(codes)).fill_(zero_point);
  at::Tensor inside = whole;
  for (int64_t d = 0; d < std::ssize(padding); ++d)
    inside = inside.narrow(d + 2, padding[d], codes.size(d + 2));
  // A copy goes along the channels of its target, which is slow for the few that an image has.
  constexpr int64_t kFewChannels = 4;
  if (codes.size(1) > kFewChannels) {
    inside.copy_(codes);
  } else {
    for (int64_t c = 0; c < codes.size(1); ++c) inside.select(1, c).copy_(codes.select(1, c));
  }
  return whole;
}

/// The bias, less what the zero points of the input and of the residual add to the result.
at::Tensor shifted_bias(const Filter& filter, const Packed& packed, QParams input,
                        QParams residual) {
  if (input.zero_point == 0 && residual.zero_point == 0) return filter.bias;
  const auto zero = [](QParams grid) { return grid.scale * static_cast<double>(grid.zero_point); };
  return filter.bias.addcmul(packed.sums, filter.scale, -zero(input)).sub_(zero(residual));
}

/// A copy of the residual, for the kernel to add to.
at::Tensor accumulator(const Activation& residual, bool as_bytes) {
  const c10::MemoryFormat format = channels_last(residual.tensor);
  return as_bytes || !residual.grid ? residual.tensor.clone(format)
                                    : residual.floats().contiguous(format);
}

bool are_ones(c10::IntArrayRef steps) {
  return std::ranges::all_of(steps, [](int64_t step) { return step == 1; });
}

/// Whether a window can lie wholly in the padding, or have the whole input between two of its taps.
bool can_miss(const at::Tensor& input, const Filter& filter) {
  const auto& [stride, padding, dilation, groups] = filter.geometry;
  for (int64_t d = -std::ssize(padding); d < 0; ++d) {
    const int64_t margin = padding.end()[d];
    if (margin == 0) continue;
    const int64_t step = dilation.end()[d];
    if (step > input.size(d) || margin > (filter.shaped_weight().size(d) - 1) * step) return true;
  }
  return false;
}

/// On random bytes, since the caller's may be too plain to show a fault.
bool agrees_with_floats(const Activation& like, const Filter& filter, const Packed& packed) {
  const Activation input{
      at::randint(256, like.tensor.sizes(), at::detail::createCPUGenerator(), at::kByte),
      QParams{1, like.grid ? like.grid->zero_point : 0}};
  const Filter bare{filter.weight, at::ones_like(filter.scale), at::zeros_like(filter.bias),
                    filter.geometry};
  const at::Tensor expected = convolve_as_floats(input, bare);
  const at::Tensor actual = convolve(input, bare, packed, {}, /*relu=*/false, {});
  return actual.allclose(expected, /*rtol=*/0, 1e-4 * expected.abs().max().item<double>());
}

}  // namespace

bool is_right_for(const Activation& input, const Filter& filter, const Packed& packed) {
  constexpr size_t kMostVerdicts = 1024;
  if (can_miss(input.tensor, filter)) return false;
  if (are_ones(filter.geometry.stride) && are_ones(filter.geometry.dilation)) return true;
  std::vector<int64_t> key = input.tensor.sizes().vec();
  key.push_back(input.grid ? input.grid->zero_point : 0);
  const std::scoped_lock lock(packed.mutex);
  if (const auto known = packed.verdicts.find(key); known != packed.verdicts.end())
    return known->second;
  if (packed.verdicts.size() == kMostVerdicts) packed.verdicts.clear();
  const bool verdict = agrees_with_floats(input, filter, packed);
  packed.verdicts.emplace(std::move(key), verdict);
  return verdict;
}

std::shared_ptr<const Packed> pack(const Filter& filter, const at::Tensor& input) {
  // Never freed, since oneDNN may be gone by the time that statics are.
  static auto* cache = new PackCache;
  const bool usable = kernels() != nullptr && at::globalContext().userEnabledMkldnn();
  return usable && has_fast_groups(filter) ? cache->get(filter, input) : nullptr;
}

at::Tensor convolve(const Activation& input, const Filter& filter, const Packed& packed,
                    const std::optional<Activation>& residual, bool relu,
                    std::optional<QParams> grid) {
  constexpr QParams kIdentity{1, 0};
  const QParams from = input.grid.value_or(kIdentity);
  const QParams to = grid.value_or(kIdentity);
  const QParams added = residual && grid ? residual->grid.value_or(kIdentity) : kIdentity;
  auto [stride, padding, dilation, groups] = filter.geometry;

  at::Tensor codes = input.tensor;
  // The kernel skips the taps in its own padding, which is where it goes wrong with a dilation.
  if ((from.zero_point != 0 || !are_ones(dilation)) &&
      std::ranges::any_of(padding, std::identity())) {
    codes = padded(codes, padding, from.zero_point);
    std::ranges::fill(padding, 0);
  }
  codes = codes.contiguous(channels_last(codes));

  const at::Tensor bias = shifted_bias(filter, packed, from, added);
  const c10::ScalarType dtype = grid ? at::kByte : at::kFloat;
  const char* activation = relu ? "relu" : "none";
  const c10::List<std::optional<c10::Scalar>> no_arguments;
  if (!residual) {
    return call(kernels()->convolve, codes, from.scale, 0, packed.weight, filter.scale,
                packed.zeros, bias, stride, padding, dilation, groups, to.scale, to.zero_point,
                dtype, activation, no_arguments, "");
  }
  return call(kernels()->convolve_and_add, codes, from.scale, 0, packed.weight, filter.scale,
              packed.zeros, accumulator(*residual, grid.has_value()), bias, stride, padding,
              dilation, groups, to.scale, to.zero_point, dtype, added.scale, 0, "sum",
              c10::IValue(), activation, no_arguments, "");
}

}  // namespace fxx::int8::onednn
