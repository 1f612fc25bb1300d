// A frozen program that is called through plans, one for each set of input sizes.
#pragma once

#include <list>
#include <mutex>

#include "fxx/passes/freeze.h"
#include "fxx/plan/plan.h"
#include "fxx/plan/weights.h"
#include "fxx/runtime/executor.h"

namespace fxx {

/// Any number of threads may use one at once.
class Lowered {
 public:
  explicit Lowered(Frozen frozen);

  /// The state in it is that of the present moment.
  Frozen frozen() const;
  /// One value for each input that is not state gives the leaves of the model's result, which
  /// share memory with nothing. It makes the program's updates itself.
  Stack run(const Stack& arguments) const;
  /// Makes the plan that a call with these sizes would make.
  void prepare(const Stack& arguments) const;
  /// The steps of the plan that was used last, or why there is none.
  std::string describe() const;

 private:
  struct Entry {
    std::vector<int64_t> key;
    std::shared_ptr<const plan::Plan> plan;
    std::string obstacle;  ///< If there is no plan.
  };

  std::shared_ptr<const plan::Plan> plan_for(const Stack& inputs) const;
  bool has_plan_for(const Stack& arguments) const;
  std::optional<std::string> find_misfit(const Stack& inputs, bool strides_matter) const;
  Stack compute(Stack inputs) const;
  Stack with_state(const Stack& arguments) const;

  const FlatProgram program_;
  const bool is_functional_;
  const bool changes_state_;
  const Executor executor_;
  const std::unique_ptr<const Lowered> special_case_;  ///< It serves the calls that it can.

  mutable std::mutex state_mutex_;  ///< Held through a call that changes the state.
  mutable std::vector<at::Tensor> state_;

  mutable std::mutex plans_mutex_;
  mutable std::list<Entry> plans_;  ///< The one used last comes first.
  mutable plan::Weights weights_;

  mutable std::mutex idle_mutex_;
  mutable std::list<plan::Workspace> idle_;
};

}  // namespace fxx
