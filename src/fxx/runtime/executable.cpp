#include "fxx/runtime/executable.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <numeric>

#include "fxx/record/modes.h"
#include "fxx/runtime/plan_cache.h"
#include "fxx/shape/symbolic.h"

namespace fxx {
namespace {

/// The graph takes views where the layout of the example allowed them.
at::Tensor laid_out_as(const at::Tensor& tensor, const TensorSpec& example) {
  plan::Dims order(example.sizes.size());
  std::iota(order.begin(), order.end(), 0);
  plan::Dims inverse = order;
  std::ranges::sort(order, std::greater(),
                    [&](int64_t d) { return std::pair(typical(example.strides[d]), -d); });
  std::ranges::sort(inverse, {}, [&](int64_t d) { return order[d]; });
  return tensor.permute(order).contiguous().permute(inverse);
}

}  // namespace

void unshare(c10::IValue& result) {
  if (!result.isTensor() || !result.toTensor().defined()) return;
  const at::Tensor& tensor = result.toTensor();
  if (tensor.use_count() > 1 || (tensor.has_storage() && !tensor.storage().unique()))
    result = tensor.clone();
}

Executable::Executable(const Program& program, Kernels kernels)
    : executor_(program.graph),
      updates_(program.updates),
      plans_(kernels == Kernels::Fused ? std::make_shared<PlanCache>(program) : nullptr) {}

Stack Executable::compute(const Stack& inputs, Environment* environment) const {
  if (plans_) return run_fused(inputs);
  // A failing node must not leave its thread inside a `no_grad` or autocast block of the graph.
  const auto restore = c10::make_scope_exit([modes = ModeStates()] { modes.restore(); });
  return executor_.run(inputs, environment);
}

Stack Executable::run(const Stack& inputs, Environment* environment) const {
  Stack results = compute(inputs, environment);
  for (size_t i = 0; i < updates_.size(); ++i) {
    if (!updates_[i].in_place) continue;
    const at::Tensor& target = inputs[updates_[i].input].toTensor();
    // The model can only have written to such a tensor under `no_grad`.
    const c10::AutoGradMode mode(c10::GradMode::is_enabled() &&
                                 !(target.requires_grad() && target.is_leaf()));
    target.copy_(results[i].toTensor());
  }
  return results;
}

Stack Executable::run_fused(Stack inputs) const {
  // The graph has the casts of any autocast that it was exported under.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Program& program = plans_->program();
  const std::shared_ptr<const plan::Plan> plan = plans_->find(inputs);
  for (size_t i = program.state_count(); i < inputs.size(); ++i) {
    const TensorSpec* spec = program.inputs[i].placeholder->value.tensor();
    if (spec != nullptr && !(plan && plan::is_plannable(inputs[i].toTensor())))
      inputs[i] = laid_out_as(inputs[i].toTensor(), *spec);
  }
  Stack results = plan ? plans_->run(*plan, inputs) : executor_.run(inputs);
  inputs.clear();
  std::ranges::for_each(results, unshare);
  return results;
}

}  // namespace fxx
