#include "fxx/interpreter/executor.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>

#include <ranges>

#include "fxx/interpreter/interpreter.h"
#include "fxx/interpreter/operands.h"
#include "fxx/ir/interrupts.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

/// Going backwards through a graph, the first read of a slot is its last use, and may empty it.
void move_last_uses(std::vector<Operand>& operands, std::vector<bool>& read_later) {
  for (Operand& operand : std::views::reverse(operands)) {
    move_last_uses(operand.items, read_later);
    if (operand.kind == Operand::Kind::Copy && !read_later[operand.slot]) {
      operand.kind = Operand::Kind::Move;
      read_later[operand.slot] = true;
    }
  }
}

Executor::Schedule all_calls(const Graph& graph) {
  graph.verify();
  TORCH_CHECK(graph.last()->opcode() == Opcode::Output, "the graph has no output at its end");
  Executor::Schedule schedule;
  schedule.reserve(graph.node_count());
  for (const Node& node : graph.nodes()) {
    if (node.opcode() != Opcode::Placeholder) schedule.emplace_back(&node);
  }
  return schedule;
}

}  // namespace

NodeError::NodeError(const Node& node)
    : std::runtime_error(
          c10::str("in node '", node.name().str(), "' (", qualified_name(node.target()), ')')),
      node_id(node.id()),
      origin(node.origin) {}

std::string NodeError::describe() const {
  const std::string line = origin.user_line();
  return c10::str(what(), line.empty() ? "" : ", from\n  ", line);
}

struct Executor::Step {
  const Node* node;
  std::optional<c10::OperatorHandle> op;  ///< A copy, to save two loads on the common path.
  std::vector<Operand> operands;
  uint32_t slot;
  bool has_readers;
  std::shared_ptr<const Stage> stage;

  static Step of(const Node& node) {
    TORCH_CHECK(node.opcode() != Opcode::CallMethod, "the executor cannot run the ",
                to_string(node.opcode()), " node '", node.name().str(), "'");
    const Operator* op = operator_of(node);
    Step step{&node, op != nullptr ? std::optional(op->handle()) : std::nullopt,
              plan_operands(node), node.id(), !node.uses().empty()};
    if (const auto* body = node.value.graph()) {
      const auto run = [executor = std::make_shared<Executor>(*body)](const Stack& inputs) {
        return executor->run(inputs);
      };
      step.operands = {{.constant = as_function(run)}};
    }
    return step;
  }

  static Step of(Stage stage, const Graph& graph) {
    const Node* blamed = stage.outputs.empty() ? graph.last() : stage.outputs.front();
    Step step{.node = blamed, .stage = std::make_shared<Stage>(std::move(stage))};
    for (const Node* input : step.stage->inputs)
      step.operands.push_back({.kind = Operand::Kind::Copy, .slot = input->id()});
    return step;
  }

  /// Leaves the results, which may be none or several, on `stack`.
  void call(Stack& stack, Environment* environment) const {
    if (op) [[likely]] {
      return op->callBoxed(stack);
    }
    if (stage) return stage->run(stack);
    c10::IValue result;
    if (node->opcode() == Opcode::CallFunction) {
      result = call_function(node->target(), std::move(stack));
    } else if (node->value.graph() != nullptr) {
      result = std::move(stack.front());
    } else {
      TORCH_CHECK(environment != nullptr, "the graph needs a module to run in");
      result = node->opcode() == Opcode::GetAttr
                   ? environment->attribute(*node)
                   : environment->call_module(*node, std::move(stack));
    }
    stack.clear();
    stack.push_back(std::move(result));
  }
};

Executor::Executor(const std::shared_ptr<const Graph>& graph)
    : Executor(graph, all_calls(*graph)) {}

Executor::Executor(std::shared_ptr<const Graph> graph, Schedule schedule)
    : graph_(std::move(graph)) {
  // Autograd may save the numbers wrapped here, and it refuses those made in inference mode.
  const c10::InferenceMode normal_tensors(false);
  steps_.reserve(schedule.size());
  for (auto& item : schedule) {
    Stage* stage = std::get_if<Stage>(&item);
    steps_.push_back(stage != nullptr ? Step::of(std::move(*stage), *graph_)
                                      : Step::of(*std::get<const Node*>(item)));
  }
  std::vector<bool> read_later(graph_->id_limit());
  for (Step& step : std::views::reverse(steps_)) move_last_uses(step.operands, read_later);
  for (const Node& node : graph_->nodes()) {
    if (node.opcode() != Opcode::Placeholder) continue;
    if (read_later[node.id()]) input_slots_.emplace_back(input_count_, node.id());
    ++input_count_;
  }
}

Executor::~Executor() = default;

Stack Executor::run(const Stack& inputs, Environment* environment, Observer observer) const {
  TORCH_CHECK_TYPE(inputs.size() == input_count_, "the graph takes ", input_count_,
                   " inputs, but got ", inputs.size());
  Stack slots(graph_->id_limit());
  for (const auto& [input, slot] : input_slots_) slots[slot] = inputs[input];

  Stack stack;
  for (const Step& step : std::span(steps_).first(steps_.size() - 1)) {
    poll_interrupts();
    try {
      for (const Operand& operand : step.operands) stack.push_back(operand.load(slots));
      step.call(stack, environment);
    } catch (const NodeError&) {
      throw;  // It came from a graph inside this one.
    } catch (...) {
      std::throw_with_nested(NodeError(*step.node));
    }
    if (observer) observer(*step.node, stack);
    if (step.stage) {
      for (size_t i = 0; i < stack.size(); ++i)
        slots[step.stage->outputs[i]->id()] = std::move(stack[i]);
    } else if (step.has_readers) {
      slots[step.slot] =
          stack.size() == 1 ? std::move(stack[0]) : c10::IValue(c10::ivalue::Tuple::create(stack));
    }
    stack.clear();
  }
  c10::IValue results = steps_.back().operands.at(0).load(slots);
  return results.isTuple() || results.isList() ? elements_of(results).vec()
                                               : Stack{std::move(results)};
}

}  // namespace fxx
