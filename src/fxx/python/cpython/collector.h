#pragma once

namespace fxx {

/// Holds off the cycle collector during work that allocates much and leaves little garbage. The
/// collector belongs to the process, so it resumes when the last pause of any thread ends.
class CollectorPause {
 public:
  CollectorPause();
  CollectorPause(const CollectorPause&) = delete;
  CollectorPause& operator=(const CollectorPause&) = delete;
  ~CollectorPause();

  /// For the child of a fork, where the pauses of other threads would never end.
  static void forget_other_threads();
};

}  // namespace fxx
