// The plans of one functional program with shapes. State that it does not update is constant.
#pragma once

#include "fxx/plan/buffers.h"
#include "fxx/record/program.h"
#include "fxx/runtime/open_inputs.h"

namespace fxx {

/// Any number of threads may use one at once.
class FrozenPlans {
 public:
  /// `sibling` has the plans of another variant, and shares its packed weights.
  explicit FrozenPlans(Program program, const FrozenPlans* sibling = nullptr)
      : program_(std::move(program)),
        shared_(sibling != nullptr ? sibling->shared_ : std::make_shared<Shared>()) {}

  /// Takes over the weights that it can keep in packed form alone, and leaves fakes in their place.
  /// This comes before any other call.
  void adopt(std::span<at::Tensor> state) const { shared_->weights.pack_in_place(program_, state); }
  /// A copy of the weight for such a fake, and any other tensor as it is.
  at::Tensor unpacked(const at::Tensor& tensor) const { return shared_->weights.unpacked(tensor); }

  /// Null if the call cannot run on native kernels. It throws if the inputs do not fit the program.
  std::shared_ptr<const plan::Plan> find(const Stack& inputs) const;
  /// The results share no memory, but an update may be its input, already written to. A call
  /// without a plan runs on the `executor`.
  Stack run(Stack inputs, const Executor& executor) const;
  /// The steps of the plan that was used last, or why there is none.
  std::string describe() const;

 private:
  struct Shared {
    std::mutex planning_mutex;
    plan::Weights weights;
  };

  std::shared_ptr<PlanCache::Entry> make_entry(const Stack& inputs,
                                               const OpenInputs::Choice& open) const;

  const Program program_;
  const size_t state_count_ = program_.state_count();
  mutable PlanCache cache_;
  mutable OpenInputs open_inputs_{0};
  const std::shared_ptr<Shared> shared_;
};

/// Gives a tensor that something else holds, or shares its memory with, a copy in its place.
void unshare(c10::IValue& result);

}  // namespace fxx
