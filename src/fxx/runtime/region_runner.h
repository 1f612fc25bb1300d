// Runs one pure region. When the layouts of its inputs come again, it observes a run on eager's
// kernels, and later calls use a plan. That reads the weights where they lie, and makes new tensors
// with eager's strides. Any views of those remain calls of ATen.
//
// Other layouts that are new get no plan, unless one leaves their inputs open. But a model repeats
// its layers. So each heavy call is then a region of its own, and the first layer's run makes the
// plans for all the others.
#pragma once

#include <atomic>

#include "fxx/ir/regions.h"
#include "fxx/plan/observation.h"
#include "fxx/runtime/open_inputs.h"

namespace fxx {

/// What keeps a call with these inputs on eager's kernels, if anything does.
const char* find_obstacle(const Stack& inputs);

/// Any number of threads may use one at once.
class RegionRunner {
 public:
  /// What the regions of one graph share.
  struct Caches {
    bool freezes;  ///< Whether plans may keep packed copies of inputs.
    PlanCache regions;
    PlanCache calls;
    std::atomic<int64_t> runner_count = 0;
  };

  RegionRunner(Region region, Caches& caches);

  /// Replaces the values of the `inputs` by those of the `outputs`.
  void run(Stack& stack) const;
  /// How it ran last.
  std::string describe() const;
  std::shared_ptr<const PlanCache::Entry> latest() const { return caches_.regions.latest(number_); }

  const std::vector<Node*> inputs;
  const std::vector<Node*> outputs;

 private:
  Stack compute(const Stack& values) const;
  Stack compute_for_training(const Stack& values) const;
  /// For a region that is one heavy call. It makes a plan at once.
  Stack run_call(const Stack& values) const;
  /// Nothing if a step has failed.
  std::optional<Stack> try_to_run(const PlanCache::Entry& entry, const Stack& values) const;
  Stack run_observed(const Stack& values, plan::Observation& observation) const;
  std::shared_ptr<PlanCache::Entry> make_entry(plan::Observation observation, const Stack& values,
                                               const OpenInputs::Choice& open = {}) const;
  Stack run_and_plan(const Stack& values, PlanCache& cache, const PlanCache::Key& key) const;
  /// It takes two runs in a row to plan for open inputs.
  Stack run_and_compare(const Stack& values, const OpenInputs::Choice& open) const;
  std::shared_ptr<const plan::Observation::Values> swap_last_run(
      std::shared_ptr<const plan::Observation::Values> run) const;
  const Executor& by_calls() const;

  const Region region_;
  Caches& caches_;
  const int64_t number_ = caches_.runner_count++;
  const std::shared_ptr<const Graph> graph_;
  const Executor executor_;
  mutable OpenInputs open_inputs_{number_};
  mutable std::mutex mutex_;
  /// The last call that found no plan, if it was observed.
  mutable std::shared_ptr<const plan::Observation::Values> last_run_;
  mutable std::once_flag has_by_calls_;
  mutable std::unique_ptr<const Executor> by_calls_;
  mutable std::atomic<bool> is_new_ = true;
  mutable std::atomic<const char*> obstacle_ = "it has not run from the cache yet";
};

}  // namespace fxx
