// PyTorch's functions on numbers, as calls of builtins.
#include <algorithm>

#include "fxx/archive/graph_reader.h"
#include "fxx/archive/schema.h"
#include "fxx/shape/symbolic.h"

namespace fxx::archive {
namespace {

using enum Builtin;

struct Application {
  Builtin op;
  Arguments operands;
};

/// Adds the node of an intermediate result.
using Emit = c10::function_ref<Argument(Application)>;

struct Expansion {
  size_t arity;
  std::function<Application(const Arguments&, Emit)> expand;
};

/// Nothing if it is no number.
std::optional<NumberKind> number_kind(const Argument& argument) {
  const Node* node = argument.node();
  const c10::IValue* value = argument.constant();
  if (node != nullptr ? node->value.number() == nullptr : value == nullptr || !value->isScalar())
    return std::nullopt;
  const c10::Scalar number = node != nullptr ? *node->value.number() : value->toScalar();
  return number.isBoolean()         ? NumberKind::Bool
         : number.isFloatingPoint() ? NumberKind::Float
                                    : NumberKind::Int;
}

/// `x[1] if x[0] else x[2]`
Application choose(const Arguments& x, Emit emit) {
  const Argument otherwise = emit({Not, {x[0]}});
  if (number_kind(x[1]) == NumberKind::Bool && number_kind(x[2]) == NumberKind::Bool)
    return {Or, {emit({And, {x[0], x[1]}}), emit({And, {otherwise, x[2]}})}};
  // The power of zero is one even for an infinity, where the product with zero would be NaN.
  return {Mul, {emit({Pow, {x[1], x[0]}}), emit({Pow, {x[2], otherwise}})}};
}

Expansion directly(Builtin op) {
  return {info(op).arity, [op](const Arguments& x, Emit) { return Application{op, x}; }};
}

Expansion reversed(Builtin op) {
  return {2, [op](const Arguments& x, Emit) { return Application{op, {x[1], x[0]}}; }};
}

Expansion by_power_of_two(Builtin op) {
  return {2, [op](const Arguments& x, Emit emit) {
            return Application{op, {x[0], emit({Pow, {c10::IValue(2), x[1]}})}};
          }};
}

std::unordered_map<std::string, Expansion> all_expansions() {
  std::unordered_map<std::string, Expansion> table = {
      {"_operator.gt", reversed(Lt)},
      {"_operator.ge", reversed(Le)},
      {"_operator.lshift", by_power_of_two(Mul)},
      {"_operator.rshift", by_power_of_two(FloorDiv)},
      {"_operator.pos",
       {1, [](const Arguments& x, Emit) { return Application{Mul, {x[0], c10::IValue(1)}}; }}},
      {"torch.sym_int", directly(Trunc)},
      {"torch.sym_ite", {3, choose}},
      {"torch._sym_sqrt", directly(Sqrt)},
  };
  for (size_t i = 0; i < kBuiltinCount; ++i) {
    const auto op = static_cast<Builtin>(i);
    if (is_arithmetic(op)) table.emplace(target_of(op), directly(op));
  }
  return table;
}

}  // namespace

Node* add_arithmetic(Graph& graph, const std::shared_ptr<ExprPool>& pool, const Origin& origin,
                     const std::string& target, const Arguments& args, Name name) {
  static const auto kExpansions = all_expansions();
  const auto found = kExpansions.find(target);
  if (found == kExpansions.end()) throw Error("it calls ", target, ", which is no operator");
  const auto is_number = [](const Argument& arg) { return number_kind(arg).has_value(); };
  if (args.size() != found->second.arity || !std::ranges::all_of(args, is_number))
    throw Error("it calls ", target, " with the wrong arguments");

  Application last = found->second.expand(args, [&](Application part) -> Argument {
    NumberKind kind = part.op == Pow ? NumberKind::Int : NumberKind::Bool;
    if (part.op == Pow && number_kind(part.operands[0]) == NumberKind::Float)
      kind = NumberKind::Float;
    Node* node = graph.call(part.op, std::move(part.operands));
    node->value = Value(Symbolic::scalar(pool, pool->symbol(kind)));
    node->origin = origin;
    return node;
  });
  return graph.create(Opcode::CallFunction, name, last.op, std::move(last.operands));
}

}  // namespace fxx::archive
