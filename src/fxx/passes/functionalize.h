#pragma once

#include <span>

#include "fxx/passes/decompose.h"

namespace fxx {

/// Decomposes, and replaces each operator that writes by one that gives a new tensor. What was
/// written to an input becomes an update. An operator that has no such twin writes to a clone.
/// The result rejects layouts for which its writes would go elsewhere. `state` has the tensors of
/// the program's state, and tells which of them share their memory.
Retraced make_functional(const Program& program, std::span<const at::Tensor> state,
                         DecompositionTable& table, Host& language);

}  // namespace fxx
