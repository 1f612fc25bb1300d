#pragma once

#include "fxx/passes/retrace.h"

namespace fxx {

bool has_writes(const Graph& graph);

/// Replaces each operator that writes by one that gives a new tensor. What was written to an input
/// becomes an update. An operator that has no such twin writes to a clone. The graph must have been
/// through `decompose`, so that schemas tell what writes.
Retraced functionalize(const FlatProgram& program, Host& language);

}  // namespace fxx
