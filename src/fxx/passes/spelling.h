// Tells when two calls are one operation in different spellings.
#pragma once

#include <optional>

#include "fxx/ir/graph.h"

namespace fxx {

/// The name of the ATen operator that a call comes to: `matmul` for `a @ b`, `torch.matmul`,
/// `a.matmul` and `aten.matmul.default`. Empty if there is none, or if its arguments differ.
std::string_view canonical_operation(const Node& node);

/// The value that a call gives to each parameter of `op`, with defaults filled in. Nothing if the
/// call does not fit.
std::optional<Arguments> bind_to_schema(const Node& node, const Operator& op);

}  // namespace fxx
