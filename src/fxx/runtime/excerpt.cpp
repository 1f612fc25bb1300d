#include "fxx/runtime/excerpt.h"

#include <c10/util/flat_hash_map.h>

namespace fxx {
namespace {

std::vector<Node*> inputs_of(const Region& region) {
  std::vector<Node*> inputs;
  region.collect_inputs({}, inputs);
  return inputs;
}

std::vector<Node*> outputs_of(const Region& region) {
  const ska::flat_hash_set<const Node*> members(region.nodes.begin(), region.nodes.end());
  std::vector<Node*> outputs;
  for (Node* node : region.nodes) {
    bool escapes = false;
    for (const Use& use : node->uses()) escapes = escapes || members.count(use.user) == 0;
    if (escapes) outputs.push_back(node);
  }
  return outputs;
}

}  // namespace

Excerpt::Excerpt(Region of)
    : region(std::move(of)),
      inputs(inputs_of(region)),
      outputs(outputs_of(region)),
      graph(region.extract(inputs, Arguments(outputs.begin(), outputs.end()))) {}

/// The ids of the copy count its root, its inputs, and then the region's nodes.
const Node* Excerpt::original(uint32_t id) const {
  const size_t position = id - 1;
  return position < inputs.size()
             ? inputs[position]
             : region.nodes[std::min(position - inputs.size(), region.nodes.size() - 1)];
}

void Excerpt::run(Stack& stack, c10::function_ref<Stack(const Stack&)> compute) const {
  try {
    stack = compute(stack);
  } catch (NodeError& error) {
    error.node_id = original(error.node_id)->id();
    throw;
  }
}

std::string Excerpt::name() const {
  return c10::str(region.nodes.front()->name().str(), " to ", region.nodes.back()->name().str());
}

}  // namespace fxx
