// Groups the nodes that a backend supports, so that each group can run as one call.
#pragma once

#include "fxx/passes/dependencies.h"

namespace fxx {

enum class Grouping : uint8_t {
  Fewest,     ///< Nodes share a group even if none reads another.
  Connected,  ///< A node joins only the groups of its users.
};

/// `supported` goes by id. The last group comes first, and each has its nodes in their order. The
/// items of a call with several results stay with that call.
std::vector<std::vector<Node*>> group_supported(const Graph& graph,
                                                const Dependencies& dependencies,
                                                std::vector<bool> supported, Grouping grouping);

}  // namespace fxx
