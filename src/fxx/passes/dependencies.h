// Which nodes must run before which, for passes that change their order.
#pragma once

#include "fxx/passes/effects.h"

namespace fxx {

/// By id, the earlier nodes that a node needs: its inputs, and calls that it must follow although
/// no value flows between them, such as a write to what it reads, a random draw or a change of
/// mode.
using Dependencies = std::vector<c10::SmallVector<Node*, 3>>;

Dependencies find_dependencies(const Graph& graph, EffectAnalysis& effects);

/// Moves the nodes of each group next to each other, and all others as little as that needs. Throws
/// with the graph unchanged if a group needs a result that needs the group.
void gather(Graph& graph, const Dependencies& dependencies,
            const std::vector<std::vector<Node*>>& groups);

}  // namespace fxx
