// Cuts a graph that has no shapes into regions for plans, and the *barriers* between them.
//
// A region is pure: nobody could tell if its calls ran in another order, or ran twice. The sizes
// and strides of its inputs decide those of all its values. A barrier is any other node, such as a
// write, a random draw, a change of mode or a call of Python.
#pragma once

#include "fxx/ir/regions.h"
#include "fxx/record/program.h"

namespace fxx::plan {

struct Part {
  Region region;
  /// Why these nodes are left to ATen. Empty if that is not worth telling.
  std::string_view obstacle;
  bool is_pure = false;
  bool is_update = false;  ///< Whether it is a chain of writes, as `update_chains.h` finds them.
};

/// Whether a call updates a batch norm's statistics or a counter, which nothing else in the graph
/// reads. In training a region may hold it, and makes that write at its end.
bool is_bookkeeping(const Node& node);
/// A lone pointwise call is as quick in ATen.
bool is_worth_planning(const Region& region);

/// All nodes but the placeholders, in order.
std::vector<Part> partition(const Program& program);

/// The operator that a region's call amounts to. One that writes to a tensor which nothing else
/// reads has the result of its twin. Null for a builtin, and for a write that no rule could take.
const Operator* pure_operator_of(const Node& node);

}  // namespace fxx::plan
