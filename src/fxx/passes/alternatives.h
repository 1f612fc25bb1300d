#pragma once

#include "fxx/passes/retrace.h"

namespace fxx {

/// The first of `variants`, with the others as its alternatives. They must have the same inputs but
/// for their new constants, and each gets those of all.
Retraced unite(std::vector<Retraced> variants);

/// The variant for calls with gradients off, with only those conditions that are left to a call.
/// `state` has a tensor for each input that is state.
Program for_inference(const Program& program, std::span<const at::Tensor> state);

}  // namespace fxx
