// The plans of one functional program with shapes. State that it does not update is constant.
#pragma once

#include "fxx/plan/buffers.h"
#include "fxx/record/program.h"
#include "fxx/runtime/open_inputs.h"

namespace fxx {

/// Any number of threads may use one at once.
class FrozenPlans {
 public:
  explicit FrozenPlans(Program program) : program_(std::move(program)) {}

  /// Takes over the weights that it can keep in packed form alone, and leaves fakes in their place.
  /// This comes before any other call.
  void adopt(std::span<at::Tensor> state) const { weights_.pack_in_place(program_, state); }
  /// A copy of the weight for such a fake, and any other tensor as it is.
  at::Tensor unpacked(const at::Tensor& tensor) const { return weights_.unpacked(tensor); }

  /// Null if the call cannot run on native kernels. It throws if the inputs do not fit the program.
  std::shared_ptr<const plan::Plan> find(const Stack& inputs) const;
  /// The results share no memory, but an update may be its input, already written to. A call
  /// without a plan runs on the `executor`.
  Stack run(Stack inputs, const Executor& executor) const;
  /// The steps of the plan that was used last, or why there is none.
  std::string describe() const;

 private:
  std::shared_ptr<PlanCache::Entry> make_entry(const Stack& inputs,
                                               const OpenInputs::Choice& open) const;

  const Program program_;
  const size_t state_count_ = program_.state_count();
  mutable PlanCache cache_;
  mutable OpenInputs open_inputs_{0};
  mutable std::mutex planning_mutex_;
  mutable plan::Weights weights_;
};

/// Gives a tensor that something else holds, or shares its memory with, a copy in its place.
void unshare(c10::IValue& result);

}  // namespace fxx
