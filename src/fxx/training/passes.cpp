// A value is computed again only from what autograd has saved too. So a program may write to all
// the tensors that it could write to in eager.
#include "fxx/training/passes.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>

#include "fxx/ir/regions.h"
#include "fxx/ops/traits.h"
#include "fxx/passes/effects.h"

namespace fxx::training {
namespace {

/// It costs a plan nothing.
bool is_view(const Node& node) {
  if (builtin_of(node) == Builtin::GetItem) return is_view(*node.args()[0].node());
  return has_trait(node, Trait::RestridesOnly) || has_trait(node, Trait::KeepsValues) ||
         operation_of(node) == "reshape";
}

/// It joins the loop of whatever reads it.
bool is_fusible(const Node& node) {
  const Operator* op = operator_of(node);
  return op != nullptr && node.value.tensor() != nullptr &&
         (op->handle().hasTag(at::Tag::pointwise) || node.inputs().empty() ||
          operation_of(node) == "_to_copy" || operation_of(node) == "to" ||
          operation_of(node) == "where");
}

/// What the backward pass asks of each node.
struct Demands {
  std::vector<bool> is_kept;  ///< Autograd has saved it, or a view of it.
  /// A product or the like reads it, which needs it in memory anyway.
  std::vector<bool> needs_memory;
};

Demands find_demands(const JointGraph& joint) {
  std::vector<bool> is_kept = joint.is_saved;
  std::vector<bool> needs_memory(joint.graph->id_limit());
  for (const Node& node : joint.graph->nodes_backwards()) {
    const bool is_forward = joint.is_forward(node);
    if (is_forward && !is_view(node)) continue;
    for (const Use& use : node.inputs()) {
      const size_t id = use.value->id();
      if (is_forward && is_kept[node.id()]) is_kept[id] = true;
      if (is_view(node) ? needs_memory[node.id()] : !is_fusible(node)) needs_memory[id] = true;
    }
  }
  return {std::move(is_kept), std::move(needs_memory)};
}

/// The calls of the forward pass that are cheap to make again from the values that are kept.
std::vector<bool> find_repeatable(const JointGraph& joint, const std::vector<bool>& is_kept) {
  std::vector<bool> can_repeat(joint.graph->id_limit());
  for (const Node& node : joint.graph->nodes()) {
    can_repeat[node.id()] = joint.is_forward(node) && (is_view(node) || is_fusible(node)) &&
                            std::ranges::all_of(node.inputs(), [&](const Use& use) {
                              return is_kept[use.value->id()] || can_repeat[use.value->id()];
                            });
  }
  return can_repeat;
}

}  // namespace

Passes::Passes(JointGraph joint) : joint_(std::move(joint)) {
  const Graph& graph = *joint_.graph;
  const auto [is_kept, needs_memory] = find_demands(joint_);
  const std::vector<bool> can_repeat = find_repeatable(joint_, is_kept);

  std::vector<bool> is_needed(graph.id_limit());
  for (const Node* gradient : joint_.gradients) {
    if (gradient != nullptr) is_needed[gradient->id()] = true;
  }
  for (Node& node : graph.nodes_backwards()) {
    const size_t id = node.id();
    if (joint_.is_forward(node) && is_kept[id] && !is_view(node)) {
      // Those that others can see are saved even if they are not read, so that a write is noticed.
      const bool is_visible = !node.is_call() || &node == joint_.result;
      if (is_visible || (is_needed[id] && (!can_repeat[id] || needs_memory[id]))) {
        saved_.push_back(&node);
        continue;
      }
    }
    if (!is_needed[id]) continue;
    for (const Use& use : node.inputs()) is_needed[use.value->id()] = true;
  }
  std::ranges::reverse(saved_);
}

std::shared_ptr<Graph> Passes::extract(const std::vector<Node*>& inputs, const Arguments& results,
                                       bool repeats) const {
  std::vector<bool> is_needed(joint_.graph->id_limit());
  std::vector<bool> is_given(is_needed.size());
  for (const Argument& result : results) is_needed[result.node()->id()] = true;
  for (const Node* input : inputs) is_given[input->id()] = true;
  for (const Node& node : joint_.graph->nodes_backwards()) {
    if (!is_needed[node.id()] || is_given[node.id()]) continue;
    for (const Use& use : node.inputs()) is_needed[use.value->id()] = true;
  }
  // What is computed again comes just before its first reader, and so lives no longer than that.
  Region region;
  const auto add = [&](const auto& self, Node& node) -> void {
    if (is_given[node.id()]) return;
    is_given[node.id()] = true;
    for (const Use& use : node.inputs()) self(self, *use.value);
    region.nodes.push_back(&node);
  };
  for (Node& node : joint_.graph->nodes()) {
    if (is_needed[node.id()] && !(repeats && joint_.is_forward(node))) add(add, node);
  }
  for (const Argument& result : results) add(add, *result.node());
  return region.extract(inputs, results);
}

std::shared_ptr<Graph> Passes::both() const {
  std::vector<Node*> inputs = joint_.inputs;
  if (joint_.seed != nullptr) inputs.push_back(joint_.seed);
  Arguments results = {joint_.result};
  for (const auto& [input, value] : joint_.updates) results.emplace_back(value);
  for (Node* gradient : joint_.gradients) {
    if (gradient != nullptr) results.emplace_back(gradient);
  }
  return extract(inputs, results);
}

std::shared_ptr<Graph> Passes::forward() const {
  Arguments results = {joint_.result};
  for (const auto& [input, value] : joint_.updates) results.emplace_back(value);
  for (Node* node : saved_) {
    if (node->is_call() && node != joint_.result) results.emplace_back(node);
  }
  return extract(joint_.inputs, results);
}

std::shared_ptr<Graph> Passes::backward(const std::vector<bool>& wanted) const {
  std::vector<Node*> inputs = saved_;
  inputs.push_back(joint_.seed);
  Arguments results;
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (wanted[i]) results.emplace_back(joint_.gradients[i]);
  }
  return extract(inputs, results, /*repeats=*/true);
}

}  // namespace fxx::training
