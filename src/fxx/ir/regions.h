// Moves runs of nodes into graphs of their own.
#pragma once

#include <memory>
#include <vector>

#include "fxx/ir/graph.h"

namespace fxx {

/// Consecutive nodes of a graph.
struct Region {
  std::vector<Node*> nodes;

  /// Those between two nodes, without them.
  static Region between(const Node& before, const Node& after);

  /// The outside nodes that it reads, and its own that are read from outside.
  std::vector<Node*> inputs() const;
  std::vector<Node*> outputs() const;
  /// Adds to `inputs` the outside nodes that the region or `results` read, unless it has them.
  void collect_inputs(const Arguments& results, std::vector<Node*>& inputs) const;
  /// A graph with a placeholder for each of `inputs`, which may be nodes of the region.
  std::shared_ptr<Graph> extract(const std::vector<Node*>& inputs, Arguments results) const;
  /// Nothing outside may read it any more.
  void erase(Graph& graph) const;
};

/// Adds a `get_attr` that stands for `body`, and has the name `stem_0` or the next free one.
Node* add_subgraph(Graph& graph, std::string_view stem, std::shared_ptr<const Graph> body);

/// Whether a node stands for the condition of a `while_loop`. PyTorch's give no tuple.
bool is_loop_condition(const Node& node);

/// A copy with the same names. `copies` gets each node's, by id.
std::shared_ptr<Graph> copy_graph(const Graph& graph, std::vector<Argument>& copies);

/// Whether `test` holds for a node of `graph`, or of a branch or a loop in it.
inline bool any_node(const Graph& graph, c10::function_ref<bool(const Node&)> test) {
  for (const Node* node = graph.root()->next(); node != graph.root(); node = node->next()) {
    const auto* body = node->value.graph();
    if (test(*node) || (body != nullptr && any_node(**body, test))) return true;
  }
  return false;
}

}  // namespace fxx
