#pragma once

#include <c10/util/SmallVector.h>

#include "fxx/cpython/python.h"

namespace fxx::compile {

/// Numbers the objects that one cached call finds or makes. The callee has 0, and its arguments
/// follow.
using Reg = uint32_t;

/// A register holds null for something that is missing.
using Registers = c10::SmallVector<py::object, 32>;

}  // namespace fxx::compile
