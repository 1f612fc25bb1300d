#include "fxx/passes/capability.h"

#include <algorithm>

namespace fxx {
namespace {

/// By id. Supported nodes with the same label share a group.
using Labels = std::vector<size_t>;
using NodesByLabel = std::vector<std::vector<const Node*>>;

/// The call that a node takes an item of, if nothing uses that call in any other way.
const Node* tuple_behind(const Node& item) {
  if (builtin_of(item) != Builtin::GetItem || item.inputs().size() != 1) return nullptr;
  const Node* source = item.args()[0].node();
  if (source == nullptr || !source->is_call()) return nullptr;
  // NOLINTNEXTLINE(readability-use-anyofallof): a Chain is no standard range.
  for (const Use& use : source->uses()) {
    if (builtin_of(*use.user) != Builtin::GetItem) return nullptr;
  }
  return source;
}

/// Each node runs as late as it can. Its label is then the number of times that the longest chain
/// after it leaves the backend and comes back.
Labels label_by_depth(const Graph& graph, const Dependencies& dependencies,
                      const std::vector<bool>& supported) {
  Labels depths(graph.id_limit());
  for (const Node& node : graph.nodes_backwards()) {
    for (const Node* needed : dependencies[node.id()]) {
      const bool enters = supported[node.id()] && !supported[needed->id()];
      depths[needed->id()] = std::max(depths[needed->id()], depths[node.id()] + (enters ? 1 : 0));
    }
  }
  return depths;
}

/// Whether a path from one group to another passes through a third.
bool has_detour(const Labels& labels, const NodesByLabel& followers, size_t from, size_t to) {
  std::vector<bool> seen(labels.size());
  for (std::vector<size_t> pending = {from}; !pending.empty();) {
    const size_t at = pending.back();
    pending.pop_back();
    for (const Node* follower : followers[at]) {
      const size_t next = labels[follower->id()];
      if (next == to && at != from) return true;
      if (next != to && next != from && !seen[next]) pending.push_back(next);
      seen[next] = true;
    }
  }
  return false;
}

/// Merges a node's group with each user's, unless a third group or node lies between the two.
Labels label_by_users(const Graph& graph, const Dependencies& dependencies,
                      const std::vector<bool>& supported) {
  Labels labels(graph.id_limit());
  NodesByLabel members(graph.id_limit());
  NodesByLabel followers(graph.id_limit());
  for (const Node& node : graph.nodes()) {
    members[labels[node.id()] = node.id()] = {&node};
    for (const Node* needed : dependencies[node.id()]) followers[needed->id()].push_back(&node);
  }
  for (const Node& node : graph.nodes_backwards()) {
    for (const Use& use : node.uses()) {
      const size_t own = labels[node.id()];
      const size_t other = labels[use.user->id()];
      if (!supported[node.id()] || !supported[use.user->id()] || own == other ||
          has_detour(labels, followers, own, other) || has_detour(labels, followers, other, own))
        continue;
      for (const Node* member : members[own]) labels[member->id()] = other;
      for (auto* table : {&members, &followers})
        std::ranges::move(std::exchange((*table)[own], {}), std::back_inserter((*table)[other]));
    }
  }
  return labels;
}

}  // namespace

std::vector<std::vector<Node*>> group_supported(const Graph& graph,
                                                const Dependencies& dependencies,
                                                std::vector<bool> supported, Grouping grouping) {
  // An item counts as a part of its call, which so takes its place in all dependencies.
  std::vector<Node*> owners(graph.id_limit());
  Dependencies merged = dependencies;
  for (Node& node : graph.nodes()) {
    const Node* tuple = tuple_behind(node);
    const bool needs_only_that =
        tuple != nullptr && std::ranges::all_of(merged[node.id()], [&](const Node* n) {
          return graph.position(*n) <= graph.position(*tuple);
        });
    owners[node.id()] = needs_only_that ? owners[tuple->id()] : &node;
    supported[node.id()] = supported[owners[node.id()]->id()];
    for (Node*& needed : merged[node.id()]) needed = owners[needed->id()];
    if (needs_only_that) merged[node.id()].clear();
  }
  const Labels labels =
      (grouping == Grouping::Fewest ? label_by_depth : label_by_users)(graph, merged, supported);

  std::vector<std::vector<Node*>> groups;
  ska::flat_hash_map<size_t, size_t> positions;
  for (Node& node : graph.nodes_backwards()) {
    if (!supported[node.id()]) continue;
    const auto [position, is_new] =
        positions.emplace(labels[owners[node.id()]->id()], groups.size());
    if (is_new) groups.emplace_back();
    groups[position->second].push_back(&node);
  }
  for (std::vector<Node*>& group : groups) std::ranges::reverse(group);
  return groups;
}

}  // namespace fxx
