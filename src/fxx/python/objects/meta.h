#pragma once

#include "fxx/ir/graph.h"
#include "fxx/python/cpython/python.h"

namespace fxx {

/// What a node's `meta` holds until someone changes it: whatever its capture knew.
py::dict initial_meta(const Node& node);

/// An `nn_module_stack`, in the form of torch.fx or of torch.export, whichever made the calls.
py::dict module_stack(const ModuleCall* innermost);

}  // namespace fxx
