#include "fxx/runtime/executor.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/overloaded.h>

#include <algorithm>
#include <ranges>

#include "fxx/record/modes.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

/// How to produce one argument of a call. Node `n` keeps its result in slot `n.id()`.
struct Operand {
  enum class Kind : uint8_t { Constant, Copy, Move, List, Tuple };

  Kind kind = Kind::Constant;
  bool wrap_number = false;  ///< The slot holds a number, and the operator takes a tensor.
  uint32_t slot = 0;
  c10::IValue constant;
  c10::TypePtr item_type;
  std::vector<Operand> items;
};

c10::IValue wrapped(const c10::IValue& number) {
  return at::native::wrapped_scalar_tensor(number.toScalar());
}

c10::IValue load(const Operand& operand, Stack& slots);

Stack load_each(const std::vector<Operand>& operands, Stack& slots) {
  Stack values;
  values.reserve(operands.size());
  for (const Operand& operand : operands) values.push_back(load(operand, slots));
  return values;
}

c10::IValue load_sequence(const Operand& operand, Stack& slots) {
  Stack items = load_each(operand.items, slots);
  if (operand.kind == Operand::Kind::Tuple) return c10::ivalue::Tuple::create(std::move(items));
  // Sizes are symbolic when this graph runs as part of a program that is being recorded.
  const bool symbolic = std::ranges::any_of(items, &c10::IValue::isSymInt);
  c10::impl::GenericList list(symbolic ? c10::SymIntType::get() : operand.item_type);
  list.reserve(items.size());
  for (c10::IValue& item : items) list.push_back(std::move(item));
  return list;
}

c10::IValue load(const Operand& operand, Stack& slots) {
  if (operand.wrap_number) [[unlikely]] {
    return wrapped(slots[operand.slot]);
  }
  switch (operand.kind) {
    case Operand::Kind::Constant: return operand.constant;
    case Operand::Kind::Copy: return slots[operand.slot];
    case Operand::Kind::Move: return std::move(slots[operand.slot]);
    default: return load_sequence(operand, slots);
  }
}

c10::TypePtr without_optional(const c10::TypePtr& type) {
  const auto* optional = type->castRaw<c10::OptionalType>();
  return optional != nullptr ? optional->getElementType() : type;
}

Operand plan_operand(const Argument& argument, const c10::TypePtr& declared);

Operand plan_sequence(const Sequence& sequence, const c10::TypePtr& type) {
  const auto* list = type->castRaw<c10::ListType>();
  const bool is_list = list != nullptr || sequence.kind == Sequence::Kind::List;
  Operand operand{.kind = is_list ? Operand::Kind::List : Operand::Kind::Tuple,
                  .item_type = list != nullptr ? list->getElementType() : c10::AnyType::get()};
  for (const Argument& item : sequence.items) {
    operand.items.push_back(plan_operand(item, operand.item_type));
  }
  const auto is_constant = [](const Operand& item) { return item.kind == Operand::Kind::Constant; };
  if (!std::ranges::all_of(operand.items, is_constant)) return operand;
  Stack no_slots;
  return {.constant = load_sequence(operand, no_slots)};
}

Operand plan_operand(const Argument& argument, const c10::TypePtr& declared) {
  const c10::TypePtr type = without_optional(declared);
  const bool takes_tensor = type->kind() == c10::TypeKind::TensorType;
  return argument.visit(c10::overloaded(
      [&](const c10::IValue& value) -> Operand {
        if (value.isNone() && declared->kind() == c10::TypeKind::TensorType) {
          return {.constant = at::Tensor()};
        }
        return {.constant = takes_tensor && value.isScalar() ? wrapped(value) : value};
      },
      [&](Node* node) -> Operand {
        return {.kind = Operand::Kind::Copy,
                .wrap_number = takes_tensor && node->value.number() != nullptr,
                .slot = node->id()};
      },
      [&](const Sequence& sequence) { return plan_sequence(sequence, type); },
      [](auto enumeration) -> Operand { return {.constant = enumeration}; }));
}

std::vector<Operand> plan_operands(const Node& node) {
  std::vector<Operand> operands;
  const auto* op = std::get_if<const Operator*>(&node.target());
  if (op == nullptr) {
    for (const Argument& arg : node.args())
      operands.push_back(plan_operand(arg, c10::AnyType::get()));
    return operands;
  }
  const std::vector<c10::Argument>& formals = (*op)->schema().arguments();
  operands.reserve(formals.size());
  size_t keywords = 0;
  for (const c10::Argument& formal : formals) {
    const Argument* keyword = find_keyword(node.kwargs(), formal.name());
    if (operands.size() < node.args().size()) {
      operands.push_back(plan_operand(node.args()[operands.size()], formal.type()));
    } else if (keyword != nullptr) {
      operands.push_back(plan_operand(*keyword, formal.type()));
      ++keywords;
    } else {
      TORCH_CHECK(formal.default_value(), "node '", node.name().str(), "' lacks the argument '",
                  formal.name(), "' of ", (*op)->schema());
      operands.push_back({.constant = formal.default_value().value_or(c10::IValue())});
    }
  }
  TORCH_CHECK(node.args().size() <= formals.size() && keywords == node.kwargs().size(), "node '",
              node.name().str(), "' has too many arguments for ", (*op)->schema());
  return operands;
}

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

c10::IValue call_builtin(Builtin builtin, const Stack& arguments) {
  const c10::IValue& first = arguments.front();
  if (builtin != Builtin::GetItem) {
    return evaluate_symbolic(builtin, first.toScalar(), arguments.back().toScalar());
  }
  const auto items =
      first.isList() ? first.toListRef() : first.toTupleRef().elements().asArrayRef();
  return items.at(arguments.back().toInt());
}

/// A failing node must not leave its thread inside a `no_grad` or autocast block of the graph.
struct ModeGuard {
  ~ModeGuard() { saved.restore(); }
  ModeStates saved;
};

std::string describe(const Node& node) {
  const std::string line = node.origin.user_line();
  return c10::str("in node '", node.name().str(), "' (", qualified_name(node.target()), ')',
                  line.empty() ? "" : ", from\n  ", line);
}

}  // namespace

NodeError::NodeError(const Node& node) : std::runtime_error(describe(node)), node_id(node.id()) {}

struct Executor::Step {
  const Node* node;
  std::optional<c10::OperatorHandle> op;  ///< A copy, to save two loads on the common path.
  std::vector<Operand> operands;
  uint32_t slot;
  bool has_readers;

  /// Leaves the results, which may be none or several, on `stack`.
  void call(Stack& stack) const {
    if (op) [[likely]] {
      return op->callBoxed(stack);
    }
    const Target& target = node->target();
    c10::IValue result;
    if (const auto* builtin = std::get_if<Builtin>(&target)) {
      result = call_builtin(*builtin, stack);
    } else {
      result = std::get<std::shared_ptr<const HostFunction>>(target)->call(std::move(stack));
    }
    stack.clear();
    stack.push_back(std::move(result));
  }
};

Executor::Executor(std::shared_ptr<const Graph> graph) : graph_(std::move(graph)) {
  graph_->verify();
  TORCH_CHECK(graph_->last()->opcode() == Opcode::Output, "the graph has no output at its end");
  // Autograd may save the numbers wrapped here, and it refuses those made in inference mode.
  const c10::InferenceMode normal_tensors(false);
  steps_.reserve(graph_->id_limit());
  for (const Node& node : graph_->nodes()) {
    const bool has_readers = !node.uses().empty();
    if (node.opcode() == Opcode::Placeholder) {
      if (has_readers) input_slots_.emplace_back(input_count_, node.id());
      ++input_count_;
      continue;
    }
    TORCH_CHECK(node.opcode() == Opcode::CallFunction || &node == graph_->last(),
                "the executor cannot run the ", to_string(node.opcode()), " node '",
                node.name().str(), "'");
    const auto* op = std::get_if<const Operator*>(&node.target());
    steps_.push_back({&node, op != nullptr ? std::optional((*op)->handle()) : std::nullopt,
                      plan_operands(node), node.id(), has_readers});
  }
  std::vector<bool> read_later(graph_->id_limit());
  for (Step& step : std::views::reverse(steps_)) move_last_uses(step.operands, read_later);
}

Executor::~Executor() = default;

Stack Executor::run(const Stack& inputs) const {
  TORCH_CHECK_TYPE(inputs.size() == input_count_, "the graph takes ", input_count_,
                   " inputs, but got ", inputs.size());
  const ModeGuard modes;
  Stack slots(graph_->id_limit());
  for (const auto& [input, slot] : input_slots_) slots[slot] = inputs[input];

  Stack stack;
  for (const Step& step : std::span(steps_).first(steps_.size() - 1)) {
    try {
      for (const Operand& operand : step.operands) stack.push_back(load(operand, slots));
      step.call(stack);
    } catch (...) {
      std::throw_with_nested(NodeError(*step.node));
    }
    if (step.has_readers) {
      slots[step.slot] =
          stack.size() == 1 ? std::move(stack[0]) : c10::IValue(c10::ivalue::Tuple::create(stack));
    }
    stack.clear();
  }
  return load(steps_.back().operands.front(), slots).toTupleRef().elements().vec();
}

}  // namespace fxx
