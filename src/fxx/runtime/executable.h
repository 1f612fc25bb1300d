// Runs a program, whichever front end has made it.
#pragma once

#include "fxx/interpreter/executor.h"
#include "fxx/record/program.h"

namespace fxx {

class FrozenPlans;
class RegionPlans;

/// Any number of threads may run one at once.
class Executable {
 public:
  enum class Kernels : uint8_t {
    Eager,  ///< The calls that eager made, so results and gradients are the same bit for bit.
    /// Planned and fused, wherever a call allows. The program must be functional and have shapes.
    /// State that it does not update is taken as constant, and results share no memory.
    Frozen,
    /// Planned and fused, in the pure regions of any graph from a `RealRecorder`. Only rounding
    /// tells the results from eager's.
    Regions,
    /// The same, where the user has promised that no pointer from earlier writes to a weight.
    FreezingRegions,
  };

  /// It runs the program itself, and none of its alternatives. A `sibling` runs another variant.
  explicit Executable(const Program& program, Kernels kernels = Kernels::Eager,
                      const Executable* sibling = nullptr);

  /// One value for each input gives one for each update, and then the model's results. It makes the
  /// updates that are in place, and leaves the others to whoever holds the state.
  Stack run(const Stack& inputs, Environment* environment = nullptr,
            Executor::Observer observer = nullptr) const;
  /// The same without any update.
  Stack compute(const Stack& inputs, Environment* environment = nullptr,
                Executor::Observer observer = nullptr) const;
  /// Likewise as a part of another run, so grad mode and autocast stay as the graph leaves them.
  Stack compute_within(const Stack& inputs, Environment* environment) const {
    return executor_.run(inputs, environment);
  }

  /// Each is null with any other kernels.
  const FrozenPlans* frozen_plans() const { return frozen_.get(); }
  const RegionPlans* region_plans() const { return regions_.get(); }

 private:
  std::shared_ptr<const FrozenPlans> frozen_;
  std::shared_ptr<const RegionPlans> regions_;
  Executor executor_;
  std::vector<Program::Update> updates_;
};

}  // namespace fxx
