#pragma once

#include <span>

#include "fxx/python/cpython/python.h"

namespace fxx {

/// What a `functools.lru_cache` holds for a call, or null. Its contents, order and counts stay as
/// they are. `keywords` names the last of the values, or is null.
py::object peek_lru_cache(py::handle function, std::span<PyObject* const> values,
                          py::handle keywords);

}  // namespace fxx
