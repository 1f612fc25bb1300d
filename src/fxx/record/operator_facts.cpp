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

constexpr Words kTypeQueries(
    "result_type promote_types can_cast is_floating_point is_complex is_signed is_conj is_neg "
    "is_leaf dim _has_compatible_shallow_copy_type");
constexpr Words kSizeQueries(
    "is_same_size size stride numel sym_size sym_stride sym_numel cudnn_is_acceptable "
    "_use_cudnn_ctc_loss");

/// They give a list, with as many tensors as their other arguments or a rank say.
constexpr Words kFixedCounts(
    "split_with_sizes split.sizes unsafe_split_with_sizes nonzero_numpy where meshgrid "
    "broadcast_tensors tensor_split.indices atleast_1d atleast_2d atleast_3d");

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
  ignores_sizes = among(kTypeQueries);
  is_query = ignores_sizes || among(kSizeQueries);
  counts_by_size = !among(kFixedCounts) && !name.starts_with("_foreach_") &&
                   schema.returns().size() == 1 &&
                   schema.returns()[0].type()->kind() == c10::TypeKind::ListType;
  ranks_by_size = among(Words("squeeze squeeze_copy"));
  reads_data = !is_query && !gives_only_tensors(schema);
  is_random = handle.hasTag(at::Tag::nondeterministic_seeded);
  is_unset = name.find("empty") != std::string_view::npos || name.starts_with("resize");
  changes_shape = handle.hasTag(at::Tag::inplace_view) || among(Words("requires_grad"));
  indexes_ = among(Words("index"));
  selects_ = among(Words("select roll tril triu"));
  counts_up_ = among(Words("arange range"));
  reshapes_ = among(Words("contiguous reshape reshape_as flatten ravel sum_to_size"));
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

bool OperatorFacts::is_sized_by(size_t position) const {
  c10::TypePtr type = op->schema().arguments()[position].type();
  while (type->containedTypes().size() == 1) type = type->containedType(0);
  const bool scales = op->schema().arguments()[position].name() == "scale_factors";
  return counts_up_ || scales || (type->kind() == c10::TypeKind::IntType && !selects_);
}

bool OperatorFacts::may_copy(c10::ArrayRef<c10::IValue> arguments) const {
  const std::optional<int> format = op->schema().argumentIndexWithName("memory_format");
  const bool converts = !op->schema().returns().empty() &&
                        op->schema().returns()[0].alias_info() != nullptr && format &&
                        !arguments[*format].isNone();
  // Many operators give an empty tensor back as it is.
  return reshapes_ || converts || arguments[0].toTensor().numel() == 0;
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
