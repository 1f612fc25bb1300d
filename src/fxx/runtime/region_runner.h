// Runs one pure region. When the layouts of its inputs come again, it observes a run on eager's
// kernels, and later calls use a plan. That reads the weights where they lie, and makes new tensors
// with eager's strides. Any views of those remain calls of ATen.
//
// Layouts that are new get no plan, but a model repeats its layers. So each heavy call is then a
// region of its own, and the first layer's run makes the plans for all the others.
#pragma once

#include <atomic>

#include "fxx/ir/regions.h"
#include "fxx/runtime/plan_cache.h"

namespace fxx {

/// Any number of threads may use one at once.
class RegionRunner {
 public:
  /// What the regions of one graph share.
  struct Caches {
    PlanCache regions;
    PlanCache calls;
    std::atomic<int64_t> runner_count = 0;
  };

  RegionRunner(Region region, Caches& caches);

  /// Replaces the values of the `inputs` by those of the `outputs`.
  void run(Stack& stack) const;
  /// How it ran last.
  std::string describe() const;

  const std::vector<Node*> inputs;
  const std::vector<Node*> outputs;

 private:
  Stack compute(const Stack& values) const;
  /// Nothing if there is no plan yet, and these layouts are not due for one.
  std::optional<Stack> run_planned(const Stack& values, PlanCache& cache, bool is_due) const;
  Stack run_and_plan(const Stack& values, PlanCache& cache, const PlanCache::Key& key) const;
  const Executor& by_calls() const;

  const Region region_;
  Caches& caches_;
  const int64_t number_ = caches_.runner_count++;
  const std::shared_ptr<const Graph> graph_;
  const Executor executor_;
  mutable std::once_flag has_by_calls_;
  mutable std::unique_ptr<const Executor> by_calls_;
  mutable std::atomic<bool> is_new_ = true;
  mutable std::atomic<const char*> obstacle_ = "it has not run from the cache yet";
};

}  // namespace fxx
