// Operators of fxx's own, for what Python programs do to tensors and generators without the
// dispatcher, and for the checks of speculation.h. Two stand for autograd:
//
//   fxx.autograd_grad          `torch.autograd.grad`, with a gradient for each input that is `used`
//   fxx.lost_custom_backward   `result`, which came from `inputs` through a function whose backward
//                              is gone. Asking for a gradient through it raises
#pragma once

#include "fxx/ir/target.h"

namespace fxx {

/// The results of `fxx.autograd_grad` on fake tensors.
Stack fake_gradients(const Stack& arguments);

}  // namespace fxx
