#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "fxx/passes/constants.h"
#include "fxx/shape/strides.h"

namespace fxx {
namespace {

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
