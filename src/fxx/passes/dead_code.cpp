#include "fxx/passes/dead_code.h"

namespace fxx {

bool eliminate_dead_code(Graph& graph, c10::function_ref<bool(Node&)> keep) {
  const size_t before = graph.node_count();
  for (Node& node : graph.nodes_backwards()) {
    if (node.uses().empty() && !keep(node)) graph.erase(node);
  }
  return graph.node_count() != before;
}

}  // namespace fxx
