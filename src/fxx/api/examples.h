// The inputs of a capture: their names, and the sizes that vary. Mistakes throw `Error`.
#pragma once

#include "fxx/fxx.h"
#include "fxx/record/program.h"
#include "fxx/shape/expr.h"

namespace fxx {

/// Checks that each has a tensor, and gives each a name that Python can use as a parameter.
void complete(std::vector<Example>& examples);

/// The sizes of `example`, with a symbol for each `Dim`. New ones are added to `dimensions`.
Sizes declare_sizes(const Example& example, const std::shared_ptr<ExprPool>& pool,
                    std::vector<Program::Dimension>& dimensions);

/// Refuses a dimension that the program has fixed.
void require_varying(std::span<const Program::Dimension> dimensions);

}  // namespace fxx
