// The plans of a graph that has no shapes and no constants, as `compile` captures it.
//
// Each pure region runs on eager's kernels until its input layouts come again. That run is
// observed, and later ones use a plan. A plan reads the weights where they lie, and makes new
// tensors with eager's strides. Any views of those, and all barriers, remain calls of ATen.
#pragma once

#include <atomic>

#include "fxx/plan/partition.h"
#include "fxx/runtime/plan_cache.h"

namespace fxx {

/// Any number of threads may use one at once.
class RegionPlans {
 public:
  explicit RegionPlans(const Program& program);

  /// For an executor of the program's graph, which must not outlive this.
  Executor::Schedule schedule() const;
  /// How each region ran last, and why each barrier is one. One line for each step.
  std::string describe() const;

 private:
  class Runner {
   public:
    Runner(const Region& region, int64_t number, PlanCache& cache);

    void run(Stack& stack) const;
    std::string describe() const;

    std::vector<Node*> inputs;
    std::vector<Node*> outputs;

   private:
    Stack compute(const Stack& values) const;
    Stack run_and_plan(const Stack& values, const PlanCache::Key& key) const;

    const Region& region_;
    int64_t number_;
    PlanCache& cache_;
    std::shared_ptr<const Graph> graph_;
    Executor executor_;
    mutable std::atomic<bool> is_new_ = true;
    mutable std::atomic<const char*> obstacle_ = "it has not run from the cache yet";
  };

  std::vector<plan::Part> parts_;
  PlanCache cache_;
  std::vector<std::unique_ptr<const Runner>> runners_;  ///< For each part, or null.
};

}  // namespace fxx
