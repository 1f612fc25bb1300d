// An optimizer updates each parameter with a chain of pointwise writes, whose numbers change from
// step to step. Such a chain is one pass over memory here, for tensors of any sizes.
#pragma once

#include "fxx/ir/regions.h"
#include "fxx/targets/cpu/tasks.h"

namespace fxx::plan {

/// Runs of pointwise calls, plain or `foreach`, and of the arithmetic on numbers among them. Each
/// writes to tensors from outside, and makes none that is read outside.
std::vector<Region> find_update_chains(const Graph& graph);

/// Whether it only works out a number, and so can run before the rest of its chain.
bool gives_number(const Node& node);

/// The loop over the tensors that one part of a chain connects.
struct UpdateLoop {
  /// An instruction whose operand each call gives anew.
  struct Operand {
    size_t instruction;
    const Node* source;  ///< An input of the chain, or one of its numbers.
    size_t writes = 0;   ///< To that tensor.
  };

  /// The access of an operand has its index, and so has its buffer. The length is left open.
  kernels::Elementwise task;
  std::vector<Operand> operands;
};

/// None if one would be too long.
std::vector<UpdateLoop> make_update_loops(const Region& chain);

/// The input of a chain that one of its calls has written to and returned.
const Node* written_input(const Region& chain, const Node& node);

}  // namespace fxx::plan
