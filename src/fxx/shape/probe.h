// Works out the results of a call with symbolic sizes by making it with static ones.
//
// The call is tried at the example, and again with each symbol larger and smaller. A size that
// never moves is taken to be constant, one that moves with a size of an argument to be that, and
// any other gets a symbol of its own. These are guesses, so the graph must check them. In return
// every operator that works with static sizes works with dynamic ones, and none needs a second
// rule.
#pragma once

#include <ATen/core/ivalue.h>

#include "fxx/ir/target.h"
#include "fxx/ir/value.h"
#include "fxx/shape/expr.h"

namespace fxx {

using StaticInference = c10::function_ref<Stack(c10::ArrayRef<c10::IValue>)>;

/// `known` has the sizes of the first tensors among the results. With any, it takes one try.
Stack probe(const Operator& op, c10::ArrayRef<c10::IValue> arguments,
            const std::shared_ptr<ExprPool>& pool, StaticInference infer,
            c10::ArrayRef<Sizes> known = {});

}  // namespace fxx
