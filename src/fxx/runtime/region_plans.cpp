#include "fxx/runtime/region_plans.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/forward_grad.h>

#include <bit>

#include "fxx/ir/interrupts.h"
#include "fxx/plan/observation.h"
#include "fxx/plan/planner.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/tensors.h"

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

/// What keeps this call on eager's kernels, if anything does.
const char* find_obstacle(const Stack& inputs) {
  const auto is_usual = [](const c10::IValue& input) {
    if (!input.isTensor()) return input.isInt() || input.isDouble() || input.isBool();
    const at::Tensor& tensor = input.toTensor();
    // Libraries free the memory of a weight while they have no use for it.
    return is_plain(tensor) && tensor.is_cpu() && !is_fake(tensor) && !tensor.is_neg() &&
           !tensor.is_conj() && !tensor._is_zerotensor() &&
           (tensor.storage().nbytes() > 0 || tensor.numel() == 0);
  };
  if (c10::GradMode::is_enabled() && any_tensor_in(inputs, &at::Tensor::requires_grad))
    return "gradients are needed. Use torch.no_grad() for inference";
  if (at::globalContext().deterministicAlgorithms()) return "deterministic algorithms are on";
  if (at::autocast::is_autocast_enabled(at::kCPU)) return "autocast is on";
  if (is_watched() || torch::autograd::ForwardADLevel::try_get_by_idx(0) != nullptr)
    return "a mode, a transform or forward-mode AD must see each operator";
  return std::ranges::all_of(inputs, is_usual) ? nullptr : "an input is no plain tensor on the CPU";
}

PlanCache::Key layout_key(int64_t region, const Stack& inputs) {
  PlanCache::Key key;
  key.reserve(2 + (6 * inputs.size()));
  key = {region, PlanCache::settings()};
  for (const c10::IValue& input : inputs) {
    if (!input.isTensor()) {
      const c10::Scalar number = input.toScalar();
      key.push_back(-1 - static_cast<int64_t>(number.type()));
      key.push_back(input.isDouble() ? std::bit_cast<int64_t>(input.toDouble()) : number.toLong());
      continue;
    }
    const at::Tensor& tensor = input.toTensor();
    key.push_back((tensor.dim() << 8) + static_cast<int64_t>(tensor.scalar_type()));
    for (const c10::IntArrayRef numbers : {tensor.sizes(), tensor.strides()})
      key.insert(key.end(), numbers.begin(), numbers.end());
  }
  return key;
}

bool has_kernels(const plan::Plan& plan) {
  return std::ranges::any_of(plan.steps, [](const plan::Step& step) {
    return !std::holds_alternative<plan::FallbackCall>(step.task);
  });
}

}  // namespace

RegionPlans::Runner::Runner(const Region& region, int64_t number, PlanCache& cache)
    : inputs(inputs_of(region)),
      outputs(outputs_of(region)),
      region_(region),
      number_(number),
      cache_(cache),
      graph_(region.extract(inputs, Arguments(outputs.begin(), outputs.end()))),
      executor_(graph_) {}

void RegionPlans::Runner::run(Stack& stack) const {
  try {
    stack = compute(stack);
  } catch (NodeError& error) {
    // The ids of the copy count its root, its inputs, and then the region's nodes.
    error.node_id = region_.nodes.at(error.node_id - 1 - inputs.size())->id();
    throw;
  }
}

Stack RegionPlans::Runner::compute(const Stack& values) const {
  const char* obstacle = find_obstacle(values);
  obstacle_.store(obstacle, std::memory_order_relaxed);
  if (obstacle != nullptr) return executor_.run(values);
  const PlanCache::Key key = layout_key(number_, values);
  const auto entry = cache_.find(key);
  if (!entry) {
    // The capture has most likely seen the first sizes already.
    if (is_new_.exchange(false) || cache_.is_due(key)) return run_and_plan(values, key);
    obstacle_ = "its sizes are new";
  } else if (entry->executor) {
    try {
      return entry->executor->run(values);
    } catch (const NodeError& error) {
      // Such as an index out of range. The region is pure, so eager's kernels can say which call
      // fails first.
      raise_if_interrupt(dynamic_cast<const std::nested_exception&>(error).nested_ptr());
      obstacle_ = "a step of its plan has failed";
    }
  }
  return executor_.run(values);
}

Stack RegionPlans::Runner::run_and_plan(const Stack& values, const PlanCache::Key& key) const {
  plan::Observation observation(*graph_, values);
  Stack results = executor_.run(
      values, nullptr, [&](const Node& node, const Stack& made) { observation.note(node, made); });
  const auto entry = std::make_shared<PlanCache::Entry>();
  try {
    const plan::Specialization special = std::move(observation).finish();
    plan::Weights weights;
    const auto plan = std::make_shared<plan::Plan>(
        plan::make_plan(special.program, values, weights, plan::Boundary::Exact));
    TORCH_CHECK(has_kernels(*plan), "none of its calls suits a kernel");
    Executor::Stage stage{.outputs = special.bases, .run = [plan, &cache = cache_](Stack& stack) {
                            stack = cache.run(*plan, stack);
                          }};
    for (Node& node : graph_->nodes()) {
      if (node.opcode() == Opcode::Placeholder) stage.inputs.push_back(&node);
    }
    Executor::Schedule schedule = {std::move(stage)};
    schedule.insert(schedule.end(), special.views.begin(), special.views.end());
    entry->executor = std::make_unique<Executor>(graph_, std::move(schedule));
    entry->plan = plan;
  } catch (const c10::Error& error) {
    entry->obstacle = error.what_without_backtrace();
  }
  cache_.add(key, entry);
  return results;
}

std::string RegionPlans::Runner::describe() const {
  const char* obstacle = obstacle_;
  const auto entry = obstacle == nullptr ? cache_.latest(number_) : nullptr;
  return c10::str(region_.nodes.front()->name().str(), " to ", region_.nodes.back()->name().str(),
                  ": ",
                  entry ? entry->describe()
                        : c10::str("no plan, since ", obstacle ? obstacle : "it had to make room"));
}

RegionPlans::RegionPlans(const Program& program) : parts_(plan::partition(program)) {
  for (const plan::Part& part : parts_) {
    runners_.push_back(part.is_pure
                           ? std::make_unique<Runner>(part.region, std::ssize(runners_), cache_)
                           : nullptr);
  }
}

Executor::Schedule RegionPlans::schedule() const {
  Executor::Schedule schedule;
  for (size_t i = 0; i < parts_.size(); ++i) {
    if (const Runner* runner = runners_[i].get()) {
      schedule.emplace_back(Executor::Stage{runner->inputs, runner->outputs,
                                            [runner](Stack& stack) { runner->run(stack); }});
    } else {
      schedule.insert(schedule.end(), parts_[i].region.nodes.begin(), parts_[i].region.nodes.end());
    }
  }
  return schedule;
}

std::string RegionPlans::describe() const {
  std::string text;
  for (size_t i = 0; i < parts_.size(); ++i) {
    if (runners_[i]) text += runners_[i]->describe() + '\n';
    if (parts_[i].obstacle.empty()) continue;
    const Node& barrier = *parts_[i].region.nodes.front();
    text += c10::str(barrier.name().str(), ": call ", qualified_name(barrier.target()), ", since ",
                     parts_[i].obstacle, '\n');
  }
  return text;
}

}  // namespace fxx
