#pragma once

#include "fxx/ir/graph.h"

namespace fxx {

/// Whether `test` holds for a node of `graph`, or of a branch or a loop in it.
inline bool any_node(const Graph& graph, c10::function_ref<bool(const Node&)> test) {
  for (const Node* node = graph.root()->next(); node != graph.root(); node = node->next()) {
    const auto* body = node->value.graph();
    if (test(*node) || (body != nullptr && any_node(**body, test))) return true;
  }
  return false;
}

}  // namespace fxx
