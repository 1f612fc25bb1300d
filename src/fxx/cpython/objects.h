// The fields of CPython's objects that come and go with its versions.
#pragma once

#include <span>

#include "fxx/cpython/python.h"

namespace fxx {

/// The offsets of all that a function holds besides its code, its globals and its dict.
std::span<const Py_ssize_t> function_members();

/// A copy of one of the small ints that Python shares.
py::object copy_of_small_int(py::handle number);

}  // namespace fxx
