// Bounds far above real use, past which fxx refuses rather than exhaust the stack or the memory.
#pragma once

#include <cstddef>

namespace fxx {

/// In one capture. Mostly it stops a loop that never ends.
constexpr size_t kMaxCapturedNodes = 1'000'000;
/// Symbolic numbers in one capture, with each part of an expression counted once.
constexpr size_t kMaxExpressions = 1'000'000;
/// Containers within one another, and containers in all, in one value.
constexpr int kMaxNesting = 1000;
constexpr size_t kMaxContainers = 1'000'000;

}  // namespace fxx
