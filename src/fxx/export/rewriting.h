// Programs that are made from others, or from files.
#pragma once

#include "fxx/archive/package.h"
#include "fxx/export/program.h"
#include "fxx/passes/freeze.h"

namespace fxx {

struct Rewritten {
  Program program;
  py::dict constants;  ///< By path, the tensors that the old program did not have.
};

/// Of `tensors`, which are by path, one for each input that is state.
std::vector<at::Tensor> state_in(const Program& program, const py::dict& tensors);
/// Whether a graph calls Python, which a file cannot.
bool calls_host(const FlatProgram& program);
/// The program with `edited` in the place of its graph, or else with its own, recorded anew.
Rewritten retraced(const Program& program, const Graph* edited);
/// A functional program. `find(op)` gives None to keep an operator, True for its composite kernel,
/// or a function.
Rewritten decomposed(const Program& program, const py::dict& tensors, py::handle find);
Frozen frozen(const Program& program, const py::dict& tensors);

/// `signatures` has what `Signature::describe` gives: under None for the root, and otherwise under
/// the index of a preserved call.
Program unpack(const archive::Package& package, const py::dict& signatures);

}  // namespace fxx
