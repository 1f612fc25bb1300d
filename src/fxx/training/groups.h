// Cuts a region into groups of calls that can each stand under one node of autograd.
//
// A group has a single result, and nothing else of it is seen from outside. It is then just another
// operator to autograd. With two results, a hook on one would miss what flows from the other, and
// a parameter that only an unused one needs would get zeros where eager leaves None.
#pragma once

#include "fxx/ir/regions.h"

namespace fxx::training {

/// The last node of each gives its result. The graph has values, and writes only to its inputs.
/// Calls that are in no group are left to ATen.
std::vector<Region> find_groups(const Graph& graph);

/// Whether a call writes to it.
bool is_written(const Node& input);

}  // namespace fxx::training
