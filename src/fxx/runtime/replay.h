// One CUDA graph, with the way in for its inputs and the way out for its results.
//
// A graph has fixed addresses. It uses most inputs where they lie, so weights stay live. The others
// are *staged*: each call copies them into its pool. Results are copied out of the pool at once, so
// no later call can overwrite them.
#pragma once

#include "fxx/interpreter/executor.h"
#include "fxx/plan/layout.h"
#include "fxx/targets/cuda/graph.h"

namespace fxx {

/// Null for anything but a tensor with elements on a GPU.
const std::byte* gpu_address(const c10::IValue& value);

/// Any number of threads may use one at once.
class Replay {
 public:
  struct Use {
    bool is_written = false;
    bool is_staged = false;
  };

  /// Captures a run on the current stream, and leaves the inputs as they are.
  Replay(const Executor& executor, const Stack& inputs, const std::vector<Use>& uses);

  /// For inputs with the layouts of the capture: whether they lie where the graph expects them.
  bool finds(const Stack& inputs) const;
  /// Whether the graph would write to memory of which it reads a staged copy.
  bool misses_a_write(const Stack& inputs) const;
  /// On the stream of the capture. If it fails, it has changed nothing.
  Stack run(const Stack& inputs) const;

 private:
  struct Input {
    size_t position;
    const std::byte* address;
    size_t bytes;
    int64_t writes = 0;  ///< As its version counts them.
  };
  /// A step in making the results. The values are the inputs, and then one for each step.
  struct Step {
    enum class Kind : uint8_t {
      Constant,  ///< A number, or a tensor on the CPU.
      Copy,      ///< Of memory in the pool.
      View,      ///< Of the `source`.
      Alias,     ///< Likewise, but autograd does not know.
    };

    Kind kind;
    plan::Layout layout;
    int64_t offset = 0;  ///< From that of the source, if there is one.
    size_t source = 0;
    const void* memory = nullptr;
    size_t bytes = 0;
    c10::IValue constant;
  };

  c10::IValue stand_in_for(size_t position, const c10::IValue& input, Use use);
  /// The position of a result among the `values`, to which it adds what is needed.
  size_t add_result(const c10::IValue& result, Stack& values);
  static c10::IValue make(const Step& step, const Stack& values);

  cuda::Lane& lane_ = cuda::Lane::current();
  std::unique_ptr<cuda::Graph> graph_;
  std::vector<Input> read_, written_, staged_;
  std::vector<Step> steps_;
  std::vector<size_t> results_;
};

}  // namespace fxx
