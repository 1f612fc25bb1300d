// A graph without shapes, cut into *stretches*: runs of nodes that a CUDA graph can hold, and the
// runs between those. Unlike a region, a stretch may write to tensors and draw random numbers. All
// that it does on the host follows from the layouts of its inputs, and from the numbers among them.
#pragma once

#include "fxx/runtime/stretch_runner.h"

namespace fxx {

/// Any number of threads may use one at once.
class Stretches {
 public:
  /// `refused` has the operators that CUDA could not capture.
  explicit Stretches(const Program& program, const std::vector<const Operator*>& refused = {});

  /// For an executor of the program's graph, which must not outlive this.
  Executor::Schedule schedule() const;
  /// The results, if one CUDA graph stands ready to give them all.
  std::optional<Stack> replay(const Stack& inputs) const;
  /// How each stretch ran last.
  std::string describe() const;

 private:
  const Graph& graph_;
  std::vector<std::unique_ptr<const StretchRunner>> runners_;
};

}  // namespace fxx
