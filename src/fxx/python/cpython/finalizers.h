// Whether a program can tell when an object dies: by its `__del__`, by the `finally` blocks of a
// generator, or through a weak reference.
#pragma once

#include <c10/util/FunctionRef.h>

#include "fxx/python/cpython/python.h"

namespace fxx {

/// Says whether an object has no other owner than the one that refers to it.
using IsOwned = c10::function_ref<bool(py::handle)>;

/// Whether it can for an object, or for a part that would die with it.
bool dies_visibly(py::handle object, IsOwned is_owned);
bool has_part_that_dies_visibly(py::handle object, IsOwned is_owned);

}  // namespace fxx
