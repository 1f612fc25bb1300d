#include "fxx/runtime/differentiable.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "fxx/ir/interrupts.h"
#include "fxx/ops/torch_versions.h"
#include "fxx/plan/planner.h"
#include "fxx/record/heap_trimming.h"
#include "fxx/record/modes.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/training/groups.h"

namespace fxx {

namespace autograd = torch::autograd;

namespace {

plan::Plan plan_pass(std::shared_ptr<const Graph> graph, const Stack& inputs) {
  // An arena would come on top of all saved tensors. Other buffers take the places of freed ones.
  constexpr size_t kLargestInArena = 2 << 20;
  plan::Weights weights;
  return plan::make_plan(
      Program::of(std::move(graph)), inputs, weights,
      {.strides = plan::StridePolicy::Exact, .largest_in_arena = kLargestInArena});
}

int64_t allocated_bytes(const plan::Plan& plan) {
  size_t bytes = 0;
  for (const plan::Buffer& buffer : plan.buffers)
    bytes += buffer.kind == plan::Buffer::Kind::Allocated ? buffer.bytes : 0;
  return static_cast<int64_t>(bytes);
}

/// Its calls are functional, but autograd must notice each write that the program has made.
Executor::Schedule with_versions(const Graph& graph, const std::vector<bool>& in_place) {
  Executor::Schedule schedule;
  auto writes = in_place.begin();
  for (const Node& node : graph.nodes()) {
    if (node.is_call() && *writes++) {
      schedule.emplace_back(
          Executor::Stage{{node.args()[0].node()}, {}, [](Stack& stack) {
                            torch::jit::pop(stack).toTensor().unsafeGetTensorImpl()->bump_version();
                          }});
    }
    if (node.opcode() != Opcode::Placeholder) schedule.emplace_back(&node);
  }
  return schedule;
}

}  // namespace

bool suits_kernels(const at::Tensor& tensor) {
  // Libraries free the memory of a weight while they have no use for it.
  return is_plain(tensor) && tensor.is_cpu() && !is_fake(tensor) && !tensor.is_neg() &&
         !tensor.is_conj() && !tensor._is_zerotensor() &&
         (tensor.storage().nbytes() > 0 || tensor.numel() == 0);
}

std::optional<c10::ScalarType> autocast_dtype() {
  if (!at::autocast::is_autocast_enabled(at::kCPU)) return std::nullopt;
  return at::autocast::get_autocast_dtype(at::kCPU);
}

// NOLINTBEGIN(bugprone-unchecked-optional-access): there is no node without the passes.
class DifferentiablePlan::Backward final : public autograd::Node {
 public:
  Backward(std::shared_ptr<const DifferentiablePlan> plan, const Stack& inputs)
      : plan_(std::move(plan)) {
    const training::JointGraph& joint = plan_->passes_->joint();
    for (size_t i = 0; i < inputs.size(); ++i) {
      const at::Tensor& input = inputs[i].toTensor();
      add_next_edge(joint.gradients[i] ? autograd::impl::gradient_edge(input) : autograd::Edge());
      // A leaf cannot come to depend on this node, which would make a cycle.
      inputs_.emplace_back(input.requires_grad() && input.is_leaf() ? input : input.tensor_data(),
                           input._version());
    }
  }

  /// `made` are the values of the forward pass that are neither an input nor the `result`.
  void save(const Stack& inputs, const at::Tensor& result, c10::ArrayRef<c10::IValue> made) {
    const training::JointGraph& joint = plan_->passes_->joint();
    auto input = joint.inputs.begin();
    const auto* next = made.begin();
    saved_.reserve(plan_->passes_->saved().size());
    for (const fxx::Node* node : plan_->passes_->saved()) {
      if (node->is_call()) {
        saved_.emplace_back(node == joint.result ? result : (next++)->toTensor(),
                            node == joint.result);
      } else {
        input = std::find(input, joint.inputs.end(), node);
        saved_.emplace_back(inputs[input - joint.inputs.begin()].toTensor(), false);
      }
    }
  }

  std::string name() const override { return "FxxBackward"; }

  void will_release_variables() override { is_last_run_ = true; }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (autograd::SavedVariable& variable : saved_) variable.reset_data();
    inputs_.clear();
  }

  autograd::variable_list apply(autograd::variable_list&& seeds) override {
    const std::scoped_lock lock(mutex_);
    autograd::variable_list gradients(num_outputs());
    if (!seeds[0].defined()) return gradients;
    Stack values;
    values.reserve(saved_.size() + 1);
    for (const autograd::SavedVariable& variable : saved_)
      values.emplace_back(variable.unpack(getptr()));
    values.emplace_back(std::move(seeds[0]));
    // As in eager, the gradients then take the place of what was saved.
    if (is_last_run_) std::ranges::for_each(saved_, &autograd::SavedVariable::reset_data);
    std::vector<bool> wanted(gradients.size());
    for (size_t i = 0; i < wanted.size(); ++i) wanted[i] = task_should_compute_output(i);
    Stack results = c10::GradMode::is_enabled()
                        ? differentiate_again(wanted, values.back().toTensor())
                        : run_pass(wanted, values);
    for (size_t i = 0, next = 0; i < wanted.size(); ++i) {
      if (wanted[i]) gradients[i] = std::move(results[next++]).toTensor();
    }
    return gradients;
  }

 private:
  Stack run_pass(const std::vector<bool>& wanted, Stack& values) const try {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const bool is_usual = std::ranges::all_of(
        values, suits_kernels, [](auto& value) -> const at::Tensor& { return value.toTensor(); });
    const bool has_tangents = autograd::ForwardADLevel::try_get_by_idx(0) != nullptr;
    if (!is_usual || is_watched() || has_tangents)
      return Executor(plan_->passes_->backward(wanted)).run(values);
    return run_plan(plan_->backward_for(wanted, values), values, [&] { values.clear(); });
  } catch (const NodeError& error) {
    std::rethrow_if_nested(error);
    throw;
  }

  /// For `create_graph`. The saved values have no history, so it goes back to the inputs.
  Stack differentiate_again(const std::vector<bool>& wanted, const at::Tensor& seed) const {
    TORCH_CHECK(!inputs_.empty(), autograd::ERR_BACKWARD_TWICE);
    Stack inputs;
    autograd::variable_list targets;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const auto& [data, version] = inputs_[i];
      TORCH_CHECK(data._version() == version || plan_->passes_->joint().updates.contains(i),
                  "an input of a compiled graph has been modified by an inplace operation, and a "
                  "second derivative needs it. Write to a clone, or compile with backend='exact'");
      at::Tensor input = data.tensor_data();
      if (next_edge(i).is_valid()) {
        input = autograd::make_variable(input, next_edge(i));
        autograd::impl::set_version_counter(input, autograd::impl::version_counter(data));
        input = input.alias();  // One input may have come from another.
      }
      inputs.emplace_back(input);
      if (wanted[i]) targets.push_back(input);
    }
    const at::Tensor result = [&] {
      const auto restore = c10::make_scope_exit([modes = ModeStates()] { modes.restore(); });
      at::autocast::set_autocast_enabled(at::kCPU, plan_->autocast_.has_value());
      if (plan_->autocast_) at::autocast::set_autocast_dtype(at::kCPU, *plan_->autocast_);
      return plan_->run_eagerly(inputs, Updates());
    }();
    const autograd::variable_list gradients =
        autograd::grad({result}, targets, {seed}, true, true, true);
    return {gradients.begin(), gradients.end()};
  }

  std::shared_ptr<const DifferentiablePlan> plan_;
  std::vector<autograd::SavedVariable> saved_;
  std::vector<std::pair<at::Tensor, int64_t>> inputs_;  ///< With their versions.
  std::atomic<bool> is_last_run_ = false;
};

DifferentiablePlan::DifferentiablePlan(std::shared_ptr<const Graph> graph,
                                       std::vector<bool> in_place)
    : graph_(std::move(graph)),
      in_place_(std::move(in_place)),
      executor_(graph_, with_versions(*graph_, in_place_)),
      autocast_(autocast_dtype()) {}

void DifferentiablePlan::prepare(const Stack& inputs) const {
  const std::scoped_lock lock(mutex_);
  if (is_prepared_) return;
  try {
    passes_.emplace(training::record_joint(*graph_, in_place_, inputs));
    forward_ = plan_pass(passes_->forward(), inputs);
    TORCH_CHECK(forward_->has_kernels(), "none of its calls suits a kernel");
    trim_heap_after_freeing(allocated_bytes(*forward_));  // The recording has held as much.
  } catch (const std::exception& error) {
    forward_.reset();
    raise_if_interrupt(std::current_exception());
    obstacle_ = reason_of(error);
  }
  is_prepared_ = true;
}

const plan::Plan& DifferentiablePlan::backward_for(const std::vector<bool>& wanted,
                                                   const Stack& inputs) const {
  const std::scoped_lock lock(mutex_);
  if (const auto found = backwards_.find(wanted); found != backwards_.end()) return found->second;
  return backwards_.emplace(wanted, plan_pass(passes_->backward(wanted), inputs)).first->second;
}

at::Tensor DifferentiablePlan::run_eagerly(Stack inputs, const Updates& updates) const {
  const Node* input = graph_->root();
  for (c10::IValue& value : inputs) {
    input = input->next();
    if (!training::is_written(*input)) continue;
    updates.push_back(value.toTensor());
    value = value.toTensor().clone();
    updates.push_back(value.toTensor());
  }
  return std::move(executor_.run(inputs)[0]).toTensor();
}

at::Tensor DifferentiablePlan::run(Stack inputs, const Updates& updates) const {
  prepare(inputs);
  if (!forward_) return run_eagerly(std::move(inputs), updates);
  Stack values = [&] {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const c10::NoGradGuard no_grad;
    return run_plan(*forward_, inputs);
  }();
  const training::JointGraph& joint = passes_->joint();
  at::Tensor result = std::move(values[0]).toTensor();
  size_t next = 1;
  for (const auto& [input, node] : joint.updates)
    updates.append({inputs[input].toTensor(), values[next++].toTensor()});
  if (joint.seed == nullptr) return result;
  const auto node = make_autograd_node<Backward>(shared_from_this(), inputs);
  autograd::set_history(result, node);
  node->save(inputs, result, c10::ArrayRef(values).slice(next));
  return result;
}

std::string DifferentiablePlan::describe() const {
  const std::scoped_lock lock(mutex_);
  const std::string name = results_of(*graph_)[0].node()->name().str();
  if (!forward_) return c10::str(name, ": no plan, since ", obstacle_);
  std::string text = c10::str(name, ", forward: ", forward_->str());
  for (const auto& [wanted, pass] : backwards_)
    text += c10::str('\n', name, ", backward, from ", passes_->saved().size(),
                     " saved tensors: ", pass.str());
  return text;
}

std::shared_ptr<Graph> DifferentiablePlan::joint_graph() const {
  const std::scoped_lock lock(mutex_);
  return forward_ && passes_->joint().seed != nullptr ? passes_->both() : nullptr;
}
// NOLINTEND(bugprone-unchecked-optional-access)

}  // namespace fxx
