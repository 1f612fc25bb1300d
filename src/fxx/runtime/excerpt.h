// Consecutive nodes of a graph as a graph of their own, for a stage of an executor to run.
#pragma once

#include "fxx/interpreter/executor.h"
#include "fxx/ir/regions.h"

namespace fxx {

struct Excerpt {
  explicit Excerpt(Region of);

  /// The node of the whole graph that a node of the copy stands for.
  const Node* original(uint32_t id) const;
  /// Replaces the values of the `inputs` by those of the `outputs`. An error names the original
  /// node.
  void run(Stack& stack, c10::function_ref<Stack(const Stack&)> compute) const;
  /// As in "first to last".
  std::string name() const;

  const Region region;
  const std::vector<Node*> inputs;
  const std::vector<Node*> outputs;
  const std::shared_ptr<const Graph> graph;
};

}  // namespace fxx
