// Plans by the sizes that they were made for, within a limit of bytes.
#pragma once

#include <c10/util/hash.h>

#include <list>
#include <mutex>

#include "fxx/interpreter/executor.h"
#include "fxx/plan/plan.h"

namespace fxx {

class TrainingPlan;

/// Why a plan could not be made.
std::string reason_of(const std::exception& error);

/// Whether a recorder, a mode or a transform would miss the work of native kernels.
bool is_watched();

/// In a workspace that no other call is using. All plans share those, so a model of many graphs
/// needs the memory of the largest and not of them all.
Stack run_plan(const plan::Plan& plan, const Stack& inputs,
               c10::function_ref<void()> release_inputs = nullptr);

/// Any number of threads may use one at once.
class PlanCache {
 public:
  /// All that a plan takes for granted. Its first number tells the graphs of one cache apart.
  using Key = std::vector<int64_t>;
  struct Entry {
    /// The steps, or why there are none.
    std::string describe() const;

    std::shared_ptr<const plan::Plan> plan;
    std::shared_ptr<const TrainingPlan> training;  ///< In its place, if gradients are needed.
    std::string obstacle;                          ///< If there is no plan.
    std::unique_ptr<const Executor> executor;      ///< Of a region: the plan, and then the views.
  };

  PlanCache() = default;
  PlanCache(const PlanCache&) = delete;
  PlanCache& operator=(const PlanCache&) = delete;
  /// Also frees the idle workspaces, which may have grown for its plans.
  ~PlanCache();

  /// The global settings that plans depend on, as a number for a key.
  static int64_t settings();

  std::shared_ptr<const Entry> find(const Key& key);
  /// The entry of one graph that was used last.
  std::shared_ptr<const Entry> latest(int64_t graph) const;
  /// Counts a call that found no entry, and says whether its sizes come often enough to pay for
  /// one.
  bool is_due(const Key& key);
  /// Says whether others had to go.
  bool add(const Key& key, std::shared_ptr<const Entry> entry);

 private:
  struct Slot {
    Key key;
    std::shared_ptr<const Entry> entry;
    size_t bytes;
    bool was_found = false;
  };

  mutable std::mutex mutex_;
  std::list<Slot> slots_;  ///< The one used last comes first.
  std::unordered_map<Key, std::list<Slot>::iterator, c10::hash<Key>> by_key_;
  size_t bytes_ = 0;
  std::unordered_map<size_t, int> misses_;  ///< By the hash of a key.
  int misses_to_plan_ = 2;
};

}  // namespace fxx
