// Passes that make one layer of several.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "fxx/interpreter/storage.h"
#include "fxx/ir/words.h"
#include "fxx/passes/constants.h"
#include "fxx/passes/effects.h"
#include "fxx/shape/strides.h"

namespace fxx {
namespace {

std::optional<BatchNorm> norm_of(const GraphWithConstants& program, const Node& norm,
                                 c10::ScalarType dtype) {
  std::array<at::Tensor, 4> parts;
  for (size_t i = 0; i < parts.size(); ++i) {
    const Argument argument = argument_at(norm, i + 1);
    parts[i] = program.find(argument);
    if (!parts[i].defined() && !is_none(argument)) return std::nullopt;
  }
  const auto& [weight, bias, mean, variance] = parts;
  const Argument epsilon = argument_at(norm, 6);
  if (epsilon.constant() == nullptr) return std::nullopt;
  BatchNorm constants{weight, bias, mean, variance, epsilon.constant()->toDouble()};
  const at::Tensor shift = constants.folded_bias({});
  if (shift.scalar_type() != dtype || !shift.isfinite().all().item<bool>()) return std::nullopt;
  return constants;
}

/// Whether a layer's output channels are the first dimension of its weight and the second of its
/// result, and nothing else reads them.
bool can_absorb(const GraphWithConstants& program, const Node& layer, int64_t rank) {
  constexpr Words kLayers("conv1d conv2d conv3d convolution linear");
  if (operator_of(layer) == nullptr || !kLayers.contains(operation_of(layer))) return false;
  const at::Tensor weight = program.find(argument_at(layer, 1));
  const at::Tensor bias = program.find(argument_at(layer, 2));
  const bool is_transposed = operation_of(layer) == "convolution" &&
                             !same_argument(argument_at(layer, 6), c10::IValue(false));
  return layer.user_count() == 1 && !is_transposed && weight.defined() && weight.dim() == rank &&
         (bias.defined() ? bias.dim() == 1 : is_none(argument_at(layer, 2)));
}

/// With this many dimensions, of which the first has the channels.
at::Tensor along_first(const at::Tensor& numbers, int64_t rank) {
  c10::DimVector sizes(rank, 1);
  sizes[0] = -1;
  return numbers.view(sizes);
}

void absorb(GraphWithConstants& program, Node& layer, const BatchNorm& norm) {
  const at::Tensor weight = program.find(argument_at(layer, 1));
  const at::Tensor bias = program.find(argument_at(layer, 2));
  const std::string name = layer.name().str();
  Arguments args = layer.args();
  args.resize(std::max<size_t>(args.size(), 3));
  at::Tensor scaled = empty_on_pages(weight.sizes(), weight.options());
  at::mul_out(scaled, weight, along_first(norm.scale(), weight.dim()));
  args[1] = program.add(name + "_weight", scaled);
  args[2] = program.add(name + "_bias", norm.folded_bias(bias));
  program.graph.set_arguments(layer, std::move(args), layer.kwargs());
}

bool can_merge(const GraphWithConstants& program, const Node& node, const Node& input) {
  static const Operator* const linear = &Operator::named("aten::linear");
  if (operator_of(node) != linear || node.args()[0].node() != &input) return false;
  const at::Tensor weight = program.find(argument_at(node, 1));
  const at::Tensor bias = program.find(argument_at(node, 2));
  // A larger layer gains nothing, and would lose the activation that it could do itself.
  constexpr int64_t kLargest = 1 << 18;
  return weight.defined() && weight.dim() == 2 && weight.numel() <= kLargest &&
         (bias.defined() ? bias.sizes().equals({weight.size(0)}) : is_none(argument_at(node, 2)));
}

void merge(GraphWithConstants& program, const std::vector<Node*>& layers) {
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> biases;
  bool has_bias = false;
  for (const Node* layer : layers) {
    const at::Tensor& weight = weights.emplace_back(program.find(argument_at(*layer, 1)));
    const at::Tensor bias = program.find(argument_at(*layer, 2));
    biases.push_back(bias.defined() ? bias : at::zeros({weight.size(0)}, weight.options()));
    has_bias = has_bias || bias.defined();
  }
  const at::Tensor weight = at::cat(weights);
  TensorSpec spec = *layers[0]->value.tensor();
  spec.sizes.back() = weight.size(0);
  spec.strides = dense_strides(spec.sizes);
  const Value wide(spec);
  Node* merged =
      program.call_before(*layers[0], "aten::linear",
                          {layers[0]->args()[0], program.add("merged_weight", weight),
                           has_bias ? program.add("merged_bias", at::cat(biases)) : Argument()},
                          &wide);

  int64_t start = 0;
  for (size_t i = 0; i < layers.size(); start += weights[i++].size(0)) {
    spec.sizes.back() = weights[i].size(0);
    spec.storage_offset = start;
    const Value narrow(spec);
    Node* part = program.call_before(
        *layers[i], "aten::slice.Tensor",
        {merged, c10::IValue(-1), c10::IValue(start), c10::IValue(start + weights[i].size(0))},
        &narrow);
    // Later nodes may take views that need the layer's own layout. A plan makes no copy for this.
    program.graph.replace_uses(*layers[i],
                               program.call_before(*layers[i], "aten::contiguous", {part}));
  }
}

}  // namespace

at::Tensor BatchNorm::scale() const {
  const at::Tensor inverse_deviation = (variance + epsilon).rsqrt();
  return weight.defined() ? inverse_deviation * weight : inverse_deviation;
}

at::Tensor BatchNorm::folded_bias(const at::Tensor& layer_bias) const {
  const at::Tensor shift = (layer_bias.defined() ? layer_bias - mean : -mean) * scale();
  return bias.defined() ? shift + bias : shift;
}

void fold_batch_norms(GraphWithConstants& program) {
  const Operator* inference = &Operator::named("aten::_native_batch_norm_legit_no_training");
  for (Node& node : program.graph.nodes()) {
    Node* norm = builtin_of(node) == Builtin::GetItem ? node.args()[0].node() : nullptr;
    if (norm == nullptr || operator_of(*norm) != inference || norm->user_count() != 1) continue;
    const TensorSpec* spec = node.value.tensor();
    if (!same_argument(node.args()[1], c10::IValue(0)) || spec == nullptr) continue;
    // Sixteen bits would round the folded weights too coarsely. A plan applies the norm to its
    // sums.
    if (spec->dtype != at::kFloat && spec->dtype != at::kDouble) {
      const auto given = [&](size_t i) { return argument_at(*norm, i); };
      const Argument no = c10::IValue(false);
      program.graph.replace_uses(node, program.call_before(node, "aten::batch_norm",
                                                           {given(0), given(1), given(2), given(3),
                                                            given(4), no, given(5), given(6), no}));
      continue;
    }
    const std::optional<BatchNorm> constants = norm_of(program, *norm, spec->dtype);
    if (!constants) continue;

    Node* result = norm->args()[0].node();
    const int64_t rank = std::ssize(spec->sizes);
    if (can_absorb(program, *result, rank)) {
      absorb(program, *result, *constants);
    } else {
      Node* scale = program.add("scale", along_first(constants->scale(), rank - 1));
      Node* shift = program.add("shift", along_first(constants->folded_bias({}), rank - 1));
      result = program.call_before(node, "aten::mul.Tensor", {result, scale});
      result = program.call_before(node, "aten::add.Tensor", {result, shift});
    }
    program.graph.replace_uses(node, result);
    // So that the layer has one reader again, which may be another batch norm.
    program.graph.erase(node);
    program.graph.erase(*norm);
  }
}

void merge_linears(GraphWithConstants& program) {
  std::vector<std::vector<Node*>> groups;
  for (Node& input : program.graph.nodes()) {
    std::vector<Node*> layers;
    for (const Use& use : input.uses()) {
      if (can_merge(program, *use.user, input)) layers.push_back(use.user);
    }
    if (layers.size() < 2) continue;
    std::ranges::sort(layers, {}, [&](const Node* node) { return program.graph.position(*node); });
    groups.push_back(std::move(layers));
  }
  for (const std::vector<Node*>& layers : groups) merge(program, layers);
}

}  // namespace fxx
