// All that the bindings see of the engine.
#pragma once

#include "fxx/python/cpython/python.h"

namespace fxx::compile {

/// Makes the class `fxx._C.Compiled`.
py::handle define_compiled();

/// For the node `run_python` of the graph that is running.
py::tuple call_opaque(size_t index, const py::tuple& tensors);

/// Makes a call for `strict=True`, which is being recorded. The stepper shows each call that the
/// program makes on the way, and one of C code that the engine has no rule for is refused.
py::object call_strictly(py::handle function, const py::tuple& args, const py::dict& kwargs);

}  // namespace fxx::compile
