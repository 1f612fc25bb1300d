#include "fxx/runtime/region_runner.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/forward_grad.h>

#include <bit>

#include "fxx/ir/interrupts.h"
#include "fxx/ir/words.h"
#include "fxx/passes/effects.h"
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

/// Convolutions are left out, since each would change the layout of its input and of its result.
bool is_heavy(const Node& node) {
  constexpr Words kHeavy("linear addmm scaled_dot_product_attention");
  return kHeavy.contains(operation_of(node)) && !node.uses().empty();
}

/// Whether two calls differ only in which nodes they read.
bool are_alike(const Node& a, const Node& b) {
  const auto position = [](const Node& call, const Argument& argument) {
    return std::ranges::find(call.inputs(), argument.node(), &Use::value) - call.inputs().begin();
  };
  const auto match = [&](const Argument& x, const Argument& y) {
    return x.node() && y.node() ? position(a, x) == position(b, y) : same_argument(x, y);
  };
  return same_target(a.target(), b.target()) && std::ranges::equal(a.args(), b.args(), match) &&
         std::ranges::equal(a.kwargs(), b.kwargs(), [&](const Keyword& x, const Keyword& y) {
           return x.name == y.name && match(x.value, y.value);
         });
}

bool has_kernels(const plan::Plan& plan) {
  return std::ranges::any_of(plan.steps, [](const plan::Step& step) {
    return !std::holds_alternative<plan::FallbackCall>(step.task);
  });
}

}  // namespace

RegionRunner::RegionRunner(Region region, Caches& caches)
    : inputs(inputs_of(region)),
      outputs(outputs_of(region)),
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
  const char* obstacle = find_obstacle(values);
  obstacle_.store(obstacle, std::memory_order_relaxed);
  if (obstacle != nullptr) return executor_.run(values);
  // The capture has most likely seen the first layouts already.
  if (std::optional<Stack> results = run_planned(values, caches_.regions, is_new_.exchange(false)))
    return std::move(*results);
  obstacle_ = "its sizes are new";
  constexpr int64_t kLarge = 1 << 17;
  const bool is_large =
      any_tensor_in(values, [](const at::Tensor& t) { return t.numel() >= kLarge; });
  return (is_large ? by_calls() : executor_).run(values);
}

std::optional<Stack> RegionRunner::run_planned(const Stack& values, PlanCache& cache,
                                               bool is_due) const {
  const PlanCache::Key key = layout_key(number_, values);
  const auto entry = cache.find(key);
  if (!entry)
    return is_due || cache.is_due(key) ? std::optional(run_and_plan(values, cache, key))
                                       : std::nullopt;
  try {
    if (entry->executor) return entry->executor->run(values);
  } catch (const NodeError& error) {
    // Such as an index out of range. The region is pure, so eager's kernels can say which call
    // fails first.
    raise_if_interrupt(dynamic_cast<const std::nested_exception&>(error).nested_ptr());
    obstacle_ = "a step of its plan has failed";
  }
  return executor_.run(values);
}

const Executor& RegionRunner::by_calls() const {
  std::call_once(has_by_calls_, [&] {
    std::vector<std::shared_ptr<const RegionRunner>> kinds;
    Executor::Schedule schedule;
    for (Node& node : graph_->nodes()) {
      if (!is_heavy(node)) {
        if (node.opcode() != Opcode::Placeholder) schedule.emplace_back(&node);
        continue;
      }
      auto kind = std::ranges::find_if(
          kinds, [&](auto& other) { return are_alike(*other->outputs[0], node); });
      if (kind == kinds.end())
        kind = kinds.insert(kind, std::make_shared<RegionRunner>(Region{{&node}}, caches_));
      schedule.emplace_back(Executor::Stage{
          inputs_of({{&node}}), {&node}, [runner = *kind, &node](Stack& stack) {
            try {
              stack = runner->run_planned(stack, runner->caches_.calls, /*is_due=*/true).value();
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

Stack RegionRunner::run_and_plan(const Stack& values, PlanCache& cache,
                                 const PlanCache::Key& key) const {
  plan::Observation observation(*graph_, values);
  Stack results = executor_.run(
      values, nullptr, [&](const Node& node, const Stack& made) { observation.note(node, made); });
  const auto entry = std::make_shared<PlanCache::Entry>();
  try {
    const plan::Specialization special = std::move(observation).finish();
    plan::Weights weights;
    const auto plan = std::make_shared<plan::Plan>(
        plan::make_plan(special.program, values, weights, plan::StridePolicy::Exact));
    TORCH_CHECK(has_kernels(*plan), "none of its calls suits a kernel");
    Executor::Stage stage{.outputs = special.bases,
                          .run = [plan](Stack& stack) { stack = run_plan(*plan, stack); }};
    for (Node& node : graph_->nodes()) {
      if (node.opcode() == Opcode::Placeholder) stage.inputs.push_back(&node);
    }
    Executor::Schedule schedule = {std::move(stage)};
    schedule.insert(schedule.end(), special.views.begin(), special.views.end());
    entry->executor = std::make_unique<Executor>(graph_, std::move(schedule));
    entry->plan = plan;
  } catch (const std::exception& error) {
    // The call has its results, and must not fail for want of a plan.
    raise_if_interrupt(std::current_exception());
    const auto* own = dynamic_cast<const c10::Error*>(&error);
    entry->obstacle = own != nullptr ? own->what_without_backtrace() : error.what();
  }
  cache.add(key, entry);
  return results;
}

std::string RegionRunner::describe() const {
  const char* obstacle = obstacle_;
  const auto entry = obstacle == nullptr ? caches_.regions.latest(number_) : nullptr;
  return c10::str(region_.nodes.front()->name().str(), " to ", region_.nodes.back()->name().str(),
                  ": ",
                  entry ? entry->describe()
                        : c10::str("no plan, since ", obstacle ? obstacle : "it had to make room"));
}

}  // namespace fxx
