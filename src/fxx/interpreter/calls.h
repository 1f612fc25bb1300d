// Calls the target of a node on boxed values.
#pragma once

#include <functional>

#include "fxx/ir/graph.h"

namespace fxx {

/// Several results come as a tuple, and none as None.
c10::IValue call_function(const Target& target, Stack arguments);

/// The value of a node that stands for a graph, for the builtins of control flow to call.
c10::IValue as_function(std::function<Stack(const Stack&)> function);

}  // namespace fxx
