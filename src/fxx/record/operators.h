// Operators of fxx's own, for what Python programs do to tensors and generators without the
// dispatcher. Some check what a graph took for granted about sizes that may vary:
//
//   fxx.expect(holds)    fxx.expect_rank(tensor, rank)    fxx.expect_count(tensors, count)
//   fxx.expect_same(tensor, other, same)
//
// Two stand for autograd:
//
//   fxx.autograd_grad          `torch.autograd.grad`, with a gradient for each input that is `used`
//   fxx.lost_custom_backward   `result`, which came from `inputs` through a function whose backward
//                              is gone. Asking for a gradient through it raises
#pragma once

#include <stdexcept>

#include "fxx/ir/target.h"

namespace fxx {

/// The results of `fxx.autograd_grad` on fake tensors.
Stack fake_gradients(const Stack& arguments);

/// Nothing is wrong with the program, but it needs another graph for these inputs.
class FailedSpeculation : public std::runtime_error {
 public:
  FailedSpeculation() : std::runtime_error("this graph was captured for other sizes") {}
};

}  // namespace fxx
