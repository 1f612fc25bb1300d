// A recorder makes small objects that last between large tensors that do not. They pin the holes
// that the tensors leave, and glibc fits no aligned block into a hole of just its size. Each
// recorded step of training would thus add all its activations to the resident memory.
#pragma once

#include <ATen/core/Tensor.h>

namespace fxx {

/// For each tensor that is recorded in training. It gives the holes back to the system, but only at
/// a new peak, since those that are used again then cost page faults.
void trim_heap_after(const at::Tensor& result);
/// For memory that the next allocations may not fit into. Says whether it was enough to give back.
bool trim_heap_after_freeing(int64_t bytes);

}  // namespace fxx
