#include "fxx/runtime/executable.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include "fxx/record/modes.h"
#include "fxx/runtime/frozen_plans.h"
#include "fxx/runtime/region_plans.h"

namespace fxx {

Executable::Executable(const Program& program, Kernels kernels, const Executable* sibling)
    : frozen_(kernels == Kernels::Frozen ? std::make_shared<FrozenPlans>(
                                               program, sibling ? sibling->frozen_plans() : nullptr)
                                         : nullptr),
      regions_(kernels == Kernels::Regions || kernels == Kernels::FreezingRegions
                   ? std::make_shared<RegionPlans>(program, kernels == Kernels::FreezingRegions)
                   : nullptr),
      executor_(regions_ ? Executor(program.graph, regions_->schedule()) : Executor(program.graph)),
      updates_(program.updates) {}

Stack Executable::compute(const Stack& inputs, Environment* environment,
                          Executor::Observer observer) const {
  if (frozen_) return frozen_->run(inputs, executor_);
  // A failing node must not leave its thread inside a `no_grad` or autocast block of the graph.
  const auto restore = c10::make_scope_exit([modes = ModeStates()] { modes.restore(); });
  return executor_.run(inputs, environment, observer);
}

Stack Executable::run(const Stack& inputs, Environment* environment,
                      Executor::Observer observer) const {
  Stack results = compute(inputs, environment, observer);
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

}  // namespace fxx
