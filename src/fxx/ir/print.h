// Graphs as text, in torch.fx's forms.
#pragma once

#include <string>

#include "fxx/ir/graph.h"

namespace fxx {

/// As Python prints it, such as `torch.float32`.
std::string dtype_name(c10::ScalarType dtype);
std::string layout_name(c10::Layout layout);

/// A Python string literal.
std::string quote(std::string_view text);
/// Items that are already text, in the brackets of a container.
std::string enclose(Sequence::Kind kind, std::span<const std::string> items);
/// As Python's `repr`.
std::string format_argument(const Argument& argument);

/// One line, such as `%relu : [num_users=1] = call_function[target=...](args = (%x,), ...)`.
std::string format_node(const Node& node, const std::string& type = {});
/// Every node's line, under the heading `graph():`.
std::string format_graph(const Graph& graph);

}  // namespace fxx
