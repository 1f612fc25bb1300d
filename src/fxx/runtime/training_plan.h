// A region whose inputs need gradients, for one set of layouts. Its groups run as differentiable
// plans, and what lies between them as calls of ATen, which autograd follows as ever.
#pragma once

#include "fxx/plan/observation.h"
#include "fxx/runtime/differentiable.h"

namespace fxx {

class TrainingPlan {
 public:
  explicit TrainingPlan(const plan::Specialization& special);

  /// Replaces the inputs by the bases. It writes to no input unless all else has succeeded.
  void run(Stack& stack) const;
  std::string describe() const;
  void collect_joint_graphs(std::vector<std::shared_ptr<Graph>>& graphs) const;
  /// About what it holds.
  size_t bytes() const { return bytes_; }

 private:
  std::vector<std::shared_ptr<const DifferentiablePlan>> groups_;
  std::unique_ptr<const Executor> executor_;
  size_t bytes_;
};

/// What keeps a call that needs gradients on eager's kernels, besides what would keep any call
/// there.
const char* find_training_obstacle(const Stack& inputs);

}  // namespace fxx
