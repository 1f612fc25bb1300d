// What a file must know of the values that share memory with a program's state.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/flat_hash_map.h>

#include <span>

#include "fxx/record/program.h"

namespace fxx::archive {

using NodeSet = ska::flat_hash_set<const Node*>;

/// The inputs whose storage the graph addresses itself, as `as_strided` does. It may read beyond
/// their elements.
NodeSet addressed_inputs(const Graph& graph);

/// Whether the program may fail or differ on an input with other strides.
bool depends_on_strides(const Program& program);

// Where a model rebinds a buffer, PyTorch copies the new value into the old tensor.

/// The results that such a copy would write over.
NodeSet overwritten_results(const Program& program);
/// Refuses a program whose later calls would differ for it.
void require_copies_suffice(const Program& program, std::span<const at::Tensor> state);

}  // namespace fxx::archive
