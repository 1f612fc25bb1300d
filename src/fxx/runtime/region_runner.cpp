#include "fxx/runtime/region_runner.h"

#include <ATen/Context.h>
#include <torch/csrc/autograd/forward_grad.h>

#include "fxx/ir/interrupts.h"
#include "fxx/ir/words.h"
#include "fxx/passes/dequantization.h"
#include "fxx/passes/effects.h"
#include "fxx/plan/planner.h"
#include "fxx/runtime/training_plan.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

bool needs_gradients(const Stack& inputs) {
  return c10::GradMode::is_enabled() && any_tensor_in(inputs, &at::Tensor::requires_grad);
}

/// A heavy call, after any that only make its weight. Empty for another node. Convolutions are left
/// out, since each would change the layout of its input and of its result.
Region heavy_region(Node& node) {
  constexpr Words kHeavy("linear addmm scaled_dot_product_attention");
  if (node.uses().empty()) return {};
  Region region;
  const std::vector<Node*> conversion = weight_conversion(node);
  for (Node* call : conversion) {
    region.nodes.push_back(call);
    for (const Use& use : call->uses()) {
      if (operation_of(*use.user) == "_assert_tensor_metadata") region.nodes.push_back(use.user);
    }
  }
  region.nodes.push_back(&node);
  if (!conversion.empty() && region.outputs().size() == 1) return region;
  return kHeavy.contains(operation_of(node)) ? Region{{&node}} : Region();
}

/// Whether two regions differ only in which nodes they read.
bool are_alike(const Region& a, const Region& b) {
  if (a.nodes.size() != b.nodes.size()) return false;
  const auto values_of = [](const Region& region) {
    std::vector<Node*> values = region.inputs();
    values.insert(values.end(), region.nodes.begin(), region.nodes.end());
    return values;
  };
  const std::vector<Node*> in_a = values_of(a);
  const std::vector<Node*> in_b = values_of(b);
  const auto match = [&](const Argument& x, const Argument& y) {
    if (x.node() == nullptr || y.node() == nullptr) return same_argument(x, y);
    return std::ranges::find(in_a, x.node()) - in_a.begin() ==
           std::ranges::find(in_b, y.node()) - in_b.begin();
  };
  return std::ranges::equal(a.nodes, b.nodes, [&](const Node* x, const Node* y) {
    return same_target(x->target(), y->target()) &&
           std::ranges::equal(x->args(), y->args(), match) &&
           std::ranges::equal(x->kwargs(), y->kwargs(), [&](const Keyword& k, const Keyword& l) {
             return k.name == l.name && match(k.value, l.value);
           });
  });
}

/// The plan, and then the views of what it gives.
std::unique_ptr<Executor> around(const std::shared_ptr<const Graph>& region,
                                 const plan::Specialization& special,
                                 std::function<void(Stack&)> plan) {
  Executor::Stage stage{.outputs = special.bases, .run = std::move(plan)};
  for (Node& node : region->nodes()) {
    if (node.opcode() == Opcode::Placeholder) stage.inputs.push_back(&node);
  }
  Executor::Schedule schedule = {std::move(stage)};
  schedule.insert(schedule.end(), special.views.begin(), special.views.end());
  return std::make_unique<Executor>(region, std::move(schedule));
}

}  // namespace

const char* find_obstacle(const Stack& inputs) {
  const auto is_usual = [](const c10::IValue& input) {
    return input.isTensor() ? suits_kernels(input.toTensor())
                            : input.isInt() || input.isDouble() || input.isBool();
  };
  if (at::globalContext().deterministicAlgorithms()) return "deterministic algorithms are on";
  if (is_watched() || torch::autograd::ForwardADLevel::try_get_by_idx(0) != nullptr)
    return "a mode, a transform or forward-mode AD must see each operator";
  return std::ranges::all_of(inputs, is_usual) ? nullptr : "an input is no plain tensor on the CPU";
}

RegionRunner::RegionRunner(Region region, Caches& caches)
    : inputs(region.inputs()),
      outputs(region.outputs()),
      region_(std::move(region)),
      caches_(caches),
      graph_(region_.extract(inputs, Arguments(outputs.begin(), outputs.end()))),
      executor_(graph_) {}

void RegionRunner::run(Stack& stack) const {
  try {
    stack = compute(stack);
  } catch (NodeError& error) {
    // The ids of the copy count its root, its inputs, and then the region's nodes.
    error.node_id = region_.nodes.at(error.node_id - 1 - inputs.size())->id();
    throw;
  }
}

Stack RegionRunner::compute(const Stack& values) const {
  const bool trains = needs_gradients(values);
  const char* obstacle = find_obstacle(values);
  if (obstacle == nullptr && trains) obstacle = find_training_obstacle(values);
  if (obstacle == nullptr && !trains && autocast_dtype()) obstacle = "autocast is on";
  obstacle_.store(obstacle, std::memory_order_relaxed);
  if (obstacle != nullptr) return executor_.run(values);
  if (trains) return compute_for_training(values);
  const PlanCache::Key key = open_inputs_.key(values);
  if (const auto entry = caches_.regions.find(key)) {
    std::optional<Stack> results = try_to_run(*entry, values);
    return results ? std::move(*results) : executor_.run(values);
  }
  if (const auto found = open_inputs_.find(caches_.regions, values, key)) {
    if (std::optional<Stack> results = try_to_run(*found->entry, values))
      return std::move(*results);
    Stack results = executor_.run(values);
    open_inputs_.settle(found->open, nullptr);  // Something varies that seemed not to.
    return results;
  }
  if (const auto open = open_inputs_.note_miss(values)) return run_and_compare(values, *open);
  // The capture has most likely seen the first layouts already.
  if (is_new_.exchange(false) || caches_.regions.is_due(key))
    return run_and_plan(values, caches_.regions, key);
  swap_last_run(nullptr);
  obstacle_ = "its sizes are new";
  constexpr int64_t kLarge = 1 << 17;
  const bool is_large =
      any_tensor_in(values, [](const at::Tensor& t) { return t.numel() >= kLarge; });
  return (is_large ? by_calls() : executor_).run(values);
}

Stack RegionRunner::compute_for_training(const Stack& values) const {
  PlanCache::Key key = open_inputs_.key(values);
  key.push_back(static_cast<int64_t>(autocast_dtype().value_or(at::kFloat)));
  for_each_tensor(values, [&](const at::Tensor& t) { key.push_back(t.requires_grad() ? 1 : 0); });
  if (const auto entry = caches_.regions.find(key)) {
    std::optional<Stack> results = try_to_run(*entry, values);
    return results ? std::move(*results) : executor_.run(values);
  }
  if (is_new_.exchange(false) || caches_.regions.is_due(key))
    return run_and_plan(values, caches_.regions, key);
  obstacle_ = "its sizes are new";
  return executor_.run(values);
}

Stack RegionRunner::run_call(const Stack& values) const {
  const PlanCache::Key key = open_inputs_.key(values);
  const auto entry = caches_.calls.find(key);
  if (!entry) return run_and_plan(values, caches_.calls, key);
  std::optional<Stack> results = try_to_run(*entry, values);
  return results ? std::move(*results) : executor_.run(values);
}

std::optional<Stack> RegionRunner::try_to_run(const PlanCache::Entry& entry,
                                              const Stack& values) const {
  try {
    if (entry.executor) return entry.executor->run(values);
  } catch (const NodeError& error) {
    // Such as an index out of range. The region is pure, so eager's kernels can say which call
    // fails first.
    raise_if_interrupt(dynamic_cast<const std::nested_exception&>(error).nested_ptr());
    obstacle_ = "a step of its plan has failed";
  }
  return std::nullopt;
}

const Executor& RegionRunner::by_calls() const {
  std::call_once(has_by_calls_, [&] {
    std::vector<std::shared_ptr<const RegionRunner>> kinds;
    std::vector<Region> heavy(graph_->id_limit());
    std::vector<bool> is_taken(graph_->id_limit());
    for (Node& node : graph_->nodes()) {
      heavy[node.id()] = heavy_region(node);
      for (const Node* member : heavy[node.id()].nodes) is_taken[member->id()] = true;
    }
    Executor::Schedule schedule;
    for (Node& node : graph_->nodes()) {
      if (node.opcode() != Opcode::Placeholder && !is_taken[node.id()])
        schedule.emplace_back(&node);
      const Region& region = heavy[node.id()];
      if (region.nodes.empty()) continue;
      auto kind = std::ranges::find_if(
          kinds, [&](auto& other) { return are_alike(other->region_, region); });
      if (kind == kinds.end())
        kind = kinds.insert(kind, std::make_shared<RegionRunner>(region, caches_));
      schedule.emplace_back(
          Executor::Stage{region.inputs(), {&node}, [runner = *kind, &node](Stack& stack) {
                            try {
                              stack = runner->run_call(stack);
                            } catch (NodeError& error) {
                              error.node_id = node.id();
                              throw;
                            }
                          }});
    }
    by_calls_ = std::make_unique<Executor>(graph_, std::move(schedule));
  });
  return *by_calls_;
}

Stack RegionRunner::run_observed(const Stack& values, plan::Observation& observation) const {
  Stack results = executor_.run(
      values, nullptr, [&](const Node& node, const Stack& made) { observation.note(node, made); });
  swap_last_run(std::make_shared<plan::Observation::Values>(observation.values()));
  return results;
}

std::shared_ptr<const plan::Observation::Values> RegionRunner::swap_last_run(
    std::shared_ptr<const plan::Observation::Values> run) const {
  const std::scoped_lock lock(mutex_);
  return std::exchange(last_run_, std::move(run));
}

Stack RegionRunner::run_and_plan(const Stack& values, PlanCache& cache,
                                 const PlanCache::Key& key) const {
  plan::Observation observation(*graph_, values);
  Stack results = run_observed(values, observation);
  cache.add(key, make_entry(std::move(observation), values));
  return results;
}

Stack RegionRunner::run_and_compare(const Stack& values, const OpenInputs::Choice& open) const {
  obstacle_ = "its sizes are new";
  const auto earlier = swap_last_run(nullptr);
  plan::Observation observation(*graph_, values, earlier.get());
  Stack results = run_observed(values, observation);
  // Another thread's call may have come between the two.
  if (!earlier || observation.open_inputs() != open) return results;
  const auto entry = make_entry(std::move(observation), values, open);
  if (open_inputs_.settle(open, entry->plan.get()))
    caches_.regions.add(open_inputs_.key(values, open), entry);
  return results;
}

std::shared_ptr<PlanCache::Entry> RegionRunner::make_entry(plan::Observation observation,
                                                           const Stack& values,
                                                           const OpenInputs::Choice& open) const {
  auto entry = std::make_shared<PlanCache::Entry>();
  try {
    const plan::Specialization special = std::move(observation).finish();
    if (needs_gradients(values)) {
      const auto plan = std::make_shared<TrainingPlan>(special);
      entry->executor = around(graph_, special, [plan](Stack& stack) { plan->run(stack); });
      entry->training = plan;
      return entry;
    }
    TORCH_CHECK(!special.writes_inputs, "it updates statistics, and needs no gradient");
    plan::Weights weights;
    weights.may_pack_inputs = caches_.freezes;
    const auto plan = std::make_shared<plan::Plan>(
        plan::make_plan(special.program, values, weights, {plan::StridePolicy::Exact, open}));
    TORCH_CHECK(plan->has_kernels(), "none of its calls suits a kernel");
    entry->executor =
        around(graph_, special, [plan](Stack& stack) { stack = run_plan(*plan, stack); });
    entry->plan = plan;
  } catch (const std::exception& error) {
    // The call has its results, and must not fail for want of a plan.
    raise_if_interrupt(std::current_exception());
    entry->obstacle = reason_of(error);
  }
  return entry;
}

std::string RegionRunner::describe() const {
  const char* obstacle = obstacle_;
  const auto entry = obstacle == nullptr ? latest() : nullptr;
  return c10::str(region_.nodes.front()->name().str(), " to ", region_.nodes.back()->name().str(),
                  ": ",
                  entry ? entry->describe()
                        : c10::str("no plan, since ", obstacle ? obstacle : "it had to make room"));
}

}  // namespace fxx
