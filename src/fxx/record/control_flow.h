// Branches and loops that stay in a graph (see builtin.h). Each runs for real, unless a recorder is
// listening: then its functions are recorded once, as graphs of their own. Whatever those read from
// outside becomes an operand.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include "fxx/ir/target.h"

namespace fxx {

using Body = c10::function_ref<Stack(const Stack&)>;

/// The branches take no arguments.
Stack cond(const c10::IValue& predicate, Body then, Body otherwise);
Stack while_loop(Body condition, Body body, Stack carried);
/// Stacks the results of `body` on each row of `mapped`.
Stack map_rows(Body body, const Stack& mapped);

}  // namespace fxx
