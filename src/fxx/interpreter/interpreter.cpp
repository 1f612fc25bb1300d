#include "fxx/interpreter/interpreter.h"

#include "fxx/interpreter/operands.h"
#include "fxx/ir/interrupts.h"
#include "fxx/record/control_flow.h"
#include "fxx/shape/symbolic.h"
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

namespace {

struct Function : torch::CustomClassHolder {
  explicit Function(std::function<Stack(const Stack&)> function) : call(std::move(function)) {}
  std::function<Stack(const Stack&)> call;
};

/// The operands of a builtin are its last argument, and follow the function's own.
auto closure(const Stack& arguments, size_t position) {
  const auto* function = dynamic_cast<const Function*>(arguments[position].toCapsule().get());
  TORCH_CHECK(function != nullptr, "control flow needs a graph to call");
  return [function, operands = elements_of(arguments.back())](Stack values) {
    values.insert(values.end(), operands.begin(), operands.end());
    return function->call(values);
  };
}

Stack run_control_flow(Builtin builtin, const Stack& arguments) {
  if (builtin == Builtin::Cond)
    return cond(arguments[0], closure(arguments, 1), closure(arguments, 2));
  if (builtin == Builtin::Map)
    return map_rows(closure(arguments, 0), elements_of(arguments[1]).vec());
  return while_loop(closure(arguments, 0), closure(arguments, 1), elements_of(arguments[2]).vec());
}

c10::IValue call_builtin(Builtin builtin, const Stack& arguments) {
  TORCH_CHECK(arguments.size() == info(builtin).arity, info(builtin).function, " takes ",
              info(builtin).arity, " arguments, but got ", arguments.size());
  if (builtin == Builtin::GetItem) return elements_of(arguments[0]).at(arguments[1].toInt());
  if (is_control_flow(builtin))
    return c10::ivalue::Tuple::create(run_control_flow(builtin, arguments));
  return evaluate_symbolic(builtin, arguments.front().toScalar(), arguments.back().toScalar());
}

}  // namespace

c10::IValue call_function(const Target& target, Stack arguments) {
  if (const auto* builtin = std::get_if<Builtin>(&target)) return call_builtin(*builtin, arguments);
  if (const auto* op = std::get_if<const Operator*>(&target))
    return (*op)->call(std::move(arguments));
  return std::get<std::shared_ptr<const HostFunction>>(target)->call(std::move(arguments));
}

c10::IValue as_function(std::function<Stack(const Stack&)> function) {
  return c10::IValue::make_capsule(c10::make_intrusive<Function>(std::move(function)));
}

}  // namespace fxx
