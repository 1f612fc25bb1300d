// Dead-code and common-subexpression elimination.
#pragma once

#include "fxx/ir/graph.h"
#include "fxx/passes/effects.h"

namespace fxx {

/// Erases the nodes whose results nothing needs, except those for which `keep` holds. Says whether
/// there were any.
bool eliminate_dead_code(Graph& graph, c10::function_ref<bool(Node&)> keep);

/// Lets the first of several equal pure calls serve for all, unless `keep` holds for the later one.
/// Values that may be written to stay apart, as do calls in different blocks of grad mode or
/// autocast. Says whether anything changed.
bool eliminate_common_subexpressions(Graph& graph, EffectAnalysis& effects,
                                     c10::function_ref<bool(Node&)> keep);

enum class Merging : uint8_t {
  Allowed,
  Apart,
  Barrier,  ///< No call before it may serve for one after it.
};
/// The same for a caller that knows more about the nodes than their effects.
bool merge_equal_calls(Graph& graph, c10::function_ref<Merging(const Node&)> merging,
                       c10::function_ref<bool(Node&)> keep);

}  // namespace fxx
