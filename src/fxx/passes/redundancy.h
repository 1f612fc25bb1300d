#pragma once

#include "fxx/ir/graph.h"

namespace fxx {

/// What holds on every run of a graph from a `RealRecorder`.
struct Guarded {
  struct Input {
    bool requires_grad;
    bool varies;  ///< It is a number, or has sizes that vary.
  };
  std::vector<Input> inputs;
  bool grad_mode;
  std::optional<uint32_t> last_fallible;  ///< As in `Mutations`.
  std::vector<const Node*> overridden;    ///< As in `Program`.
};

/// Merges equal calls and erases unread ones, where nobody could tell: whatever values the inputs
/// have, the results, their aliasing, their gradients and the errors stay the same bit for bit.
void remove_redundant_calls(Graph& graph, const Guarded& guarded);

}  // namespace fxx
