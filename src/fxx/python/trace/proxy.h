// `fxx.Proxy` stands for a node's value, and adds a node for whatever is done to it.
#pragma once

#include "fxx/python/cpython/python.h"

namespace fxx {

/// Adds `Proxy` and `Attribute` to the extension module.
void define_proxy(py::module_& module);

bool is_proxy(py::handle object);
/// The first proxy in nested containers, or null.
py::handle find_proxy(py::handle tree);

py::object make_proxy(py::handle node, py::handle tracer);
py::object node_of(py::handle proxy);
py::object tracer_of(py::handle proxy);

/// Records a call of a function or tensor method of torch, through `__torch_function__` if the
/// class of `proxy` has its own.
py::object record_torch_call(py::handle proxy, py::handle function, const py::tuple& args,
                             const py::dict& kwargs);

}  // namespace fxx
