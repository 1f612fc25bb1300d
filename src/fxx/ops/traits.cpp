#include "fxx/ops/traits.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <array>
#include <ranges>
#include <unordered_map>

#include "fxx/ir/words.h"

namespace fxx {
namespace {

struct Row {
  Trait trait;
  /// A name stands for all overloads of an ATen operator and of its in-place twin, and
  /// `name.overload` for one.
  std::string_view operators;
};

constexpr auto kTraits = std::to_array<Row>({
    {Trait::UpdatesStatistics,
     "batch_norm instance_norm native_batch_norm cudnn_batch_norm miopen_batch_norm "
     "_batch_norm_impl_index batch_norm_update_stats batch_norm_gather_stats "
     "batch_norm_gather_stats_with_counts"},
    {Trait::HidesView,
     "dropout feature_dropout alpha_dropout feature_alpha_dropout type_as einsum meshgrid data "
     "broadcast_tensors atleast_1d atleast_2d atleast_3d sum_to_size cartesian_prod to_dense "
     "dequantize unsafe_chunk unsafe_split unsafe_split_with_sizes _unsafe_view conj_physical "
     "lift flatten_dense_tensors unflatten_dense_tensors histogramdd align_tensors"},
    {Trait::ViewsOrCopies,
     "contiguous reshape reshape_as flatten ravel sum_to_size flatten_dense_tensors"},
    {Trait::SeesMemory,
     "as_strided as_strided_scatter as_strided_copy sym_stride sym_storage_offset is_set_to "
     "set_.source_Tensor_storage_offset _add_batch_dim"},
    {Trait::SharesParts,
     "sparse_coo_tensor sparse_compressed_tensor sparse_csr_tensor sparse_csc_tensor "
     "sparse_bsr_tensor sparse_bsc_tensor _sparse_coo_tensor_unsafe "
     "_sparse_coo_tensor_with_dims_and_tensors _sparse_compressed_tensor_unsafe "
     "_sparse_csr_tensor_unsafe _sparse_csc_tensor_unsafe _sparse_bsr_tensor_unsafe "
     "_sparse_bsc_tensor_unsafe values _values indices _indices crow_indices col_indices "
     "ccol_indices row_indices"},
    {Trait::GivesContiguous,
     "new_zeros new_ones new_full new_empty linear mm addmm bmm baddbmm embedding repeat"},
    {Trait::GivesUnset,
     "empty empty_like empty_strided empty_permuted empty_quantized new_empty new_empty_strided "
     "_empty_affine_quantized _empty_per_channel_affine_quantized resize resize_as"},
    {Trait::KeepsOrder,
     "convolution conv2d conv3d conv_transpose2d conv_transpose3d max_pool2d "
     "max_pool2d_with_indices avg_pool2d adaptive_avg_pool2d _adaptive_avg_pool2d "
     "adaptive_max_pool2d upsample_nearest2d upsample_bilinear2d "
     "upsample_bicubic2d pixel_shuffle pixel_unshuffle prelu _to_copy"},
    {Trait::TakesAnyOrder,
     "sum mean amax amin linear matmul mm bmm addmm scaled_dot_product_attention cat index "
     "index_select gather embedding"},
    {Trait::KeepsValues, "alias detach lift_fresh_copy"},
    {Trait::RestridesOnly,
     "select slice narrow transpose t permute squeeze unsqueeze expand expand_as broadcast_to "
     "split split_with_sizes chunk unbind unsafe_split unsafe_chunk diagonal unfold movedim "
     "swapaxes mT numpy_T"},
    {Trait::ReadsShapeOnly,
     "sym_size sym_numel new_zeros new_ones new_full new_empty zeros_like ones_like full_like "
     "empty_like"},
    {Trait::AsksType,
     "result_type promote_types can_cast is_floating_point is_complex is_signed is_conj is_neg "
     "is_leaf dim _has_compatible_shallow_copy_type"},
    {Trait::AsksSize,
     "is_same_size size stride numel sym_size sym_stride sym_numel cudnn_is_acceptable "
     "_use_cudnn_ctc_loss _has_same_storage_numel"},
    // Composite operators lack ATen's tag for this.
    {Trait::SizedByData,
     "where.default nonzero_numpy repeat_interleave.self_Tensor narrow.Tensor unique_consecutive "
     "tensor_split.tensor_indices_or_sections _pack_padded_sequence _pad_packed_sequence "
     "lstm.data gru.data rnn_tanh.data rnn_relu.data segment_reduce"},
    {Trait::SizedAsFirst,
     "index_add index_copy index_fill index_put index_reduce scatter scatter_add scatter_reduce"},
    {Trait::SizedByScalars, "arange range"},
    {Trait::IndexesByNumber, "select roll tril triu"},
    {Trait::RankedBySize, "squeeze squeeze_copy"},
    {Trait::FixedCount,
     "split_with_sizes split.sizes unsafe_split_with_sizes nonzero_numpy where meshgrid "
     "broadcast_tensors tensor_split.indices atleast_1d atleast_2d atleast_3d"},
    // Besides views, pointwise operators and reductions.
    {Trait::Infallible,
     "_foreach_add _foreach_sub _foreach_mul _foreach_div _foreach_neg _foreach_sqrt _foreach_lerp "
     "_foreach_addcmul _foreach_addcdiv _foreach_maximum _foreach_norm "
     "linear bilinear matmul mm bmm mv dot outer addmm baddbmm einsum tensordot conv1d conv2d "
     "conv3d convolution conv_transpose1d conv_transpose2d conv_transpose3d "
     "scaled_dot_product_attention batch_norm instance_norm layer_norm group_norm rms_norm softmax "
     "log_softmax gelu silu glu relu6 elu leaky_relu prelu hardtanh hardswish hardsigmoid softplus "
     "mish dropout feature_dropout max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d "
     "avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d upsample_nearest2d "
     "upsample_bilinear2d upsample_bicubic2d lstm.input gru.input cat concat stack pad "
     "constant_pad_nd roll flip repeat tile tril triu cumsum sort argsort topk where masked_fill "
     "type_as copy fill zero clone arange linspace eye zeros ones full empty rand randn randint "
     "randperm zeros_like ones_like full_like empty_like rand_like randn_like new_zeros new_ones "
     "new_full new_empty scalar_tensor uniform mse_loss l1_loss rsub floor_divide __and__ __or__ "
     "__xor__ __iand__ __ior__ requires_grad_ data lift_fresh_copy add sub mul div"},
    {Trait::Divides, "div divide floor_divide remainder fmod pow"},
});

/// Arguments that switch off the update of statistics, and random draws, by being false or zero.
constexpr Words kStatisticsSwitches("training use_input_stats");
constexpr Words kDrawSwitches("train training dropout dropout_p");

using Traits = uint32_t;

Traits bit(Trait trait) { return Traits{1} << static_cast<unsigned>(trait); }

template <class F>
void for_each_name(const F& f) {
  for (const auto& [trait, operators] : kTraits) {
    for (const auto& name : std::views::split(operators, ' '))
      f(std::string_view(name.begin(), name.end()), trait);
  }
}

Traits traits_named(std::string_view name) {
  static const auto& index = *[] {
    auto* by_name = new std::unordered_map<std::string_view, Traits>;
    for_each_name([&](std::string_view word, Trait trait) { (*by_name)[word] |= bit(trait); });
    return by_name;
  }();
  const auto found = index.find(name);
  return found != index.end() ? found->second : 0;
}

Traits traits_of(const Operator& op) {
  constexpr std::string_view kAten = "aten.";
  if (!op.path().starts_with(kAten)) return 0;
  thread_local ska::flat_hash_map<const Operator*, Traits> known;
  const auto [entry, is_new] = known.emplace(&op, 0);
  if (!is_new) return entry->second;
  const std::string_view overload = std::string_view(op.path()).substr(kAten.size());
  const std::string_view name = overload.substr(0, overload.find('.'));
  const bool in_place = name.ends_with('_') && !name.ends_with("__");
  return entry->second = traits_named(overload) | traits_named(name) |
                         (in_place ? traits_named(name.substr(0, name.size() - 1)) : 0);
}

/// The value of an argument, or null if it is not known before the call.
using ValueAt = c10::function_ref<const c10::IValue*(size_t position)>;

bool is_switched_off(const Operator& op, Words switches, ValueAt value_at) {
  const std::vector<c10::Argument>& formals = op.schema().arguments();
  return std::ranges::any_of(std::views::iota(size_t{0}, formals.size()), [&](size_t i) {
    const c10::IValue* value = switches.contains(formals[i].name()) ? value_at(i) : nullptr;
    const bool is_plain = value && (value->isBool() || value->isInt() || value->isDouble());
    return is_plain && !value->toScalar().toBool();
  });
}

bool is_absent(const c10::IValue* tensor) {
  return tensor != nullptr &&
         (tensor->isNone() || (tensor->isTensor() && !tensor->toTensor().defined()));
}

Positions written_given(const Operator& op, ValueAt value_at) {
  const bool updates = has_trait(op, Trait::UpdatesStatistics) &&
                       !is_switched_off(op, kStatisticsSwitches, value_at);
  const std::vector<c10::Argument>& formals = op.schema().arguments();
  Positions written;
  for (size_t i = 0; i < formals.size(); ++i) {
    const c10::AliasInfo* alias = formals[i].alias_info();
    const bool is_statistic =
        updates && formals[i].name().starts_with("running_") && !is_absent(value_at(i));
    if (is_statistic || (alias != nullptr && alias->isWrite())) written.push_back(i);
  }
  return written;
}

bool draws_given(const Operator& op, ValueAt value_at) {
  return op.handle().hasTag(at::Tag::nondeterministic_seeded) &&
         !(op.path().starts_with("aten.") && is_switched_off(op, kDrawSwitches, value_at));
}

const c10::IValue* constant_at(const Node& call, size_t position) {
  if (const Argument* given = given_argument(call, position)) return given->constant();
  const auto& fallback = operator_of(call)->schema().arguments()[position].default_value();
  return fallback ? &*fallback : nullptr;
}

}  // namespace

bool has_trait(const Operator& op, Trait trait) { return (traits_of(op) & bit(trait)) != 0; }

bool has_trait(const Node& node, Trait trait) {
  const Operator* op = operator_of(node);
  return op != nullptr && has_trait(*op, trait);
}

bool has_trait(std::string_view name, Trait trait) {
  return (traits_named(name) & bit(trait)) != 0;
}

std::vector<std::string_view> names_in_table() {
  std::vector<std::string_view> names;
  for_each_name([&](std::string_view name, Trait) { names.push_back(name); });
  return names;
}

bool may_alias(const Operator& op) {
  const auto is_view = [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  };
  return has_trait(op, Trait::HidesView) || has_trait(op, Trait::SharesParts) ||
         std::ranges::any_of(op.schema().returns(), is_view);
}

const Operator* functional_twin(const Operator& op) {
  if (!op.path().starts_with("aten.") || has_trait(op, Trait::UpdatesStatistics)) return nullptr;
  std::string name = op.schema().name().substr(std::string_view("aten::").size());
  if (name.starts_with("__i") && name.ends_with("__")) {
    name.erase(2, 1);
  } else if (name.ends_with('_')) {
    name.pop_back();
  }
  std::vector<c10::Argument> formals = op.schema().arguments();
  std::erase_if(formals, [](const c10::Argument& formal) { return formal.is_out(); });
  const auto same_type = [](auto& a, auto& b) { return *a.real_type() == *b.real_type(); };
  for (const std::string& candidate : {name + "_functional", name}) {
    for (const Operator* twin : Operator::overloads(candidate)) {
      if (!twin->schema().is_mutable() &&
          std::ranges::equal(twin->schema().arguments(), formals, same_type))
        return twin;
    }
  }
  return nullptr;
}

Positions written_arguments(const Operator& op, c10::ArrayRef<c10::IValue> arguments) {
  return written_given(op, [&](size_t i) { return &arguments[i]; });
}

Positions written_arguments(const Node& call) {
  const Operator* op = operator_of(call);
  return op != nullptr ? written_given(*op, [&](size_t i) { return constant_at(call, i); })
                       : Positions();
}

bool draws(const Operator& op, c10::ArrayRef<c10::IValue> arguments) {
  return draws_given(op, [&](size_t i) { return &arguments[i]; });
}

bool draws(const Node& call) {
  const Operator* op = operator_of(call);
  return op != nullptr && draws_given(*op, [&](size_t i) { return constant_at(call, i); });
}

const Argument* given_argument(const Node& call, size_t position) {
  if (position < call.args().size()) return &call.args()[position];
  return find_keyword(call.kwargs(), operator_of(call)->schema().arguments().at(position).name());
}

}  // namespace fxx
