#include "fxx/runtime/frozen_plans.h"

#include <numeric>

#include "fxx/interpreter/input_check.h"
#include "fxx/plan/planner.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

PlanCache::Key key_of(c10::ArrayRef<c10::IValue> values) {
  PlanCache::Key key = {0, PlanCache::settings()};
  for (const c10::IValue& value : values) {
    if (value.isInt()) key.push_back(value.toInt());
    key.push_back(value.isTensor() ? value.toTensor().dim() : -1);
    if (!value.isTensor()) continue;
    const at::Tensor& tensor = value.toTensor();
    key.push_back(static_cast<int64_t>(tensor.scalar_type()));
    key.push_back(static_cast<int64_t>(tensor.device().type()));
    key.insert(key.end(), tensor.sizes().begin(), tensor.sizes().end());
  }
  return key;
}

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

std::shared_ptr<const plan::Plan> FrozenPlans::find(const Stack& inputs) const {
  const c10::ArrayRef arguments = c10::ArrayRef(inputs).slice(state_count_);
  if (is_watched() || any_tensor_in(arguments, [](auto& t) { return !is_plain(t) || is_fake(t); }))
    return nullptr;
  const PlanCache::Key key = key_of(program_.updates.empty() ? arguments : c10::ArrayRef(inputs));
  if (const auto found = cache_.find(key)) return found->plan;
  // A kernel trusts its sizes, so nothing reaches a plan unchecked.
  const std::optional<std::string> misfit = find_misfit(program_, 0, inputs, Strides::Any);
  TORCH_CHECK_VALUE(!misfit, misfit.value_or(""));
  const auto entry = std::make_shared<PlanCache::Entry>();
  const std::scoped_lock lock(planning_mutex_);
  if (const auto found = cache_.find(key)) return found->plan;  // Another thread has made it.
  try {
    entry->plan = std::make_shared<plan::Plan>(plan::make_plan(program_, inputs, weights_));
  } catch (const c10::Error& error) {
    // Such as a failed check of the sizes, which the executor then reports with its source line.
    entry->obstacle = error.what_without_backtrace();
  }
  if (cache_.add(key, entry)) weights_.trim();
  return entry->plan;
}

Stack FrozenPlans::run(Stack inputs, const Executor& executor) const {
  // The graph has the casts of any autocast that it was exported under.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const std::shared_ptr<const plan::Plan> plan = find(inputs);
  for (size_t i = state_count_; i < inputs.size(); ++i) {
    const TensorSpec* spec = program_.inputs[i].placeholder->value.tensor();
    if (spec != nullptr && spec->format.is_strided() &&
        !(plan && plan::is_plannable(inputs[i].toTensor())))
      inputs[i] = laid_out_as(inputs[i].toTensor(), *spec);
  }
  for (size_t i = 0; !plan && i < state_count_; ++i) inputs[i] = unpacked(inputs[i].toTensor());
  Stack results = plan ? run_plan(*plan, inputs) : executor.run(inputs);
  inputs.clear();
  std::ranges::for_each(results, unshare);
  return results;
}

std::string FrozenPlans::describe() const {
  const auto latest = cache_.latest(0);
  return latest ? latest->describe() : "no plan until the first call";
}

}  // namespace fxx
