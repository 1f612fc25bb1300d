// Graphs as text, in torch.fx's forms.
#pragma once

#include <string>

#include "fxx/ir/graph.h"

namespace fxx {

/// As Python prints it, such as `torch.float32`.
std::string dtype_name(c10::ScalarType dtype);

/// One line, such as `%relu : [num_users=1] = call_function[target=...](args = (%x,), ...)`.
std::string format_node(const Node& node);
/// Every node's line, under the heading `graph():`.
std::string format_graph(const Graph& graph);

enum class Detail : uint8_t { CodeOnly, ShapesAndSources };

/// The graph as the definition of a Python `forward`. It is for reading: nothing runs it.
std::string python_code(const Graph& graph, Detail detail);

}  // namespace fxx
