#include "fxx/passes/effects.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>

#include "fxx/ir/words.h"
#include "fxx/ops/traits.h"

namespace fxx {
namespace {

using Result = Effects::Result;

constexpr Words kWrite(
    "iadd isub imul itruediv ifloordiv imod ipow imatmul iand ior ixor ilshift irshift iconcat "
    "setitem delitem setattr append extend insert pop remove clear update setdefault");
/// Their underscore only avoids a keyword.
constexpr Words kNotInPlace("and_ or_ not_ is_");
constexpr Words kOrdered(
    "_assert _assert_async _assert_scalar _check _check_is_size assert_is_none backward "
    "register_hook retain_grad manual_seed print _record_function_enter _record_function_enter_new "
    "_record_function_exit");
/// Random functions that have no operator of their name.
constexpr Words kRandom(
    "dropout1d dropout2d dropout3d gumbel_softmax multi_head_attention_forward");
constexpr Words kImmutable(
    "size dim ndimension numel nelement stride item len int float bool isinstance hasattr callable "
    "is_ is_not not_ contains is_floating_point shape ndim dtype device layout sym_size");
constexpr Words kControlFlow("cond while_loop map_impl");
/// Python's operators, where ATen has another name.
constexpr Words kArithmetic("truediv floordiv mod and_ or_ xor invert lshift rshift");
/// Pure functions without an operator of their name, which may return an input or a part of one.
constexpr Words kViews(
    "getitem getattr tuple list pos float double half bfloat16 long int bool cpu cuda type "
    "interpolate normalize");

bool is_random(const Operator* op) { return op->handle().hasTag(at::Tag::nondeterministic_seeded); }

std::string_view bare_name(const Operator& op) {
  const std::string_view name = op.schema().name();
  return name.starts_with("aten::") ? name.substr(name.rfind(':') + 1) : std::string_view();
}

Effects effects_of_operator(const Operator& op) {
  const c10::FunctionSchema& schema = op.schema();
  if (bare_name(op).starts_with("_assert")) return effects_of_operation("_assert");
  const bool writes = schema.is_mutable();
  const bool fresh = !writes && !may_alias(op);
  return {.result = fresh ? Result::Fresh : Result::Alias,
          .known = true,
          .writes = writes,
          .random = is_random(&op),
          .ordered = schema.returns().empty() || op.path().starts_with("fxx.") ||
                     op.path().starts_with("profiler.")};
}

bool is_set(const Argument* flag) {
  const c10::IValue* value = flag != nullptr ? flag->constant() : nullptr;
  return flag != nullptr &&
         (value == nullptr || !(value->isNone() || value->isSameIdentity(false)));
}

const Argument* positional(const Node& node, size_t index) {
  return index < node.args().size() ? &node.args()[index] : nullptr;
}

bool updates_statistics(const Node& node) {
  if (!has_trait(operation_of(node), Trait::UpdatesStatistics)) return false;
  if (operator_of(node) != nullptr) return !written_arguments(node).empty();
  // The signatures of the functions agree on where this flag stands.
  constexpr size_t kFlag = 5;
  return is_set(positional(node, kFlag)) || is_set(find_keyword(node.kwargs(), "training")) ||
         is_set(find_keyword(node.kwargs(), "use_input_stats"));
}

bool reads_immutable_attribute(const Node& node) {
  const c10::IValue* name = node.args().size() == 2 ? node.args()[1].constant() : nullptr;
  return name != nullptr && name->isString() && operation_of(node) == "getattr" &&
         kImmutable.contains(name->toStringView());
}

}  // namespace

std::string_view operation_of(const Node& node) {
  const Target& target = node.target();
  if (node.opcode() == Opcode::CallMethod) return node.path();
  if (const auto* op = std::get_if<const Operator*>(&target)) return bare_name(**op);
  if (const auto* builtin = std::get_if<Builtin>(&target)) return info(*builtin).function;
  const auto* host = std::get_if<std::shared_ptr<const HostFunction>>(&target);
  return host != nullptr ? (*host)->operation() : std::string_view();
}

Effects effects_of_operation(std::string_view name) {
  if (name.size() > 4 && name.starts_with("__") && name.ends_with("__"))
    name = name.substr(2, name.size() - 4);
  const std::vector<const Operator*> overloads = Operator::overloads(name);
  const bool random = kRandom.contains(name) || std::ranges::any_of(overloads, is_random);
  if (kWrite.contains(name) || (name.ends_with('_') && !kNotInPlace.contains(name)))
    return {.known = true, .writes = true, .random = random};
  if (kOrdered.contains(name)) return {.result = Result::Immutable, .known = true, .ordered = true};
  if (kViews.contains(name)) return {.known = true};
  if (kImmutable.contains(name)) return {.result = Result::Immutable, .known = true};
  if (kControlFlow.contains(name)) return {.ordered = true};  // Its graphs may write or check.
  if (kArithmetic.contains(name)) return {.result = Result::Fresh, .known = true};
  if (overloads.empty()) return {.known = random, .random = random};
  const bool aliases =
      std::ranges::any_of(overloads, [](const Operator* op) { return may_alias(*op); });
  return {.result = aliases ? Result::Alias : Result::Fresh, .known = true, .random = random};
}

bool changes_mode(const Node& node) {
  const auto* op = std::get_if<const Operator*>(&node.target());
  return op != nullptr &&
         ((*op)->path().starts_with("fxx.enter_") || (*op)->path().starts_with("fxx.exit_"));
}

Effects EffectAnalysis::of_target(const Node& node) {
  if (const auto known = by_target_.find(node.target()); known != by_target_.end())
    return known->second;
  const auto* op = std::get_if<const Operator*>(&node.target());
  return by_target_[node.target()] =
             op != nullptr ? effects_of_operator(**op) : effects_of_operation(operation_of(node));
}

Effects EffectAnalysis::of(const Node& node) {
  if (!node.is_call()) return {.known = true};
  if (node.opcode() == Opcode::CallModule) return of_module_(node);
  Effects effects = of_target(node);
  if (is_set(find_keyword(node.kwargs(), "out")) ||
      is_set(find_keyword(node.kwargs(), "inplace"))) {
    effects.writes = true;
    effects.result = Result::Alias;
  }
  if (node.args().size() + node.kwargs().size() > 3 && updates_statistics(node))
    effects.ordered = true;
  if (effects.result == Result::Alias && reads_immutable_attribute(node))
    effects.result = Result::Immutable;
  // Adding or repeating a list keeps its items.
  if (effects.result == Result::Fresh && std::holds_alternative<Builtin>(node.target()) &&
      std::ranges::any_of(node.args(), &Argument::sequence)) {
    effects.result = Result::Alias;
  }
  return effects;
}

std::vector<const Node*> written_by(const Node& node) {
  std::vector<const Node*> written;
  const auto add = [&](const Argument* argument) {
    if (argument != nullptr)
      argument->for_each_node([&](const Node* input) { written.push_back(input); });
  };
  if (operator_of(node) != nullptr) {
    for (const size_t position : written_arguments(node)) add(given_argument(node, position));
  } else if (const Argument* out = find_keyword(node.kwargs(), "out"); is_set(out)) {
    add(out);
  } else if (!node.args().empty()) {
    add(&node.args().front());
  } else if (!node.kwargs().empty()) {
    add(&node.kwargs().front().value);
  }
  return written;
}

bool EffectAnalysis::any_alias(std::vector<const Node*> seeds, Visit visit, const Node* barrier) {
  ska::flat_hash_set<const Node*> seen = {barrier};
  // Whether the result of `user` may share memory with `input`.
  const auto passes_on = [this](const Node& user, const Node* input) {
    const Effects effects = of(user);
    if (!user.is_call() || effects.result != Result::Alias) return false;
    if (effects.writes) return std::ranges::count(written_by(user), input) > 0;
    // A view is of its first input. The others are sizes and indices.
    const bool is_view =
        effects.known && !user.args().empty() && user.args()[0].node() != nullptr &&
        !has_trait(operation_of(user), Trait::HidesView) && user.target() != Target(Builtin::Add);
    return !is_view || user.args()[0].node() == input;
  };
  while (!seeds.empty()) {
    const Node* node = seeds.back();
    seeds.pop_back();
    if (!seen.insert(node).second || of(*node).result == Result::Immutable) continue;
    if (visit(*node)) return true;
    for (const Use& use : node->inputs()) {
      if (passes_on(*node, use.value)) seeds.push_back(use.value);
    }
    for (const Use& use : node->uses()) {
      if (passes_on(*use.user, node)) seeds.push_back(use.user);
    }
  }
  return false;
}

std::vector<bool> EffectAnalysis::written_nodes(const Graph& graph, bool unknown_calls_write) {
  std::vector<const Node*> seeds;
  for (const Node& node : graph.nodes()) {
    const Effects effects = of(node);
    if (effects.writes) std::ranges::copy(written_by(node), std::back_inserter(seeds));
    if ((unknown_calls_write && !effects.known) || (effects.ordered && updates_statistics(node))) {
      for (const Use& use : node.inputs()) seeds.push_back(use.value);
    }
  }
  std::vector<bool> written(graph.id_limit());
  any_alias(std::move(seeds), [&](const Node& node) {
    written[node.id()] = true;
    return false;
  });
  return written;
}

bool is_write_observable(const Graph& graph, const Node& assignment, EffectAnalysis& effects) {
  const uint32_t position = graph.position(assignment);
  const auto observable = [&](const Node& alias) {
    // An earlier assignment that stayed in place was observable, and this one writes to its result.
    if (is_outer(alias) || same_target(alias.target(), assignment.target())) return true;
    // NOLINTNEXTLINE(readability-use-anyofallof): a Chain is no standard range.
    for (const Use& use : alias.uses()) {
      if (graph.position(*use.user) > position) return true;
    }
    return false;
  };
  return effects.any_alias(written_by(assignment), observable, &assignment);
}

}  // namespace fxx
