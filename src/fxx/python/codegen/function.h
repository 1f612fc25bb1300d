// A graph as a Python function. It is assembled directly, and does what its source says.
#pragma once

#include "fxx/python/codegen/variables.h"

namespace fxx {

/// `forward(self, ...)`, with line numbers for the source that starts at `first_line` of `file`.
/// What it calls is added to `globals`, under names that no source can spell.
py::object assemble_function(const Variables& variables, const py::dict& globals,
                             const py::str& file, int first_line);

}  // namespace fxx
