// Nested arguments between Python and the IR.
#pragma once

#include <c10/util/FunctionRef.h>

#include "fxx/python/objects/graph_object.h"

namespace fxx {

Argument to_argument(py::handle object);
/// These take a tuple and a dict, or None.
Arguments to_arguments(py::handle args);
Keywords to_keywords(py::handle kwargs);

/// Lists and dicts come out immutable, since a change to the copy would be lost.
py::object to_python(const Argument& argument, GraphObject& graph);
py::tuple to_python(const Arguments& args, GraphObject& graph);
py::object to_python(const Keywords& kwargs, GraphObject& graph);

using Leaf = c10::function_ref<py::object(py::handle)>;
enum class Mutability : uint8_t { Mutable, Immutable };
/// A tuple, list, dict or slice like `container` with `f` of each item or value. Null for anything
/// else.
py::object map_items(py::handle container, Leaf f, Mutability mutability);
/// The same through all levels, with `f` of each thing that is no container.
py::object map_leaves(py::handle tree, Leaf f, Mutability mutability = Mutability::Immutable);
/// The first thing in a tree for which `test` holds, or null.
py::handle find_leaf(py::handle tree, c10::function_ref<bool(py::handle)> test);

}  // namespace fxx
