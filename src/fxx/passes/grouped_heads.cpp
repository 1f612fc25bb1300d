#include "fxx/passes/grouped_heads.h"

#include <algorithm>

#include "fxx/ir/words.h"
#include "fxx/passes/constants.h"
#include "fxx/shape/symbolic.h"

namespace fxx {
namespace {

using ValueOf = c10::function_ref<const Value&(const Node&)>;

/// The calls of `heads[:, :, None].expand(b, h, n, t, d).reshape(b, h * n, t, d)`, last first.
struct Repetition {
  static std::optional<Repetition> find(Node* result, ValueOf value_of) {
    Repetition found{.heads = result};
    const auto take = [&](Words names) {
      Node* node = found.heads;
      if (node == nullptr || operator_of(*node) == nullptr || !names.contains(operation_of(*node)))
        return false;
      found.heads = found.calls.emplace_back(node)->args()[0].node();
      return true;
    };
    if (!take(Words("reshape view _unsafe_view"))) return std::nullopt;
    take(Words("clone contiguous"));
    const Node* expanded = found.heads;
    if (!take(Words("expand")) || !take(Words("unsqueeze")) || found.heads == nullptr ||
        !same_argument(argument_at(*found.calls.back(), 1), c10::IValue(2)))
      return std::nullopt;
    const std::array specs = {value_of(*found.heads).tensor(), value_of(*expanded).tensor(),
                              value_of(*result).tensor()};
    if (std::ranges::count(specs, nullptr) > 0) return std::nullopt;
    const auto [few, wide, many] = std::tie(specs[0]->sizes, specs[1]->sizes, specs[2]->sizes);
    if (few.size() != 4 || wide.size() != 5 || many.size() != 4) return std::nullopt;
    const auto are = [](const Sizes& a, const Sizes& b) {
      return std::ranges::equal(a, b, [](auto& x, auto& y) { return known(x.sym_eq(y)); });
    };
    if (!are(wide, {few[0], few[1], wide[2], few[2], few[3]}) ||
        !are(many, {few[0], few[1] * wide[2], few[2], few[3]}))
      return std::nullopt;
    found.group = wide[2].maybe_as_int().value_or(0);
    found.count = many[1].maybe_as_int().value_or(0);
    return found.group > 1 ? std::optional(found) : std::nullopt;
  }

  void erase(Graph& graph) const {
    std::vector<Node*> queries;
    for (const Use& use : calls[0]->uses()) {
      if (operation_of(*use.user) == "sym_size") queries.push_back(use.user);
    }
    for (Node* query : queries) {
      const c10::IValue* dim = query->args()[1].constant();
      if (dim != nullptr && (dim->toInt() + 4) % 4 != 1)
        graph.set_arguments(*query, {heads, *dim}, {});
    }
    for (Node* call : calls) {
      if (!call->erased() && call->uses().empty()) graph.erase(*call);
    }
  }

  Node* heads;
  std::vector<Node*> calls;
  int64_t group = 0;
  int64_t count = 0;
};

}  // namespace

void share_repeated_heads(Graph& graph, ValueOf value_of) {
  static const Operator* const attention = &Operator::named("aten::scaled_dot_product_attention");
  for (Node& node : graph.nodes()) {
    if (operator_of(node) != attention || node.args().size() < 3) continue;
    const auto keys = Repetition::find(node.args()[1].node(), value_of);
    const auto values = Repetition::find(node.args()[2].node(), value_of);
    const TensorSpec* query = value_of(*node.args()[0].node()).tensor();
    if (!keys || !values || keys->group != values->group || keys->count != values->count ||
        query == nullptr || query->sizes.size() != 4 ||
        query->sizes[1].maybe_as_int() != keys->count)
      continue;
    Arguments args = node.args();
    args[1] = keys->heads;
    args[2] = values->heads;
    Keywords kwargs = node.kwargs();
    std::erase_if(kwargs, [](const Keyword& each) { return each.name == "enable_gqa"; });
    kwargs.push_back({"enable_gqa", c10::IValue(true)});
    graph.set_arguments(node, std::move(args), std::move(kwargs));
    keys->erase(graph);
    values->erase(graph);
  }
}

}  // namespace fxx
