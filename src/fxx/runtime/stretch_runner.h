// Runs one stretch. When its layouts and numbers come a second time, it captures a CUDA graph after
// the run, and later calls replay that. So a capture never answers for a result or an error.
//
// An input that moves often is staged. One that moves once in a while, as a weight does when it is
// replaced, costs a new capture.
#pragma once

#include "fxx/runtime/region_plans.h"
#include "fxx/runtime/replay.h"

namespace fxx {

class Stretches;

/// Any number of threads may use one at once.
class StretchRunner {
 public:
  /// With an `obstacle`, it is never replayed.
  StretchRunner(const Program& whole, Region region, const char* obstacle,
                std::vector<const Operator*> refused);
  ~StretchRunner();

  void run(Stack& stack) const;
  /// Nothing unless a graph stands ready for these values.
  std::optional<Stack> replay(const Stack& values) const;
  /// How it ran last.
  std::string describe() const;

  const Excerpt excerpt;

 private:
  struct Pieces;
  /// Where an input was when no graph suited a call.
  struct History {
    const std::byte* address = nullptr;
    int64_t last_move = 0;  ///< Counted in calls.
    bool is_restless = false;
  };

  Stack compute(const Stack& values) const;
  const char* find_obstacle(const Stack& values) const;
  /// Whether its address is a part of the key, since a copy would be wrong or slow.
  bool is_pinned(size_t position, const at::Tensor& input) const;
  PlanCache::Key key_of(const Stack& values) const;
  std::vector<Replay::Use> note_addresses(const Stack& values) const;
  void capture(const Stack& values, const std::vector<Replay::Use>& uses,
               const PlanCache::Key& key) const;
  void cut_at(const Operator& op) const;

  const char* const lasting_obstacle_;
  const std::vector<const Operator*> refused_;
  const Program program_;
  const std::vector<bool> is_written_;  ///< For each input.
  const RegionPlans regions_;
  const Executor executor_;

  mutable PlanCache replays_;
  mutable std::atomic<int64_t> call_count_ = 0;
  mutable std::atomic<int64_t> replay_count_ = 0;
  mutable std::atomic<const char*> obstacle_ = "it has not run from the cache yet";
  mutable std::mutex mutex_;
  mutable std::vector<History> histories_;
  /// What takes its place once CUDA has refused one of its operators. It is set only once.
  mutable std::atomic<const Pieces*> pieces_ = nullptr;
};

}  // namespace fxx
