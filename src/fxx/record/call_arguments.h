// Reading a boxed call with the help of its schema.
#pragma once

#include <ATen/core/function_schema.h>
#include <c10/util/FunctionRef.h>

#include "fxx/ir/argument.h"
#include "fxx/ir/target.h"

namespace fxx {

struct CallArguments {
  Arguments args;
  Keywords kwargs;
};

/// Spells a boxed call as a node does (see graph.h). `convert` gives the argument for a value.
CallArguments spell_call(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> values,
                         c10::function_ref<Argument(const c10::IValue&)> convert);

/// Calls `f` on each tensor that the call may write to.
void for_each_written(const Operator& op, c10::ArrayRef<c10::IValue> values,
                      c10::function_ref<void(const at::Tensor&)> f);

}  // namespace fxx
