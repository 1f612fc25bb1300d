// Runs one chain of pointwise writes as a loop over each set of tensors that it connects.
#pragma once

#include <atomic>

#include "fxx/interpreter/executor.h"
#include "fxx/plan/update_chains.h"

namespace fxx {

/// Any number of threads may use one at once.
class UpdateRunner {
 public:
  explicit UpdateRunner(Region chain);

  /// Replaces the values of the `inputs` by those of the `outputs`.
  void run(Stack& stack) const;
  /// How it ran last.
  std::string describe() const;

  const std::vector<Node*> inputs;
  const std::vector<Node*> outputs;

 private:
  struct Loop {
    plan::UpdateLoop code;
    std::vector<size_t> slots;  ///< For each operand, among the inputs and then the numbers.
    size_t lead;                ///< The slot of a tensor that it writes to.
  };

  const char* find_misfit(const Stack& values) const;
  static void run_loop(const Loop& loop, const Stack& values);

  const Region chain_;
  const Executor executor_;
  std::unique_ptr<const Executor> numbers_;
  std::vector<Loop> loops_;
  std::vector<size_t> output_slots_;
  std::vector<bool> is_written_;  ///< For each input.
  mutable std::atomic<const char*> obstacle_ = "it has not run from the cache yet";
};

}  // namespace fxx
