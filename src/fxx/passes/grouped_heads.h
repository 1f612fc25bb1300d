#pragma once

#include "fxx/ir/graph.h"

namespace fxx {

/// Where a model repeats each head of its keys and values for the queries that share it, gives
/// attention the originals. `value_of` tells the sizes of a node.
void share_repeated_heads(Graph& graph, c10::function_ref<const Value&(const Node&)> value_of);

}  // namespace fxx
