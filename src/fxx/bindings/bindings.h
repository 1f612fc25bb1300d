#pragma once

#include <memory>

#include "fxx/cpython/python.h"
#include "fxx/ir/graph.h"

namespace fxx {

void bind_graph(py::module_& module);
void bind_program(py::module_& module);
void bind_symbolic(py::module_& module);

/// A new `fxx.Graph` that shows `graph`.
py::object wrap_graph(std::shared_ptr<const Graph> graph);

}  // namespace fxx
