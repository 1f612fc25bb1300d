#include "fxx/record/operator_facts.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>

#include "fxx/ir/words.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

// A word is an operator's name, or its name and overload.

/// Composite operators that lack ATen's tag for this.
constexpr Words kSizedByData(
    "where.default nonzero_numpy repeat_interleave.self_Tensor narrow.Tensor unique_consecutive "
    "tensor_split.tensor_indices_or_sections _pack_padded_sequence _pad_packed_sequence lstm.data "
    "gru.data rnn_tanh.data rnn_relu.data segment_reduce");

constexpr Words kQueries(
    "result_type promote_types can_cast is_floating_point is_complex is_signed is_conj is_neg "
    "is_same_size is_leaf size stride numel dim sym_size sym_stride sym_numel cudnn_is_acceptable "
    "_has_compatible_shallow_copy_type _use_cudnn_ctc_loss");

/// Besides views, pointwise operators and reductions. An omission costs only time.
constexpr Words kInfallible(
    "linear bilinear matmul mm bmm mv dot outer addmm baddbmm einsum tensordot conv1d conv2d "
    "conv3d "
    "convolution conv_transpose1d conv_transpose2d conv_transpose3d scaled_dot_product_attention "
    "batch_norm instance_norm layer_norm group_norm rms_norm softmax log_softmax gelu silu glu "
    "relu6 elu leaky_relu prelu hardtanh hardswish hardsigmoid softplus mish dropout "
    "feature_dropout max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d "
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d upsample_nearest2d "
    "upsample_bilinear2d upsample_bicubic2d lstm.input gru.input cat concat stack pad "
    "constant_pad_nd roll flip repeat tile tril triu cumsum sort argsort topk where masked_fill "
    "type_as copy fill zero clone arange linspace eye zeros ones full empty rand randn randint "
    "randperm zeros_like ones_like full_like empty_like rand_like randn_like new_zeros new_ones "
    "new_full new_empty scalar_tensor uniform mse_loss l1_loss rsub floor_divide __and__ __or__ "
    "__xor__ __iand__ __ior__ requires_grad data lift_fresh_copy add sub mul div");

/// Pointwise, but they fail on an integer zero or a negative power.
constexpr Words kDivisions("div divide floor_divide remainder fmod pow");

bool gives_only_tensors(const c10::FunctionSchema& schema) {
  return std::ranges::all_of(schema.returns(), [](const c10::Argument& result) {
    const c10::TypePtr& type = result.type();
    const auto inner = type->containedTypes();
    return (inner.size() == 1 ? inner[0] : type)->kind() == c10::TypeKind::TensorType;
  });
}

bool has_tensor(c10::ArrayRef<c10::IValue> values, bool (*matches)(const at::Tensor&)) {
  bool found = false;
  for_each_tensor(values, [&](const at::Tensor& tensor) { found = found || matches(tensor); });
  return found;
}

}  // namespace

OperatorFacts::OperatorFacts(const Operator& of) : op(&of) {
  const c10::OperatorHandle& handle = op->handle();
  const c10::FunctionSchema& schema = op->schema();
  const std::string_view path = op->path();
  const std::string_view overload = path.substr(path.find('.') + 1);
  std::string_view name = overload.substr(0, overload.find('.'));
  if (name.ends_with('_') && !name.ends_with("__")) name.remove_suffix(1);
  is_aten = path.starts_with("aten.");
  const auto among = [&](Words words) {
    return is_aten && (words.contains(name) || words.contains(overload));
  };

  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::Argument& formal = schema.arguments()[i];
    // Normalization updates its running statistics, although its schema does not say so.
    if ((formal.alias_info() != nullptr && formal.alias_info()->isWrite()) ||
        formal.name().starts_with("running_")) {
      written_.push_back(i);
    }
    if (among(Words("batch_norm instance_norm")) &&
        Words("training use_input_stats").contains(formal.name())) {
      training_ = i;
    }
  }
  const bool is_view =
      written_.empty() && !schema.returns().empty() && schema.returns()[0].alias_info() != nullptr;

  is_ignored = path.starts_with("profiler.");
  is_literal = among(Words("lift_fresh"));
  is_query = among(kQueries);
  reads_data = !is_query && !gives_only_tensors(schema);
  is_random = handle.hasTag(at::Tag::nondeterministic_seeded);
  is_unset = name.find("empty") != std::string_view::npos || name.starts_with("resize");
  changes_shape = handle.hasTag(at::Tag::inplace_view) || among(Words("requires_grad"));
  indexes_ = among(Words("index"));
  sized_by_data_ = handle.hasTag(at::Tag::dynamic_output_shape) || among(kSizedByData);
  divides_ = among(kDivisions);
  infallible_ = is_aten && !sized_by_data_ &&
                (is_view || changes_shape || handle.hasTag(at::Tag::pointwise) ||
                 handle.hasTag(at::Tag::reduction) || among(kInfallible));
}

bool OperatorFacts::is_sized_by_data(c10::ArrayRef<c10::IValue> arguments) const {
  static const Operator& one_hot = Operator::named("aten::one_hot");
  if (op == &one_hot) return arguments[1].toInt() < 0;
  if (indexes_) {
    return has_tensor(arguments.slice(1, 1), [](const at::Tensor& index) {
      return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
    });
  }
  const std::optional<int> size =
      sized_by_data_ ? op->schema().argumentIndexWithName("output_size") : std::nullopt;
  return sized_by_data_ && (!size || arguments[*size].isNone());
}

bool OperatorFacts::may_fail(c10::ArrayRef<c10::IValue> arguments) const {
  const auto is_float = [](const at::Tensor& tensor) { return tensor.is_floating_point(); };
  return !infallible_ || (divides_ && !has_tensor(arguments, is_float));
}

c10::ArrayRef<size_t> OperatorFacts::written(c10::ArrayRef<c10::IValue> arguments) const {
  if (training_ && !arguments[*training_].toBool()) return {};
  return written_;
}

}  // namespace fxx
