#pragma once

#include "fxx/passes/effects.h"

namespace fxx {

/// Whether anything but the users of `assignment`, a call such as `iadd(a, b)`, could tell that it
/// changed `a` in place: the caller, the module's state, or a later reader of an alias.
bool is_write_observable(const Graph& graph, const Node& assignment, EffectAnalysis& effects);

}  // namespace fxx
