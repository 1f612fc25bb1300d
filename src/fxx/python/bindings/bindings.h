#pragma once

#include "fxx/python/cpython/python.h"

namespace fxx {

void bind_node(py::module_& module);
void bind_graph(py::module_& module);
void bind_passes(py::module_& module);
void bind_codegen(py::module_& module);
void bind_tracing(py::module_& module);
void bind_program(py::module_& module);
void bind_archive(py::module_& module);
void bind_symbolic(py::module_& module);

}  // namespace fxx
