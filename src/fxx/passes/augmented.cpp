#include "fxx/passes/augmented.h"

namespace fxx {

bool is_write_observable(const Graph& graph, const Node& assignment, EffectAnalysis& effects) {
  const uint32_t position = graph.position(assignment);
  const auto observable = [&](const Node& alias) {
    // An earlier assignment that stayed in place was observable, and this one writes to its result.
    if (is_outer(alias) || same_target(alias.target(), assignment.target())) return true;
    // NOLINTNEXTLINE(readability-use-anyofallof): a Chain is no standard range.
    for (const Use& use : alias.uses()) {
      if (graph.position(*use.user) > position) return true;
    }
    return false;
  };
  return effects.any_alias(written_by(assignment), observable, &assignment);
}

}  // namespace fxx
