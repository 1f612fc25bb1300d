#pragma once

#include "fxx/passes/effects.h"
#include "fxx/python/cpython/python.h"

namespace fxx {

/// The effects of calls in a graph whose submodules are those of `root`, which may be None.
EffectAnalysis effects_in(py::object root);

}  // namespace fxx
