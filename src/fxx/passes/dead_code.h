#pragma once

#include "fxx/ir/graph.h"

namespace fxx {

/// Erases the nodes whose results nothing needs, except those for which `keep` holds. Says whether
/// there were any.
bool eliminate_dead_code(Graph& graph, c10::function_ref<bool(Node&)> keep);

}  // namespace fxx
