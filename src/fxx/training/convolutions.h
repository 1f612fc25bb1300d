// The gradients of a convolution, as products and windows for the kernels of the forward pass.
#pragma once

#include "fxx/ir/target.h"

namespace fxx::training {

/// The fused formula of `aten::convolution_backward`.
Stack convolution_backward(const Stack& arguments);

}  // namespace fxx::training
