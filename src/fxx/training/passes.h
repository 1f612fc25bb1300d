// Cuts a joint graph into its two passes, and chooses what the first saves for the second.
#pragma once

#include "fxx/training/joint.h"

namespace fxx::training {

class Passes {
 public:
  explicit Passes(JointGraph joint);

  const JointGraph& joint() const { return joint_; }
  /// What the backward pass reads: inputs, the result, and other values of the forward pass.
  const std::vector<Node*>& saved() const { return saved_; }

  /// It takes the inputs and the seed, and gives the result, the updates, and the gradients.
  std::shared_ptr<Graph> both() const;
  /// It takes the inputs, and gives the result, the updates, and the other saved values.
  std::shared_ptr<Graph> forward() const;
  /// It takes the saved values and the seed, and gives the gradients of the `wanted` inputs.
  std::shared_ptr<Graph> backward(const std::vector<bool>& wanted) const;

 private:
  /// Of all that `results` need, down to the `inputs`. It `repeats` calls of the forward pass.
  std::shared_ptr<Graph> extract(const std::vector<Node*>& inputs, const Arguments& results,
                                 bool repeats = false) const;

  JointGraph joint_;
  std::vector<Node*> saved_;
};

}  // namespace fxx::training
