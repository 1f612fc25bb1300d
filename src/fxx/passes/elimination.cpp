#include "fxx/passes/elimination.h"

#include <c10/util/hash.h>

#include <algorithm>
#include <unordered_set>

namespace fxx {
namespace {

size_t hash_of(const Argument& argument) {
  if (const Node* node = argument.node()) return node->id();
  if (const c10::IValue* value = argument.constant()) {
    return value->isInt() || value->isDouble() ? c10::IValue::hash(*value) : 0;
  }
  size_t hash = 0;
  if (const Sequence* sequence = argument.sequence()) {
    for (const Argument& item : sequence->items) hash = c10::hash_combine(hash, hash_of(item));
  }
  return hash;
}

struct CallHash {
  size_t operator()(const Node* node) const {
    const bool named = node->opcode() == Opcode::GetAttr;
    size_t hash = std::hash<std::string_view>()(named ? node->path() : operation_of(*node));
    for (const Argument& arg : node->args()) hash = c10::hash_combine(hash, hash_of(arg));
    for (const Keyword& keyword : node->kwargs()) hash += hash_of(keyword.value);
    return hash;
  }
};

struct SameCall {
  bool operator()(const Node* a, const Node* b) const {
    const auto also_in_b = [&](const Keyword& keyword) {
      const Argument* other = find_keyword(b->kwargs(), keyword.name);
      return other != nullptr && same_argument(keyword.value, *other);
    };
    return a->opcode() == b->opcode() && same_target(a->target(), b->target()) &&
           std::ranges::equal(a->args(), b->args(), same_argument) &&
           a->kwargs().size() == b->kwargs().size() && std::ranges::all_of(a->kwargs(), also_in_b);
  }
};

}  // namespace

bool merge_equal_calls(Graph& graph, c10::function_ref<Merging(const Node&)> merging,
                       c10::function_ref<bool(Node&)> keep) {
  const size_t before = graph.node_count();
  std::unordered_set<Node*, CallHash, SameCall> available;
  for (Node& node : graph.nodes()) {
    const Merging own = merging(node);
    if (own == Merging::Barrier && !available.empty()) available = {};
    if (own != Merging::Allowed) continue;
    const auto [first, is_new] = available.insert(&node);
    if (is_new || keep(node)) continue;
    graph.replace_uses(node, *first);
    graph.erase(node);
  }
  return graph.node_count() != before;
}

bool eliminate_common_subexpressions(Graph& graph, EffectAnalysis& effects,
                                     c10::function_ref<bool(Node&)> keep) {
  const std::vector<bool> written = effects.written_nodes(graph, /*unknown_calls_write=*/true);
  const auto merging = [&](const Node& node) {
    if (!node.is_call() && node.opcode() != Opcode::GetAttr) return Merging::Apart;
    const Effects own = effects.of(node);
    if (own.is_pure()) return written[node.id()] ? Merging::Apart : Merging::Allowed;
    // Inputs may alias one another unseen, so any write may change what a call would give.
    const bool is_check = own.ordered && own.result == Effects::Result::Immutable;
    return own.writes || !own.known || (own.ordered && !is_check) ? Merging::Barrier
                                                                  : Merging::Apart;
  };
  return merge_equal_calls(graph, merging, keep);
}

bool eliminate_dead_code(Graph& graph, c10::function_ref<bool(Node&)> keep) {
  const size_t before = graph.node_count();
  for (Node& node : graph.nodes_backwards()) {
    if (node.uses().empty() && !keep(node)) graph.erase(node);
  }
  return graph.node_count() != before;
}

}  // namespace fxx
