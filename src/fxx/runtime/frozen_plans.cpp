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
  const auto usual = [](const c10::SymInt& stride) { return typical(stride); };
  if (tensor.is_contiguous() && std::ranges::is_sorted(example.strides, std::greater(), usual))
    return tensor;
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
  if (const auto found = open_inputs_.find(cache_, inputs, key)) return found->entry->plan;
  const std::scoped_lock lock(shared_->planning_mutex);
  if (const auto found = cache_.find(key)) return found->plan;  // Another thread has made it.
  std::shared_ptr<PlanCache::Entry> entry;
  const std::optional<OpenInputs::Choice> open = open_inputs_.note_miss(inputs);
  if (open) entry = make_entry(inputs, *open);
  const bool is_open = open && open_inputs_.settle(*open, entry->plan.get());
  if (!is_open) entry = make_entry(inputs, {});
  if (cache_.add(is_open ? open_inputs_.key(inputs, *open) : key, entry)) shared_->weights.trim();
  return entry->plan;
}

std::shared_ptr<PlanCache::Entry> FrozenPlans::make_entry(const Stack& inputs,
                                                          const OpenInputs::Choice& open) const {
  auto entry = std::make_shared<PlanCache::Entry>();
  try {
    entry->plan = std::make_shared<plan::Plan>(
        plan::make_plan(program_, inputs, shared_->weights, {.open = open}));
  } catch (const c10::Error& error) {
    // Such as a failed check of the sizes, which the executor then reports with its source line.
    entry->obstacle = error.what_without_backtrace();
  }
  return entry;
}

Stack FrozenPlans::run(Stack inputs, const Executor& executor) const {
  // The graph has the casts of any autocast that it was exported under.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const std::shared_ptr<const plan::Plan> plan = find(inputs);
  const auto lay_out = [&](size_t i) {
    const TensorSpec* spec = program_.inputs[i].placeholder->value.tensor();
    if (i >= state_count_ && spec != nullptr && spec->format.is_strided())
      inputs[i] = laid_out_as(inputs[i].toTensor(), *spec);
  };
  if (plan) {
    for (const auto& [position, place] : plan->inputs) {
      if (!std::holds_alternative<plan::View>(place)) lay_out(position);
    }
  }
  for (size_t i = 0; !plan && i < inputs.size(); ++i) lay_out(i);
  for (size_t i = 0; !plan && i < state_count_; ++i) inputs[i] = unpacked(inputs[i].toTensor());
  Stack results = plan ? run_plan(*plan, inputs) : executor.run(inputs);
  std::vector<bool> is_written(results.size());
  for (size_t i = 0; plan && i < program_.updates.size(); ++i) {
    const auto [input, in_place] = program_.updates[i];
    is_written[i] = in_place && is_plain(results[i].toTensor()) &&
                    plan::same_view(results[i].toTensor(), inputs[input].toTensor());
    if (is_written[i]) results[i] = inputs[input];
  }
  inputs.clear();
  for (size_t i = 0; i < results.size(); ++i) {
    if (!is_written[i]) unshare(results[i]);
  }
  return results;
}

std::string FrozenPlans::describe() const {
  const auto latest = cache_.latest(0);
  return latest ? latest->describe() : "no plan until the first call";
}

}  // namespace fxx
