#include "fxx/plan/weights.h"

#include <ATen/TensorUtils.h>

#include "fxx/interpreter/conditions.h"
#include "fxx/interpreter/storage.h"
#include "fxx/ir/words.h"
#include "fxx/passes/constants.h"
#include "fxx/record/heap_trimming.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/tensors.h"

namespace fxx::plan {
namespace {

/// Whether a call will be one product with `weight`.
bool multiplies_by(const Node& call, const Node& weight) {
  constexpr Words kLayers("linear conv1d conv2d conv3d convolution");
  const Operator* op = operator_of(call);
  if (op == nullptr || !kLayers.contains(operation_of(call)) || call.args()[0].node() == &weight ||
      argument_at(call, 1).node() != &weight)
    return false;
  const auto is_as_usual = [&](std::string_view name, const c10::IValue& usual) {
    const std::optional<int> position = op->schema().argumentIndexWithName(name);
    return !position || same_argument(argument_at(call, *position), usual);
  };
  return is_as_usual("groups", 1) && is_as_usual("transposed", false);
}

/// Whether it is read by anything but such calls, or changed.
bool has_other_use(const Program& variant, size_t index) {
  const Node& input = *variant.inputs[index].placeholder;
  bool found = std::ranges::count(variant.updates, index, &Program::Update::input) > 0;
  for (const Use& use : input.uses()) found = found || !multiplies_by(*use.user, input);
  return found;
}

bool may_replace(const at::Tensor& tensor) {
  return is_plannable(tensor) && tensor.dim() >= 2 && is_packable(tensor) &&
         tensor.use_count() == 1 && tensor.storage().unique() && tensor.storage_offset() == 0 &&
         tensor.is_non_overlapping_and_dense();
}

/// One that `floats_of` can take as it is.
Layout packable_layout(const at::Tensor& weight) {
  if (weight.scalar_type() != at::kFloat)
    return Layout::channels_last(weight.scalar_type(), weight.sizes());
  return filter_of(weight) ? Layout::of(weight) : Layout::contiguous(at::kFloat, weight.sizes());
}

kernels::Filter floats_of(const at::Tensor& weight) {
  if (weight.scalar_type() == at::kFloat) return filter_of(weight).value_or(kernels::Filter{});
  const int64_t pairs = weight.numel() / weight.size(0) / 2;
  return {weight.size(0), pairs, 1, {{pairs, 1}}};
}

}  // namespace

std::optional<kernels::Filter> filter_of(const at::Tensor& weight) {
  const Dims sizes = {weight.size(0), weight.size(1),
                      c10::multiply_integers(weight.sizes().slice(2))};
  const auto strides = at::detail::computeStride(weight.sizes(), weight.strides(), sizes);
  if (!strides) return std::nullopt;
  return kernels::Filter{sizes[0],
                         sizes[1],
                         sizes[2],
                         {{(*strides)[0], (*strides)[1], (*strides)[2]}},
                         weight.scalar_type()};
}

bool is_packable(const at::Tensor& weight) {
  return weight.scalar_type() == at::kFloat ||
         (weight.scalar_type() == at::kBFloat16 && kernels::has_bfloat16_products() &&
          weight.numel() / weight.size(0) % 2 == 0);
}

at::Tensor pack(const at::Tensor& weight) {
  const Layout wanted = packable_layout(weight);
  const at::Tensor source = wanted.fits(weight) ? weight : wanted.allocate().copy_(weight);
  const kernels::Filter filter = floats_of(source);
  const int64_t width = kernels::best().panel_width;
  const Layout layout =
      Layout::contiguous(at::kFloat, {(filter.columns + width - 1) / width, filter.depth(), width});
  at::Tensor panels = layout.on(allocate_pages(layout.bytes()));
  kernels::best().pack(static_cast<const float*>(source.const_data_ptr()), filter,
                       panels.mutable_data_ptr<float>());
  return panels;
}

void Weights::pack_in_place(const Program& program, std::span<at::Tensor> state) {
  int64_t freed = 0;
  for (size_t i = 0; i < state.size(); ++i) {
    if (any_variant(program, [&](auto& variant) { return has_other_use(variant, i); }) ||
        !may_replace(state[i]))
      continue;
    const at::Tensor fake = fake_like(state[i]);
    packed_.emplace(storage_of(fake), Packed{fake, pack(state[i])});
    state[i] = fake;
    freed += static_cast<int64_t>(fake.nbytes());
    // The holes that weights leave in the heap are too small for their aligned copies.
    if (trim_heap_after_freeing(freed)) freed = 0;
  }
}

at::Tensor Weights::panels_of(const at::Tensor& weight) const {
  const auto found = packed_.find(storage_of(weight));
  return found != packed_.end() && same_view(found->second.fake, weight) ? found->second.panels
                                                                         : at::Tensor();
}

at::Tensor Weights::unpacked(const at::Tensor& tensor) const {
  const auto found = packed_.find(storage_of(tensor));
  if (found == packed_.end()) return tensor;
  const auto& [fake, panels] = found->second;
  const Layout layout = Layout::of(fake);
  at::Tensor weight = packable_layout(fake).allocate();
  kernels::best().unpack(panels.const_data_ptr<float>(), floats_of(weight),
                         static_cast<float*>(weight.mutable_data_ptr()));
  return layout.fits(weight) ? layout.on(weight.storage()) : layout.allocate().copy_(weight);
}

at::Tensor Weights::derived(std::string form, std::vector<at::Tensor> sources,
                            c10::function_ref<at::Tensor()> make) {
  std::vector<int64_t> identity;
  for (const at::Tensor& source : sources) {
    identity.push_back(source.defined() ? source.dim() : -1);
    if (!source.defined()) continue;
    identity.push_back(reinterpret_cast<intptr_t>(source.const_data_ptr()));
    for (const c10::IntArrayRef numbers : {source.sizes(), source.strides()})
      identity.insert(identity.end(), numbers.begin(), numbers.end());
  }
  Entry& entry = entries_[{std::move(form), std::move(identity)}];
  if (!entry.tensor.defined()) entry = {make(), std::move(sources)};
  return entry.tensor;
}

void Weights::trim() {
  std::erase_if(entries_, [](const auto& item) {
    const at::Tensor& tensor = item.second.tensor;
    return !tensor.defined() ||
           (tensor.use_count() == 1 && (!tensor.has_storage() || tensor.storage().unique()));
  });
}

}  // namespace fxx::plan
