#include "fxx/runtime/training_plan.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/variable.h>

#include "fxx/ops/traits.h"
#include "fxx/plan/partition.h"
#include "fxx/shape/tensors.h"
#include "fxx/training/groups.h"

namespace fxx {

TrainingPlan::TrainingPlan(const plan::Specialization& special) {
  constexpr size_t kBytesPerNode = 8192;
  std::vector<Argument> copies;
  const std::shared_ptr<Graph> graph = copy_graph(*special.program.graph, copies);
  Node* updates = graph->placeholder("updates", nullptr);
  bytes_ = graph->node_count() * kBytesPerNode;
  std::vector<bool> was_in_place(graph->id_limit());
  for (const Node* node : special.in_place) {
    TORCH_CHECK(
        operation_of(*node) != "copy" && !operator_of(*node)->handle().hasTag(at::Tag::generated),
        "'", node->name().str(), "' has a derivative only in place");
    was_in_place[copies[node->id()].node()->id()] = true;
  }

  std::vector<bool> is_taken(graph->id_limit());
  std::unordered_map<const Node*, Executor::Stage> stages;
  for (const Region& group : training::find_groups(*graph)) {
    const bool writes = std::ranges::any_of(
        group.nodes, [](auto* node) { return !written_arguments(*node).empty(); });
    if (!writes && !plan::is_worth_planning(group)) continue;
    std::vector<bool> in_place;
    for (const Node* node : group.nodes) {
      is_taken[node->id()] = true;
      in_place.push_back(was_in_place[node->id()]);
    }
    Executor::Stage stage{.outputs = {group.nodes.back()}};
    group.collect_inputs({}, stage.inputs);
    const auto& plan = groups_.emplace_back(std::make_shared<DifferentiablePlan>(
        group.extract(stage.inputs, {group.nodes.back()}), std::move(in_place)));
    stage.inputs.push_back(updates);
    stage.run = [plan](Stack& stack) {
      const DifferentiablePlan::Updates pending = torch::jit::pop(stack).toTensorList();
      stack = {plan->run(std::move(stack), pending)};
    };
    stages.emplace(group.nodes.back(), std::move(stage));
  }
  TORCH_CHECK(!groups_.empty(), "none of its calls suits a kernel");

  Executor::Schedule schedule;
  Executor::Schedule last;
  for (const Node& node : graph->nodes()) {
    if (const auto stage = stages.find(&node); stage != stages.end()) {
      schedule.emplace_back(std::move(stage->second));
    } else if (node.opcode() != Opcode::Placeholder && !is_taken[node.id()]) {
      (written_arguments(node).empty() && node.is_call() ? schedule : last).emplace_back(&node);
    }
  }
  std::ranges::move(last, std::back_inserter(schedule));
  executor_ = std::make_unique<Executor>(graph, std::move(schedule));
}

void TrainingPlan::run(Stack& stack) const {
  const DifferentiablePlan::Updates updates;
  stack.insert(stack.begin(), updates);
  stack = executor_->run(stack);
  // A batch norm leaves the versions of its statistics as they are.
  for (size_t i = 0; i < updates.size(); i += 2)
    updates.get(i).variable_data().copy_(updates.get(i + 1));
}

std::string TrainingPlan::describe() const {
  std::string text =
      c10::str(groups_.size(), groups_.size() == 1 ? " node" : " nodes", " for autograd");
  for (const auto& group : groups_) text += '\n' + group->describe();
  return text;
}

void TrainingPlan::collect_joint_graphs(std::vector<std::shared_ptr<Graph>>& graphs) const {
  for (const auto& group : groups_) {
    if (std::shared_ptr<Graph> graph = group->joint_graph()) graphs.push_back(std::move(graph));
  }
}

const char* find_training_obstacle(const Stack& inputs) {
  namespace impl = torch::autograd::impl;
  const auto has_hooks = [](const at::Tensor& tensor) {
    return tensor.requires_grad() && tensor.is_leaf() &&
           (!impl::hooks(tensor).empty() || impl::post_acc_grad_hooks(tensor) != nullptr);
  };
  if (torch::autograd::AnomalyMode::is_enabled()) return "anomaly detection is on";
  if (at::SavedTensorDefaultHooks::get_hooks())
    return "hooks must see each saved tensor, as in a checkpoint";
  if (any_tensor_in(inputs, &at::Tensor::is_inference))
    return "an input was made in inference mode";
  return any_tensor_in(inputs, has_hooks) ? "the hooks of its parameters must run in eager's order"
                                          : nullptr;
}

}  // namespace fxx
