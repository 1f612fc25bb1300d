#include "fxx/plan/lowered.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <numeric>

#include "fxx/plan/planner.h"
#include "fxx/runtime/input_check.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/symbolic.h"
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

bool is_differentiated(c10::ArrayRef<c10::IValue> arguments) {
  bool found = false;
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    found = found || tensor.key_set().has(c10::DispatchKey::FuncTorchGradWrapper) ||
            tensor._fw_grad(/*level=*/0).defined();
  });
  return found;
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

void unshare(c10::IValue& result) {
  if (!result.isTensor() || !result.toTensor().defined()) return;
  const at::Tensor& tensor = result.toTensor();
  if (tensor.use_count() > 1 || (tensor.has_storage() && !tensor.storage().unique()))
    result = tensor.clone();
}

}  // namespace

Lowered::Lowered(Frozen frozen)
    : program_(std::move(frozen.program)),
      is_functional_(frozen.is_optimized),
      changes_state_(!is_functional_ || !program_.updates.empty()),
      executor_(program_.graph),
      special_case_(frozen.special_case ? std::make_unique<Lowered>(*frozen.special_case)
                                        : nullptr),
      state_(std::move(frozen.state)) {}

Frozen Lowered::frozen() const {
  const std::scoped_lock lock(state_mutex_);
  return {program_, state_};
}

Stack Lowered::with_state(const Stack& arguments) const {
  TORCH_CHECK_TYPE(state_.size() + arguments.size() == program_.inputs.size(), "the program takes ",
                   program_.inputs.size() - state_.size(), " inputs, but got ", arguments.size());
  Stack inputs;
  inputs.reserve(program_.inputs.size());
  inputs.insert(inputs.end(), state_.begin(), state_.end());
  inputs.insert(inputs.end(), arguments.begin(), arguments.end());
  return inputs;
}

std::optional<std::string> Lowered::find_misfit(const Stack& inputs, bool strides_matter) const {
  InputCheck check(program_.dimensions, strides_matter);
  for (size_t i = 0; i < inputs.size(); ++i)
    check.observe(inputs[i], program_.inputs[i].placeholder->value, program_.inputs[i].path);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const FlatProgram::Input& input = program_.inputs[i];
    const TensorSpec* spec = input.placeholder->value.tensor();
    if (spec == nullptr || input.fixed) continue;
    TORCH_CHECK_TYPE(inputs[i].isTensor(), "the argument '", input.path, "' must be a tensor");
    if (const InputCheck::Mismatch reason = check.mismatch(inputs[i].toTensor(), *spec))
      return c10::str("the argument '", input.path, "' ", *reason);
  }
  return std::nullopt;
}

std::shared_ptr<const plan::Plan> Lowered::plan_for(const Stack& inputs) const {
  std::vector<int64_t> key =
      key_of(c10::ArrayRef(inputs).slice(changes_state_ ? 0 : state_.size()));
  const std::scoped_lock lock(plans_mutex_);
  if (const auto found = std::ranges::find(plans_, key, &Entry::key); found != plans_.end()) {
    plans_.splice(plans_.begin(), plans_, found);
    return found->plan;
  }
  // A kernel trusts its sizes, so nothing reaches a plan unchecked.
  const std::optional<std::string> misfit = find_misfit(inputs, /*strides_matter=*/false);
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

void Lowered::prepare(const Stack& arguments) const {
  const std::scoped_lock lock(state_mutex_);
  if (special_case_) special_case_->prepare(arguments);
  if (is_functional_ && !is_watched(arguments)) plan_for(with_state(arguments));
}

bool Lowered::has_plan_for(const Stack& arguments) const {
  const Stack inputs = with_state(arguments);
  // A plan checks the sizes of any other tensor only as it runs.
  const auto is_plannable = [](const c10::IValue& argument) {
    return !argument.isTensor() || plan::is_plannable(argument.toTensor());
  };
  return std::ranges::all_of(arguments, is_plannable) && !is_watched(arguments) &&
         !find_shared_update(program_, inputs) &&
         !find_misfit(inputs, program_.sensitivity.strides) && plan_for(inputs);
}

Stack Lowered::compute(Stack inputs) const {
  if (!is_functional_) return executor_.run(inputs);
  // The graph has the casts of any autocast that it was exported under.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const std::shared_ptr<const plan::Plan> plan =
      is_watched(c10::ArrayRef(inputs).slice(state_.size())) ? nullptr : plan_for(inputs);
  for (size_t i = state_.size(); i < inputs.size(); ++i) {
    const TensorSpec* spec = program_.inputs[i].placeholder->value.tensor();
    if (spec != nullptr && !(plan && plan::is_plannable(inputs[i].toTensor())))
      inputs[i] = laid_out_as(inputs[i].toTensor(), *spec);
  }
  if (!plan) return executor_.run(inputs);

  std::list<plan::Workspace> taken;
  if (const std::scoped_lock lock(idle_mutex_); !idle_.empty())
    taken.splice(taken.end(), idle_, idle_.begin());
  if (taken.empty()) taken.emplace_back();
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  Stack results = plan->run(inputs, taken.front());
  const std::scoped_lock lock(idle_mutex_);
  idle_.splice(idle_.begin(), taken);
  return results;
}

Stack Lowered::run(const Stack& arguments) const {
  std::unique_lock lock(state_mutex_, std::defer_lock);
  if (changes_state_) lock.lock();
  const c10::NoGradGuard no_grad;
  TORCH_CHECK(!is_differentiated(arguments),
              "a lowered module has no derivatives, in forward mode or under torch.func. Use "
              "the model, or its exported program");
  if (special_case_ && special_case_->has_plan_for(arguments)) return special_case_->run(arguments);
  const Stack inputs = with_state(arguments);
  const std::optional<std::string> shared = find_shared_update(program_, inputs);
  TORCH_CHECK_VALUE(!shared, shared.value_or(""));
  Stack results = compute(inputs);
  // Where the graph writes, the state must share its memory as the model's does.
  const size_t kept = is_functional_ ? 0 : program_.updates.size();
  std::ranges::for_each(std::span(results).subspan(kept), unshare);
  for (size_t i = 0; i < program_.updates.size(); ++i) {
    const auto [input, in_place] = program_.updates[i];
    if (in_place) {
      inputs[input].toTensor().copy_(results[i].toTensor());
    } else {
      state_[input] = results[i].toTensor();
    }
  }
  results.erase(results.begin(), results.begin() + std::ssize(program_.updates));
  return results;
}

std::string Lowered::describe() const {
  if (special_case_) return special_case_->describe();
  if (!is_functional_)
    return "no plan, since the graph depends on how its tensors lie in memory, or on autograd";
  const std::scoped_lock lock(plans_mutex_);
  if (plans_.empty()) return "no plan until the first call";
  const Entry& latest = plans_.front();
  return latest.plan ? latest.plan->str() : "no plan for the latest sizes: " + latest.obstacle;
}

}  // namespace fxx
