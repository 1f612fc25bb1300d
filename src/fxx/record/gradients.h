// Operators that stand for autograd in a graph:
//
//   fxx.autograd_grad        `torch.autograd.grad`. It gives a gradient for each input that is
//   `used` fxx.lost_custom_backward `result`, which came from `inputs` through a function whose
//   backward
//                            is gone. Asking for a gradient through it raises
#pragma once

#include "fxx/ir/target.h"

namespace fxx {

/// The results of `fxx.autograd_grad` on fake tensors.
Stack fake_gradients(const Stack& arguments);

}  // namespace fxx
