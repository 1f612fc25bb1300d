#pragma once

#include "fxx/passes/effects.h"

namespace fxx {

/// Lets the first of several equal pure calls serve for all, unless `keep` holds for the later one.
/// Values that may be written to stay apart, as do calls in different blocks of grad mode or
/// autocast. Says whether anything changed.
bool eliminate_common_subexpressions(Graph& graph, EffectAnalysis& effects,
                                     c10::function_ref<bool(Node&)> keep);

}  // namespace fxx
