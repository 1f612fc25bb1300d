// A frozen program with the state that it owns.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include "fxx/passes/freeze.h"
#include "fxx/runtime/executable.h"

namespace fxx {

/// Any number of threads may use one at once.
class Lowered {
 public:
  explicit Lowered(Frozen frozen);

  /// The state in it is that of the present moment.
  Frozen frozen() const;
  /// The same without unpacking. A weight that is only held packed is a fake tensor.
  std::vector<at::Tensor> state() const;
  const Program& program() const { return program_; }
  /// One value for each input that is not state gives the leaves of the model's result, which
  /// share memory with nothing. It makes the program's updates itself.
  Stack run(const Stack& arguments) const;
  /// Makes the plan that a call with these sizes would make.
  void prepare(const Stack& arguments) const;
  /// The steps of the plan that was used last, or why there is none.
  std::string describe() const;

 private:
  bool has_plan_for(const Stack& arguments) const;
  Stack with_state(const Stack& arguments) const;
  /// The variant for a call, which counts as the latest from now on.
  size_t select(const Stack& arguments) const;

  const Program program_;
  std::deque<Executable> executables_;  ///< One for each variant.
  mutable std::atomic<size_t> latest_ = 0;
  const std::unique_ptr<const Lowered> special_case_;  ///< It serves the calls that it can.

  mutable std::mutex state_mutex_;  ///< Held through a call that changes the state.
  mutable std::vector<at::Tensor> state_;
};

}  // namespace fxx
