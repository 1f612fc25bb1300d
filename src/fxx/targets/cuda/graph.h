// CUDA graphs, on libtorch's own, which take care of the allocator and of the random generator.
//
// All graphs that are replayed on one stream share a *lane*: a stream to capture on, and a pool of
// memory. Nothing in that pool outlasts a replay, so they need only the memory of the largest.
#pragma once

#include <c10/util/FunctionRef.h>

#include <mutex>

#include "fxx/targets/cuda/driver.h"

namespace fxx::cuda {

/// libtorch's class needs CUDA's headers, so the host language provides it.
class Graph {
 public:
  /// Whether this thread may use one now.
  static inline bool (*is_available)() = [] { return false; };
  /// Also makes `stream` the current one. The graph shares its pool with the others of that stream.
  static inline std::unique_ptr<Graph> (*create)(Handle stream) = nullptr;

  virtual ~Graph() = default;
  virtual void begin_capture() = 0;
  virtual void end_capture() = 0;
  /// On the current stream.
  virtual void replay() = 0;

  /// What its kernels read, besides the tensors of the caller.
  std::vector<std::shared_ptr<const void>> dependencies;
};

class Lane {
 public:
  /// That of the current stream.
  static Lane& current();
  /// The graph that this thread is capturing on any lane, or null.
  static Graph* capturing();

  /// The kernels that `work` launches, none of which run now. If that throws, or does what a graph
  /// cannot hold, so does this, and CUDA stays fit for use.
  std::unique_ptr<Graph> capture(c10::function_ref<void()> work);

  /// For the time from filling a graph's inputs to copying its results.
  std::mutex mutex;

 private:
  Handle stream_ = nullptr;
};

}  // namespace fxx::cuda
