#include "fxx/runtime/plan_cache.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "fxx/interpreter/input_check.h"
#include "fxx/plan/planner.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

constexpr size_t kMostPlans = 64;

/// Native kernels would hide their work from a recorder, a mode, a transform or a subclass.
bool is_watched(c10::ArrayRef<c10::IValue> arguments) {
  const c10::DispatchKeySet watchers(
      {kRecordKey, c10::DispatchKey::Tracer, c10::DispatchKey::FuncTorchDynamicLayerFrontMode});
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  return (keys.included_ - keys.excluded_).has_any(watchers) ||
         c10::impl::TorchDispatchModeTLS::any_modes_set() ||
         std::ranges::any_of(tensors_in(arguments),
                             [](auto& t) { return !is_plain(t) || is_fake(t); });
}

/// All that a plan takes for granted.
std::vector<int64_t> key_of(c10::ArrayRef<c10::IValue> values) {
  std::vector<int64_t> key = {static_cast<int64_t>(c10::get_default_dtype_as_scalartype())};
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

}  // namespace

std::shared_ptr<const plan::Plan> PlanCache::find(const Stack& inputs) const {
  const c10::ArrayRef arguments = c10::ArrayRef(inputs).slice(state_count_);
  if (is_watched(arguments)) return nullptr;
  std::vector<int64_t> key = key_of(program_.updates.empty() ? arguments : c10::ArrayRef(inputs));
  const std::scoped_lock lock(plans_mutex_);
  if (const auto found = std::ranges::find(plans_, key, &Entry::key); found != plans_.end()) {
    plans_.splice(plans_.begin(), plans_, found);
    return found->plan;
  }
  // A kernel trusts its sizes, so nothing reaches a plan unchecked.
  const std::optional<std::string> misfit = find_misfit(program_, 0, inputs, Strides::Any);
  TORCH_CHECK_VALUE(!misfit, misfit.value_or(""));
  Entry entry{std::move(key)};
  try {
    const c10::InferenceMode lasting_constants(false);
    const c10::NoGradGuard no_grad;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    entry.plan = std::make_shared<plan::Plan>(plan::make_plan(program_, inputs, weights_));
  } catch (const c10::Error& error) {
    // Such as a failed check of the sizes, which the executor then reports with its source line.
    entry.obstacle = error.what_without_backtrace();
  }
  plans_.push_front(std::move(entry));
  if (plans_.size() > kMostPlans) {
    plans_.pop_back();
    weights_.trim();
  }
  return plans_.front().plan;
}

Stack PlanCache::run(const plan::Plan& plan, const Stack& inputs) const {
  std::list<plan::Workspace> taken;
  if (const std::scoped_lock lock(idle_mutex_); !idle_.empty())
    taken.splice(taken.end(), idle_, idle_.begin());
  if (taken.empty()) taken.emplace_back();
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  Stack results = plan.run(inputs, taken.front());
  const std::scoped_lock lock(idle_mutex_);
  idle_.splice(idle_.begin(), taken);
  return results;
}

std::string PlanCache::describe() const {
  const std::scoped_lock lock(plans_mutex_);
  if (plans_.empty()) return "no plan until the first call";
  const Entry& latest = plans_.front();
  return latest.plan ? latest.plan->str() : "no plan for the latest sizes: " + latest.obstacle;
}

}  // namespace fxx
