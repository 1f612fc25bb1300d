#include "fxx/plan/update_chains.h"

#include <ATen/core/function_schema.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <unordered_map>
#include <unordered_set>

#include "fxx/passes/constants.h"
#include "fxx/passes/effects.h"
#include "fxx/plan/fusion.h"

namespace fxx::plan {
namespace {

/// The operands of one call on one tensor, as the schema lists them.
struct Lane {
  Formula operator[](size_t i) const { return values[i]; }
  std::optional<double> constant(size_t i) const {
    const c10::IValue* value = i < arguments.size() ? arguments[i].constant() : nullptr;
    return value != nullptr ? std::optional(value->toScalar().toDouble()) : std::nullopt;
  }
  /// The operand `i` times the operand `factor`, which may be absent.
  Formula scaled(size_t i, size_t factor) const {
    return factor >= values.size() || constant(factor) == 1 ? values[i]
                                                            : values[factor] * values[i];
  }

  const Arguments& arguments;
  std::vector<Formula> values;
};

/// From the nearer end, so that it arrives there exactly.
Formula interpolate(const Lane& x) {
  const Formula step = x[1] - x[0];
  if (const auto weight = x.constant(2))
    return step(Op::MultiplyAdd, std::abs(*weight) < 0.5 ? *weight : *weight - 1,
                x[std::abs(*weight) < 0.5 ? 0 : 1]);
  const Formula is_near = x[2](Op::Abs)(Op::Lt, 0.5);
  return step(Op::MultiplyAdd, is_near(Op::Where, x[2], x[2] - 1.), is_near(Op::Where, x[0], x[1]));
}

using Write = Formula (*)(const Lane&);

/// Null unless a chain can hold the call.
Write find_write(const Node& node) {
  static const std::unordered_map<std::string_view, Write> writes = {
      {"add",
       [](const Lane& x) {
         return x.values.size() > 2 && x.constant(2) != 1 ? x[2](Op::MultiplyAdd, x[1], x[0])
                                                          : x[0] + x[1];
       }},
      {"sub", [](const Lane& x) { return x[0] - x.scaled(1, 2); }},
      {"mul", [](const Lane& x) { return x[0] * x[1]; }},
      {"div", [](const Lane& x) { return x[0] / x[1]; }},
      {"neg", [](const Lane& x) { return x[0](Op::Neg); }},
      {"sqrt", [](const Lane& x) { return x[0](Op::Sqrt); }},
      {"maximum", [](const Lane& x) { return x[0](Op::Maximum, x[1]); }},
      {"addcmul", [](const Lane& x) { return x.scaled(1, 3)(Op::MultiplyAdd, x[2], x[0]); }},
      {"addcdiv", [](const Lane& x) { return x[0] + (x.scaled(1, 3) / x[2]); }},
      {"lerp", interpolate}};
  const Operator* op = operator_of(node);
  if (op == nullptr || !op->path().starts_with("aten.")) return nullptr;
  std::string_view name = operation_of(node);
  const bool is_foreach = name.starts_with("_foreach_");
  if (is_foreach) name.remove_prefix(std::string_view("_foreach_").size());
  if (name.ends_with('_')) name.remove_suffix(1);
  const auto found = writes.find(name);
  if (found == writes.end()) return nullptr;
  const auto is_operand = [](const Argument& value) {
    const c10::IValue* constant = value.constant();
    return value.node() != nullptr ||
           (constant != nullptr && (constant->isDouble() || constant->isInt()));
  };
  for (size_t i = 0; i < op->schema().arguments().size(); ++i) {
    const c10::Argument& formal = op->schema().arguments()[i];
    const Argument value = argument_at(node, i);
    const bool is_list = formal.type()->kind() == c10::TypeKind::ListType;
    // Such a tensor has one number for each item of the lists.
    if (formal.is_out() || (formal.name() == "scalars" && !is_list)) return nullptr;
    if (is_list ? !value.sequence() || !std::ranges::all_of(value.sequence()->items, is_operand)
                : !is_operand(value))
      return nullptr;
  }
  return found->second;
}

/// A plain call, or that of a `foreach` on one item of its lists.
struct Call {
  Write write;
  Arguments arguments;
  const Node* result;  ///< Null if nothing reads it by that name.
  bool in_place;
};

std::vector<Call> calls_of(const Node& node) {
  const Write write = find_write(node);
  if (write == nullptr) return {};
  const c10::FunctionSchema& schema = operator_of(node)->schema();
  const Sequence* list = node.args()[0].sequence();
  std::vector<Call> calls(list != nullptr ? list->items.size() : 1,
                          {write, {}, list ? nullptr : &node, schema.is_mutable()});
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const Argument value = argument_at(node, i);
    for (size_t lane = 0; lane < calls.size(); ++lane)
      calls[lane].arguments.push_back(value.sequence() ? value.sequence()->items.at(lane) : value);
  }
  for (const Use& use : node.uses()) {
    if (list != nullptr) calls.at(use.user->args()[1].constant()->toInt()).result = use.user;
  }
  return calls;
}

bool is_read_as_number(const Node* tensor) {
  bool found = false;
  if (tensor == nullptr) return found;
  for (const Use& use : tensor->uses()) found = found || operation_of(*use.user) == "item";
  return found;
}

/// Such as an optimizer's count of steps. ATen takes longer to prepare that call than a loop to
/// run.
bool is_counter(const Node& node) {
  const std::vector<Call> calls = calls_of(node);
  return !calls.empty() && std::ranges::all_of(calls, [](const Call& call) {
    const Node* target = call.arguments[0].node();
    return call.in_place && target != nullptr && !target->is_call() &&
           (is_read_as_number(target) || is_read_as_number(call.result));
  });
}

/// A count of steps must be written before the numbers are worked out.
bool may_join(const Node& node) {
  if (builtin_of(node) == Builtin::GetItem)
    return node.args()[0].node() && may_join(*node.args()[0].node());
  const std::vector<Call> calls = calls_of(node);
  return !calls.empty() && std::ranges::none_of(calls, [](const Call& call) {
    return call.arguments[0].node() == nullptr || is_read_as_number(call.result) ||
           (call.in_place && is_read_as_number(call.arguments[0].node()));
  });
}

/// For each node that a call gives, the one that first gave its memory.
class Variables {
 public:
  explicit Variables(std::span<Node* const> nodes) {
    for (const Node* node : nodes) {
      for (const Call& call : calls_of(*node)) {
        const Node* variable = call.in_place ? of(call.arguments[0].node()) : call.result;
        if (call.result != nullptr) first_[call.result] = variable;
        if (!call.in_place) made_.insert(variable);
      }
    }
  }

  const Node* of(const Node* node) const {
    const auto found = first_.find(node);
    return found != first_.end() ? found->second : node;
  }
  bool is_temporary(const Node* node) const { return made_.contains(of(node)); }

 private:
  std::unordered_map<const Node*, const Node*> first_;
  std::unordered_set<const Node*> made_;
};

/// The end of `run` up to its last write to another's tensor, as far as no temporary leaves it.
Region chain_in(std::span<Node* const> run) {
  const auto writes_outside = [](const Variables& variables, const Node* node) {
    return std::ranges::any_of(calls_of(*node), [&](const Call& call) {
      return call.in_place && !variables.is_temporary(call.arguments[0].node());
    });
  };
  if (std::ranges::none_of(run,
                           [](const Node* node) { return operation_of(*node).ends_with('_'); }))
    return {};
  const Variables all(run);
  while (!run.empty() && !writes_outside(all, run.back())) run = run.first(run.size() - 1);
  while (!run.empty()) {
    const Region chain{{run.begin(), run.end()}};
    const Variables variables(run);
    std::vector<Node*> leaving = chain.outputs();
    std::erase_if(leaving, [&](const Node* node) {
      const bool is_list = find_write(*node) != nullptr && node->args()[0].sequence() != nullptr;
      return !is_list && !variables.is_temporary(node);
    });
    const auto count =
        std::ranges::count_if(run, [](auto* node) { return find_write(*node) != nullptr; });
    if (leaving.empty() && !builtin_of(*run.front())) return count > 1 ? chain : Region();
    run =
        run.subspan(leaving.empty() ? 1 : std::ranges::find(run, leaving.back()) - run.begin() + 1);
  }
  return {};
}

/// The calls that share a tensor which one of them makes or changes.
std::vector<std::vector<Call>> connected_calls(const Region& chain, const Variables& variables) {
  std::vector<Call> calls;
  for (const Node* node : chain.nodes)
    std::ranges::move(calls_of(*node), std::back_inserter(calls));
  const auto target_of = [&](const Call& call) {
    return variables.of(call.in_place ? call.arguments[0].node() : call.result);
  };
  std::erase_if(calls, [&](const Call& call) { return target_of(call) == nullptr; });
  std::unordered_map<const Node*, const Node*> parents;
  for (const Call& call : calls) parents.emplace(target_of(call), target_of(call));
  const auto root_of = [&](const Node* variable) {
    while (parents[variable] != variable) variable = parents[variable];
    return variable;
  };
  for (const Call& call : calls) {
    for (const Argument& argument : call.arguments) {
      if (const Node* variable = variables.of(argument.node()); parents.contains(variable))
        parents[root_of(variable)] = root_of(target_of(call));
    }
  }
  std::map<uint32_t, std::vector<Call>> by_root;
  for (Call& call : calls) by_root[root_of(target_of(call))->id()].push_back(std::move(call));
  const auto parts = std::views::values(by_root);
  return {parts.begin(), parts.end()};
}

std::optional<UpdateLoop> make_loop(const std::vector<Call>& calls, const Variables& variables) {
  using Task = kernels::Elementwise;
  UpdateLoop loop;
  Fusion fusion{};
  std::unordered_map<const Node*, Formula> values;
  for (const Call& call : calls) {
    if (2 * fusion.terms.size() > Task::kMaxInstructions) return std::nullopt;
    Lane lane{call.arguments};
    for (const Argument& argument : call.arguments) {
      const Node* variable = variables.of(argument.node());
      if (variable != nullptr && !values.contains(variable)) {
        loop.operands.push_back({fusion.terms.size(), variable});
        values.emplace(variable, Formula(fusion, {.op = Op::Load}));
      }
      lane.values.push_back(
          variable != nullptr
              ? values.at(variable)
              : Formula::constant(fusion, argument.constant()->toScalar().toDouble()));
    }
    const Node* target = variables.of(call.in_place ? call.arguments[0].node() : call.result);
    values.insert_or_assign(target, call.write(lane));
    const auto operand = std::ranges::find(loop.operands, target, &UpdateLoop::Operand::source);
    if (operand != loop.operands.end()) ++operand->writes;
  }
  Task& task = loop.task;
  for (const Fusion::Term& term : fusion.terms)
    task.code.push_back({.op = term.op, .operands = term.operands, .constant = term.constant});
  // No store comes before the last load.
  for (const auto& [instruction, source, writes] : loop.operands) {
    const auto access = static_cast<int16_t>(task.accesses.size());
    task.accesses.push_back(
        {{static_cast<uint32_t>(access)}, at::kFloat, {}, 1, /*is_dense=*/true});
    task.code[instruction].access = access;
    if (writes == 0) continue;
    const int16_t value = values.at(source).index();
    // It goes straight to memory, since all that comes later reads the new value.
    task.code[value].access = access;
    task.code.push_back({.op = Op::Store, .operands = {value}, .access = access});
  }
  if (task.code.size() > Task::kMaxInstructions) return std::nullopt;
  assign_registers(task);
  return loop;
}

}  // namespace

bool gives_number(const Node& node) {
  const std::optional<Builtin> builtin = builtin_of(node);
  return builtin ? is_arithmetic(*builtin) : operation_of(node) == "item";
}

std::vector<Region> find_update_chains(const Graph& graph) {
  std::vector<Region> chains;
  std::vector<Node*> run;
  for (Node& node : graph.nodes()) {
    if (node.is_call() && (gives_number(node) || may_join(node))) {
      run.push_back(&node);
      continue;
    }
    if (Region chain = chain_in(run); !chain.nodes.empty()) chains.push_back(std::move(chain));
    run.clear();
    if (is_counter(node)) chains.push_back({{&node}});
  }
  return chains;
}

std::vector<UpdateLoop> make_update_loops(const Region& chain) {
  const Variables variables(chain.nodes);
  std::vector<UpdateLoop> loops;
  for (const std::vector<Call>& calls : connected_calls(chain, variables)) {
    std::optional<UpdateLoop> loop = make_loop(calls, variables);
    if (!loop) return {};
    loops.push_back(std::move(*loop));
  }
  return loops;
}

const Node* written_input(const Region& chain, const Node& node) {
  const Node* tensor = &node;
  while (std::ranges::count(chain.nodes, tensor) > 0) tensor = tensor->args()[0].node();
  return tensor;
}

}  // namespace fxx::plan
