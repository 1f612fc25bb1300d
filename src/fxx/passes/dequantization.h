// Finds the calls with which a graph makes a layer's weight of integers.
#pragma once

#include <c10/core/ScalarType.h>

#include <vector>

#include "fxx/ir/graph.h"

namespace fxx {

inline bool is_code(c10::ScalarType dtype) { return dtype == c10::kChar || dtype == c10::kByte; }

/// Whether it calls a library's operator that does all of it.
bool is_whole_dequantization(const Node& node);

/// The views, casts and arithmetic that lead from an input of the graph to the weight of `layer`,
/// in order. Empty unless one of them converts.
std::vector<Node*> weight_conversion(const Node& layer);

/// By id, the casts among those calls that take integers. Computing one ahead of time would make
/// the weight large again.
std::vector<bool> find_code_casts(const Graph& graph);

}  // namespace fxx
