// The attributes of a module that a graph names by dotted paths.
#pragma once

#include "fxx/passes/effects.h"
#include "fxx/python/cpython/python.h"
#include "fxx/python/objects/graph_object.h"

namespace fxx {

bool is_module(py::handle object);

/// The attribute at a dotted path, or null if there is none.
py::object find_attribute(py::handle root, std::string_view path);

/// Gives `target` what the graph reads or calls of `source`, under the same paths. Empty modules
/// stand in for the submodules on the way.
void copy_attributes(const Graph& graph, py::handle source, py::handle target);

/// Throws unless `root` has everything that the graph names.
void verify_attributes(const Graph& graph, py::handle root);

/// The effects of calls in a graph whose submodules are those of `root`, which may be None.
EffectAnalysis effects_in(py::object root);

}  // namespace fxx
