#include "fxx/interpreter/interpreter.h"

#include "fxx/interpreter/calls.h"
#include "fxx/interpreter/operands.h"
#include "fxx/ir/interrupts.h"
#include "fxx/shape/tensors.h"

namespace fxx {

c10::IValue& Interpreter::operator[](const Node& node) {
  if (node.id() >= slots_.size()) slots_.resize(node.id() + 1);
  return slots_[node.id()];
}

Stack Interpreter::operands(const Node& node) {
  for (const Use& use : node.inputs()) (*this)[*use.value];
  return load_each(plan_operands(node), slots_);
}

void Interpreter::run(const Node& node) {
  poll_interrupts();
  c10::IValue result;
  if (const auto* body = node.value.graph()) {
    result =
        as_function([this, body](const Stack& inputs) { return run_subgraph(**body, inputs); });
  } else {
    TORCH_CHECK(node.opcode() == Opcode::CallFunction, "an exported graph cannot hold the ",
                to_string(node.opcode()), " node '", node.name().str(), "'");
    result = call_function(node.target(), operands(node));
  }
  (*this)[node] = std::move(result);
}

Stack Interpreter::run_graph(const Graph& graph, const Stack& inputs) {
  results_of(graph);  // Checks its form.
  size_t next = 0;
  for (const Node& node : graph.nodes()) {
    if (node.opcode() == Opcode::Placeholder) {
      (*this)[node] = inputs.at(next++);
    } else if (node.opcode() != Opcode::Output) {
      run(node);
    }
  }
  return elements_of(operands(*graph.last()).front()).vec();
}

Stack Interpreter::run_subgraph(const Graph& graph, const Stack& inputs) {
  return Interpreter().run_graph(graph, inputs);
}

}  // namespace fxx
