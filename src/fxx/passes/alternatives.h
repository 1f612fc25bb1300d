#pragma once

#include "fxx/passes/retrace.h"

namespace fxx {

/// The first of `variants`, with the others as its alternatives. They must have the same inputs but
/// for their new constants, and each gets those of all.
Retraced unite(std::vector<Retraced> variants);

/// The variants for calls with gradients off, one for each way through the branches on sizes, with
/// only those conditions that are left to a call. `state` has a tensor for each input that is
/// state.
Program for_inference(const Program& program, std::span<const at::Tensor> state);

/// The first variant among those that leave the most sizes dynamic.
const Program& most_general(const Program& program);
/// Its dimensions, each with the least and the greatest value that any variant takes.
std::vector<Program::Dimension> served_dimensions(const Program& program);

}  // namespace fxx
