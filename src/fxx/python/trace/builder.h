// The methods of `Tracer` that run for every node. A subclass may override any of them, so each has
// two forms here: what the method does by default, and a call of whichever the tracer has.
#pragma once

#include "fxx/python/objects/graph_object.h"

namespace fxx {

struct NodeRequest {
  Opcode opcode;
  py::handle target;
  py::tuple args;
  py::dict kwargs;
  py::handle name = Py_None;
  py::handle type = Py_None;
};

py::object create_node(py::handle tracer, const NodeRequest& request);
py::object create_proxy(py::handle tracer, const NodeRequest& request);
py::object call_module(py::handle tracer, py::handle module, py::handle forward,
                       const py::tuple& args, const py::dict& kwargs);
/// Whether the program may get anything but the parameter, buffer or submodule that it reads.
bool may_replace_member(py::handle tracer, py::handle value);

/// Raises `fxx._tracing.errors.refusal(*why)`.
[[noreturn]] void refuse_trace(const py::tuple& why);

namespace defaults {

py::object create_node(py::handle tracer, const NodeRequest& request);
/// `factory` may be None.
py::object create_proxy(py::handle tracer, const NodeRequest& request, py::handle factory);
py::object create_arg(py::handle tracer, py::handle value);
py::object call_module(py::handle tracer, py::handle module, py::handle forward,
                       const py::tuple& args, const py::dict& kwargs);
bool is_leaf_module(py::handle module);

}  // namespace defaults
}  // namespace fxx
