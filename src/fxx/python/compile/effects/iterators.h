// Iterators that are still in use when a segment ends.
#pragma once

#include "fxx/python/cpython/python.h"

namespace fxx::compile {

bool is_known_iterator(py::handle object);

/// The function and the arguments that make another iterator with the same source and position.
/// They are tuples, constants and what the iterator itself holds.
std::pair<py::object, py::tuple> recipe_of_iterator(py::handle iterator);

}  // namespace fxx::compile
