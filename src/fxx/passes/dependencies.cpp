#include "fxx/passes/dependencies.h"

#include <algorithm>
#include <queue>

namespace fxx {
namespace {

/// Something that calls read and change: memory, a generator, the modes.
class Resource {
 public:
  void use(Node& node, bool changes, c10::SmallVectorImpl<Node*>& needs) {
    if (writer_ != nullptr && writer_ != &node) needs.push_back(writer_);
    if (!changes) return readers_.push_back(&node);
    std::ranges::remove_copy(std::exchange(readers_, {}), std::back_inserter(needs), &node);
    writer_ = &node;
  }

 private:
  Node* writer_ = nullptr;
  std::vector<Node*> readers_;
};

/// By id, which of the memories that are written to a node may share. 0 for none.
std::vector<size_t> written_memories(const Graph& graph, EffectAnalysis& effects) {
  const std::vector<bool> written = effects.written_nodes(graph, /*unknown_calls_write=*/false);
  std::vector<size_t> memories(graph.id_limit());
  // Several nodes may read one attribute.
  ska::flat_hash_map<std::string, size_t> attributes;
  for (const Node& node : graph.nodes()) {
    if (!written[node.id()] || memories[node.id()] != 0) continue;
    effects.any_alias({&node}, [&](const Node& alias) {
      memories[alias.id()] = node.id();
      if (alias.opcode() == Opcode::GetAttr) attributes.emplace(alias.path(), node.id());
      return false;
    });
  }
  for (const Node& node : graph.nodes()) {
    if (node.opcode() != Opcode::GetAttr || attributes.count(node.path()) == 0) continue;
    const size_t memory = attributes.at(node.path());
    if (memories[node.id()] == memory) continue;
    effects.any_alias({&node}, [&](const Node& alias) {
      memories[alias.id()] = memory;
      return false;
    });
  }
  return memories;
}

}  // namespace

Dependencies find_dependencies(const Graph& graph, EffectAnalysis& effects) {
  const std::vector<size_t> memory_of = written_memories(graph, effects);
  ska::flat_hash_map<size_t, Resource> memories;
  Resource modes;
  Resource generator;
  Resource outside;
  Dependencies dependencies(graph.id_limit());
  for (Node& node : graph.nodes()) {
    auto& needs = dependencies[node.id()];
    for (const Use& use : node.inputs()) needs.push_back(use.value);
    if (!node.is_call()) continue;
    const Effects own = effects.of(node);
    for (const Use& use : node.inputs()) {
      if (const size_t memory = memory_of[use.value->id()]; memory != 0)
        memories[memory].use(node, own.writes || own.ordered, needs);
    }
    modes.use(node, changes_mode(node), needs);
    if (own.random) generator.use(node, /*changes=*/true, needs);
    if (own.ordered) outside.use(node, /*changes=*/true, needs);
  }
  return dependencies;
}

void gather(Graph& graph, const Dependencies& dependencies,
            const std::vector<std::vector<Node*>>& groups) {
  // A unit is a group or a lone node. It is numbered by the position of its last node.
  const size_t count = graph.position(*graph.last()) + 1;
  std::vector<size_t> unit_of(graph.id_limit());
  for (const Node& node : graph.nodes()) unit_of[node.id()] = graph.position(node);
  for (const std::vector<Node*>& group : groups) {
    size_t last = 0;
    for (const Node* node : group) {
      TORCH_CHECK_VALUE(unit_of[node->id()] == graph.position(*node), "the node '",
                        node->name().str(), "' is in two partitions");
      last = std::max<size_t>(last, graph.position(*node));
    }
    for (const Node* node : group) unit_of[node->id()] = last;
  }

  std::vector<std::vector<Node*>> members(count);
  std::vector<std::vector<size_t>> followers(count);
  std::vector<size_t> waiting(count);
  for (Node& node : graph.nodes()) {
    const size_t unit = unit_of[node.id()];
    members[unit].push_back(&node);
    for (const Node* needed : dependencies[node.id()]) {
      if (unit_of[needed->id()] == unit) continue;
      followers[unit_of[needed->id()]].push_back(unit);
      ++waiting[unit];
    }
  }
  std::priority_queue<size_t, std::vector<size_t>, std::greater<>> ready;
  for (size_t unit = 0; unit < count; ++unit) {
    if (waiting[unit] == 0) ready.push(unit);
  }
  std::vector<Node*> order;
  while (!ready.empty()) {
    const size_t unit = ready.top();
    ready.pop();
    order.insert(order.end(), members[unit].begin(), members[unit].end());
    for (const size_t follower : followers[unit]) {
      if (--waiting[follower] == 0) ready.push(follower);
    }
  }
  TORCH_CHECK_VALUE(order.size() == graph.node_count(),
                    "a partition cannot run as one call, since something outside it must run "
                    "between two of its nodes");
  for (Node* node : order) graph.move_before(*node, *graph.root());
}

}  // namespace fxx
