// Calls an operator through the dispatcher, where a recorder will see it.
#pragma once

#include <ATen/core/ivalue.h>

#include "fxx/ir/target.h"

namespace fxx {

/// `name` is like `aten::add.Tensor`. Several results come as a tuple, and none as None.
c10::IValue call_operator(std::string_view name, Stack arguments);

}  // namespace fxx
