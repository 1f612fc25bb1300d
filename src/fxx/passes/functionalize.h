#pragma once

#include "fxx/passes/decompose.h"

namespace fxx {

/// Decomposes, and replaces each operator that writes by one that gives a new tensor. What was
/// written to an input becomes an update. An operator that has no such twin writes to a clone.
/// The result rejects layouts for which its writes would go elsewhere.
Retraced make_functional(const FlatProgram& program, DecompositionTable& table, Host& language);

}  // namespace fxx
