// Operators that check what a graph took for granted about sizes that may vary:
//
//   fxx.expect(holds)    fxx.expect_rank(tensor, rank)    fxx.expect_count(tensors, count)
//   fxx.expect_same(tensor, other, same)
#pragma once

#include <stdexcept>

namespace fxx {

/// Nothing is wrong with the program, but it needs another graph for these inputs.
class FailedSpeculation : public std::runtime_error {
 public:
  FailedSpeculation() : std::runtime_error("this graph was captured for other sizes") {}
};

}  // namespace fxx
