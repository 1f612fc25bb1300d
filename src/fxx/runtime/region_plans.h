// The plans of a graph that has no shapes and no constants, as `compile` captures it. Its pure
// regions get plans, and the barriers between them remain calls of ATen.
#pragma once

#include "fxx/plan/partition.h"
#include "fxx/runtime/journal.h"
#include "fxx/runtime/region_runner.h"
#include "fxx/runtime/update_runner.h"

namespace fxx {

/// Any number of threads may use one at once.
class RegionPlans {
 public:
  RegionPlans(const Program& program, bool freezes);

  /// For an executor of the program's graph, which must not outlive this.
  Executor::Schedule schedule() const;
  /// How each region ran last, and why each barrier is one. One line for each step.
  std::string describe() const;
  /// Of the plan that each region has used last.
  std::vector<std::shared_ptr<Graph>> joint_graphs() const;

  const Journal journal;

 private:
  std::vector<plan::Part> parts_;
  RegionRunner::Caches caches_;
  std::vector<std::unique_ptr<const RegionRunner>> runners_;   ///< For each part, or null.
  std::vector<std::unique_ptr<const UpdateRunner>> updaters_;  ///< Likewise.
};

}  // namespace fxx
