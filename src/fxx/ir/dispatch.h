// Calls an operator through the dispatcher, where a recorder will see it.
#pragma once

#include <ATen/core/ivalue.h>

#include "fxx/ir/target.h"

namespace fxx {

/// `name` is like `aten::add.Tensor`.
inline c10::IValue call_operator(std::string_view name, Stack arguments) {
  return Operator::named(name).call(std::move(arguments));
}

}  // namespace fxx
