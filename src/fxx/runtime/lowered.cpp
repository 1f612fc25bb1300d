#include "fxx/runtime/lowered.h"

#include <c10/core/GradMode.h>

#include "fxx/interpreter/conditions.h"
#include "fxx/interpreter/input_check.h"
#include "fxx/runtime/frozen_plans.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

bool is_differentiated(c10::ArrayRef<c10::IValue> arguments) {
  bool found = false;
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    found = found || tensor.key_set().has(c10::DispatchKey::FuncTorchGradWrapper) ||
            tensor._fw_grad(/*level=*/0).defined();
  });
  return found;
}

}  // namespace

Lowered::Lowered(Frozen frozen)
    : program_(std::move(frozen.program)),
      special_case_(frozen.special_case ? std::make_unique<Lowered>(*frozen.special_case)
                                        : nullptr),
      state_(std::move(frozen.state)) {
  using enum Executable::Kernels;
  for (size_t v = 0; v <= program_.alternatives.size(); ++v)
    executables_.emplace_back(variant_of(program_, v), frozen.is_optimized ? Frozen : Eager,
                              v > 0 ? &executables_.front() : nullptr);
  if (const FrozenPlans* plans = executables_[0].frozen_plans()) plans->adopt(state_);
}

Frozen Lowered::frozen() const {
  Frozen frozen{program_, state()};
  if (const FrozenPlans* plans = executables_[0].frozen_plans()) {
    for (at::Tensor& tensor : frozen.state) tensor = plans->unpacked(tensor);
  }
  return frozen;
}

std::vector<at::Tensor> Lowered::state() const {
  const std::scoped_lock lock(state_mutex_);
  return state_;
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

size_t Lowered::select(const Stack& arguments) const {
  const size_t index = select_variant(program_, arguments);
  latest_.store(index, std::memory_order_relaxed);
  return index;
}

void Lowered::prepare(const Stack& arguments) const {
  const std::scoped_lock lock(state_mutex_);
  if (special_case_) special_case_->prepare(arguments);
  if (const FrozenPlans* plans = executables_[select(arguments)].frozen_plans())
    plans->find(with_state(arguments));
}

bool Lowered::has_plan_for(const Stack& arguments) const {
  const Stack inputs = with_state(arguments);
  // A plan checks the sizes of any other tensor only as it runs.
  const auto is_plannable = [](const c10::IValue& argument) {
    return !argument.isTensor() || plan::is_plannable(argument.toTensor());
  };
  const size_t index = select(arguments);
  const Program& variant = variant_of(program_, index);
  return std::ranges::all_of(arguments, is_plannable) && !find_shared_update(variant, inputs) &&
         !find_misfit(variant, 0, inputs) && executables_[index].frozen_plans()->find(inputs);
}

Stack Lowered::run(const Stack& arguments) const {
  const size_t index = select(arguments);
  const std::vector<Program::Update>& updates = variant_of(program_, index).updates;
  const bool is_functional = executables_[index].frozen_plans() != nullptr;
  std::unique_lock lock(state_mutex_, std::defer_lock);
  if (!is_functional || !updates.empty()) lock.lock();
  const c10::NoGradGuard no_grad;
  TORCH_CHECK(!is_differentiated(arguments),
              "a lowered module has no derivatives, in forward mode or under torch.func. Use "
              "the model, or its exported program");
  if (special_case_ && special_case_->has_plan_for(arguments)) return special_case_->run(arguments);
  const Stack inputs = with_state(arguments);
  const std::optional<std::string> shared = find_shared_update(variant_of(program_, index), inputs);
  TORCH_CHECK_VALUE(!shared, shared.value_or(""));
  Stack results = executables_[index].run(inputs);
  for (size_t i = 0; i < updates.size(); ++i) {
    if (!updates[i].in_place) state_[updates[i].input] = results[i].toTensor();
  }
  results.erase(results.begin(), results.begin() + std::ssize(updates));
  if (!is_functional) std::ranges::for_each(results, unshare);
  return results;
}

std::string Lowered::describe() const {
  if (special_case_) return special_case_->describe();
  if (const FrozenPlans* plans = executables_[latest_].frozen_plans()) return plans->describe();
  return "no plan, since the graph depends on how its tensors lie in memory, or on autograd";
}

}  // namespace fxx
