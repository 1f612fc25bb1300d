// A node's `meta["custom"]`, and what `fx.traceback` has been told.
#pragma once

#include "fxx/ir/origin.h"
#include "fxx/python/cpython/python.h"

namespace fxx {

/// They keep a copy of the dict, and must be destroyed with the GIL held.
std::shared_ptr<const Annotations> to_annotations(py::handle custom);
/// A new dict.
py::object to_python(const Annotations& annotations);

/// Those of the `annotate` blocks that are open, or null. It gives `earlier` if they are still
/// those.
std::shared_ptr<const Annotations> current_annotations(
    const std::shared_ptr<const Annotations>& earlier);
/// Whether `preserve_node_meta` is on.
bool preserves_node_meta();

}  // namespace fxx
