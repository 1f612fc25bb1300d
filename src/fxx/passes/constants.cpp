#include "fxx/passes/constants.h"

#include <ATen/core/function_schema.h>

#include <algorithm>

#include "fxx/ops/traits.h"
#include "fxx/passes/effects.h"
#include "fxx/runtime/interpreter.h"
#include "fxx/shape/fake_tensor.h"

namespace fxx {

at::Tensor GraphWithConstants::find(const Argument& argument) const {
  const auto found = tensors.find(argument.node());
  return found != tensors.end() ? found->second : at::Tensor();
}

Node* GraphWithConstants::add(std::string_view name, const at::Tensor& tensor) {
  Node* input = graph.placeholder(c10::str("c_", name), nullptr);
  input->value = Value(TensorSpec::of(tensor));
  tensors.emplace(input, tensor);
  return input;
}

Node* GraphWithConstants::call_before(Node& place, std::string_view op, Arguments args,
                                      const Value* value) {
  const Inserting before(graph, {&place});
  Node* call = graph.call(&Operator::named(op), std::move(args));
  call->origin = place.origin;
  call->value = value != nullptr ? *value : place.value;
  return call;
}

Argument argument_at(const Node& node, size_t position) {
  if (const Argument* given = given_argument(node, position)) return *given;
  const c10::Argument& formal = operator_of(node)->schema().arguments().at(position);
  return formal.default_value().value_or(c10::IValue());
}

bool is_none(const Argument& argument) {
  const c10::IValue* value = argument.constant();
  return value != nullptr &&
         (value->isNone() || (value->isTensor() && !value->toTensor().defined()));
}

void fold_constants(GraphWithConstants& program) {
  EffectAnalysis effects;
  Interpreter values;
  std::vector<bool> known(program.graph.id_limit());
  std::vector<Node*> computed;
  for (Node& node : program.graph.nodes()) {
    if (const at::Tensor tensor = program.find(&node); tensor.defined()) {
      values[node] = tensor;
      known[node.id()] = true;
    }
    // The name is empty for a user's operator, which may keep state of its own.
    if (!node.is_call() || operation_of(node).empty() || !effects.of(node).is_pure()) continue;
    if (!std::ranges::all_of(node.inputs(), [&](auto& use) { return known[use.value->id()]; }))
      continue;
    try {
      values.run(node);
    } catch (const c10::Error&) {
      continue;  // Each call will raise it, as the model's does.
    }
    known[node.id()] = true;
    computed.push_back(&node);
  }
  const auto is_unknown = [&](const Use& use) { return !known[use.user->id()]; };
  for (Node* node : computed) {
    const c10::IValue& value = values[*node];
    if (!value.isTensor() || !value.toTensor().defined() || !is_plain(value.toTensor())) continue;
    for (const Use& use : node->uses()) {
      if (!is_unknown(use)) continue;
      program.graph.replace_uses(*node, program.add(node->name().str(), value.toTensor()));
      break;
    }
  }
}

}  // namespace fxx
