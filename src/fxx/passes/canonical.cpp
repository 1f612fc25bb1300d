// Programs that have been decomposed, and models written without `nn.Linear`, spell a layer in
// other ways than the passes and the rules look for.
#include <ATen/core/function_schema.h>

#include <unordered_map>

#include "fxx/passes/constants.h"

namespace fxx {
namespace {

bool is_one(const Argument& argument) {
  const c10::IValue* value = argument.constant();
  return value != nullptr && value->isScalar() && value->toScalar().equal(1);
}

Node* as_linear(GraphWithConstants& program, Node& node, size_t first, const Argument& bias) {
  const at::Tensor weight = program.find(argument_at(node, first + 1));
  if (!weight.defined() || weight.dim() != 2 || !weight.is_floating_point()) return nullptr;
  return program.call_before(
      node, "aten::linear",
      {argument_at(node, first), program.add(node.name().str(), weight.t()), bias});
}

Node* product(GraphWithConstants& program, Node& node) { return as_linear(program, node, 0, {}); }

Node* product_with_bias(GraphWithConstants& program, Node& node) {
  const at::Tensor bias = program.find(argument_at(node, 0));
  const bool is_plain = bias.defined() && bias.dim() == 1 && is_one(argument_at(node, 3)) &&
                        is_one(argument_at(node, 4));
  return is_plain ? as_linear(program, node, 1, argument_at(node, 0)) : nullptr;
}

/// The twin of an operator that gives only the first of its results.
Node* first_result(GraphWithConstants& program, Node& node) {
  static const std::unordered_map<std::string_view, std::string_view> twins = {
      {"aten.native_layer_norm.default", "aten::layer_norm"},
      {"aten.max_pool2d_with_indices.default", "aten::max_pool2d"}};
  const Node* whole = node.args()[0].node();
  const Operator* op = whole != nullptr ? operator_of(*whole) : nullptr;
  const auto twin = op != nullptr ? twins.find(op->path()) : twins.end();
  if (twin == twins.end() || whole->user_count() != 1 || !whole->kwargs().empty()) return nullptr;
  if (!same_argument(node.args()[1], c10::IValue(0))) return nullptr;
  return program.call_before(node, twin->second, whole->args());
}

/// A mean over whole images is a pool.
Node* mean(GraphWithConstants& program, Node& node) {
  const Node* input = node.args()[0].node();
  const Argument given = argument_at(node, 1);
  const TensorSpec* spec = input != nullptr ? input->value.tensor() : nullptr;
  if (spec == nullptr || spec->sizes.size() != 4 || !c10::isFloatingType(spec->dtype) ||
      given.sequence() == nullptr || !is_none(argument_at(node, 3)) ||
      !same_argument(argument_at(node, 2), c10::IValue(true)))
    return nullptr;
  unsigned dims = 0;
  for (const Argument& dim : given.sequence()->items)
    dims |= dim.constant() != nullptr ? 1U << (dim.constant()->toInt() + 4) % 4 : 1U;
  if (dims != 0b1100 || spec->sizes[2].maybe_as_int().value_or(0) == 0 ||
      spec->sizes[3].maybe_as_int().value_or(0) == 0)
    return nullptr;
  const Sequence one_pixel{Sequence::Kind::List, {c10::IValue(1), c10::IValue(1)}};
  return program.call_before(node, "aten::adaptive_avg_pool2d", {node.args()[0], one_pixel});
}

}  // namespace

void canonicalize(GraphWithConstants& program) {
  using Rewrite = Node* (*)(GraphWithConstants&, Node&);
  static const std::unordered_map<std::string_view, Rewrite> rewrites = {
      {"aten.mm.default", product},
      {"aten.matmul.default", product},
      {"aten.addmm.default", product_with_bias},
      {"aten.mean.dim", mean}};
  for (Node& node : program.graph.nodes()) {
    const Operator* op = operator_of(node);
    const auto found = op != nullptr ? rewrites.find(op->path()) : rewrites.end();
    const Rewrite rewrite = builtin_of(node) == Builtin::GetItem ? first_result
                            : found != rewrites.end()            ? found->second
                                                                 : nullptr;
    if (Node* replacement = rewrite != nullptr ? rewrite(program, node) : nullptr)
      program.graph.replace_uses(node, replacement);
  }
}

}  // namespace fxx
