// Records a forward pass together with the backward pass that libtorch's autograd makes of it.
//
// It runs both on real tensors, and opens composite operators until it reaches those that have
// derivatives. So the graph has the very values that autograd saves.
#pragma once

#include <map>

#include "fxx/ir/graph.h"

namespace fxx::training {

/// It is functional, has a value for each node, and has no output node.
struct JointGraph {
  bool is_forward(const Node& node) const { return seed == nullptr || node.id() < seed->id(); }

  std::shared_ptr<Graph> graph = std::make_shared<Graph>();
  std::vector<Node*> inputs;
  Node* result = nullptr;
  std::map<size_t, Node*> updates;  ///< The new values of the inputs that a batch norm writes to.
  Node* seed = nullptr;             ///< The gradient of the result. Null if it needs none.
  std::vector<Node*> gradients;     ///< For each input, or null.
  std::vector<bool> is_saved;       ///< By id, the forward nodes that autograd has kept.
};

/// `forward` takes tensors and gives one. `in_place` says for each of its calls whether the program
/// wrote its result over its first argument. Throws `c10::Error` with the reason if a graph might
/// not hold for other numbers. The inputs stay as they are.
JointGraph record_joint(const Graph& forward, const std::vector<bool>& in_place,
                        const Stack& inputs);

}  // namespace fxx::training
