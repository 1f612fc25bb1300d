// One group of calls as a planned forward pass, and a planned backward pass under one autograd
// node.
#pragma once

#include <map>
#include <mutex>

#include "fxx/runtime/plan_cache.h"
#include "fxx/training/passes.h"

namespace fxx {

/// It is for one set of layouts, `requires_grad` flags and autocast state. Any number of threads
/// may use it at once.
class DifferentiablePlan : public std::enable_shared_from_this<DifferentiablePlan> {
 public:
  /// Each input that a call would write to, and then its new value.
  using Updates = c10::List<at::Tensor>;

  /// As `record_joint` takes them.
  DifferentiablePlan(std::shared_ptr<const Graph> graph, std::vector<bool> in_place);

  /// The first call makes the plans. If there can be none, it and all others run on eager's
  /// kernels.
  at::Tensor run(Stack inputs, const Updates& updates) const;
  std::string describe() const;
  /// Null unless it has a backward pass.
  std::shared_ptr<Graph> joint_graph() const;

 private:
  class Backward;

  void prepare(const Stack& inputs) const;
  at::Tensor run_eagerly(Stack inputs, const Updates& updates) const;
  const plan::Plan& backward_for(const std::vector<bool>& wanted, const Stack& inputs) const;

  const std::shared_ptr<const Graph> graph_;
  const std::vector<bool> in_place_;
  const Executor executor_;
  const std::optional<c10::ScalarType> autocast_;

  mutable std::mutex mutex_;
  mutable bool is_prepared_ = false;
  mutable std::string obstacle_ = "it has not run yet";
  mutable std::optional<training::Passes> passes_;
  mutable std::optional<plan::Plan> forward_;
  mutable std::map<std::vector<bool>, plan::Plan>
      backwards_;  ///< By the inputs that want a gradient.
};

/// Whether a tensor is as plain as kernels need it.
bool suits_kernels(const at::Tensor& tensor);
/// The dtype of the CPU's autocast, if that is on.
std::optional<c10::ScalarType> autocast_dtype();

}  // namespace fxx
