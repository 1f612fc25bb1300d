#pragma once

#include "fxx/plan/buffers.h"
#include "fxx/plan/plan.h"
#include "fxx/record/program.h"

namespace fxx::plan {

/// The plan of a functional program for the sizes and numbers of `inputs`, one for each of its
/// own. State that it does not update is taken as constant, and no other tensor is read.
/// Throws if the program would fail for these sizes.
Plan make_plan(const Program& program, const Stack& inputs, Weights& weights);

}  // namespace fxx::plan
