#pragma once

#include "fxx/ir/target.h"

namespace fxx::plan {

/// What a plan calls in the place of `op` when it does not know the sizes. For attention, that is a
/// twin which makes a task on each call, so the keys can have any length.
const Operator* for_any_sizes(const Operator* op);

}  // namespace fxx::plan
