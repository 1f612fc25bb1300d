#pragma once

#include "fxx/plan/buffers.h"
#include "fxx/plan/plan.h"
#include "fxx/record/program.h"

namespace fxx::plan {

/// How the inputs and the results of a plan lie in memory.
enum class StridePolicy : uint8_t {
  Dense,  ///< With their dimensions in the recorded order. A result may be any tensor of the plan.
  Exact,  ///< With the recorded strides. Each result is a new tensor.
};

struct Options {
  StridePolicy strides = StridePolicy::Dense;
  /// The plan holds for any sizes of these inputs, by position. They stay boxed, as does each value
  /// whose sizes the others do not decide.
  std::vector<bool> open;
  /// A buffer of more bytes is allocated for just as long as it is needed.
  size_t largest_in_arena = std::numeric_limits<size_t>::max();
};

/// The plan of a functional program for the sizes and numbers of `inputs`, one for each of its
/// own. State that it does not update is taken as constant, and no other tensor is read.
/// Throws if the program would fail for these sizes.
Plan make_plan(const Program& program, const Stack& inputs, Weights& weights,
               const Options& options = {});

}  // namespace fxx::plan
