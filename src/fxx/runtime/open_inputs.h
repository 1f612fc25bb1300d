// A decoding step has a longer cache on each call, and yet does nearly all its work on tensors
// whose sizes stay. One plan serves all such calls, if it leaves the inputs that grow open.
#pragma once

#include <atomic>

#include "fxx/runtime/plan_cache.h"

namespace fxx {

/// Learns which inputs of one graph to leave open. Any number of threads may use it at once.
class OpenInputs {
 public:
  /// By position.
  using Choice = std::vector<bool>;

  explicit OpenInputs(int64_t graph) : graph_(graph) {}

  /// The layouts of the tensors and the values of the numbers, except for the `open` ones.
  PlanCache::Key key(const Stack& inputs, const Choice& open = {}) const;

  struct Found {
    Choice open;
    std::shared_ptr<const PlanCache::Entry> entry;
  };
  /// A plan that has been made for some choice. Nothing for sizes that keep coming, since
  /// those are better off with their own. `exact` is a key that has all sizes.
  std::optional<Found> find(PlanCache& cache, const Stack& inputs, const PlanCache::Key& exact);

  /// Notes a call that found no plan. Gives the inputs that differ from the last such call's,
  /// unless it is no use to try them.
  std::optional<Choice> note_miss(const Stack& inputs);
  /// Says whether to keep what has been planned for a choice. Null stands for a failure.
  bool settle(const Choice& open, const plan::Plan* plan);

 private:
  const int64_t graph_;
  std::atomic<bool> has_choices_ = false;
  std::mutex mutex_;
  std::vector<Choice> good_;
  std::vector<Choice> bad_;
  std::vector<size_t> missed_;  ///< A hash for each input.
  size_t last_call_ = 0;        ///< Likewise for its key.
  int repeats_ = 0;
  Choice last_choice_;
  int trend_ = 0;
  int tries_left_ = 32;
};

}  // namespace fxx
