#pragma once

#include <ATen/core/ivalue.h>

#include "fxx/ir/target.h"

namespace fxx {

/// Makes the fake results of a call by running PyTorch's own kernel for the meta device. This is
/// the last resort: many such kernels are slow Python, and the first imports sympy.
Stack run_meta_kernel(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

}  // namespace fxx
