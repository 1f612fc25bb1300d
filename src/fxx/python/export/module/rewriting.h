// Programs that are made from others, or from files.
#pragma once

#include "fxx/archive/package.h"
#include "fxx/passes/freeze.h"
#include "fxx/python/export/module/python_program.h"

namespace fxx {

struct Rewritten {
  PythonProgram program;
  py::dict constants;  ///< By path, the tensors that the old program did not have.
};

/// Of `tensors`, which are by path, one for each input that is state.
std::vector<at::Tensor> state_in(const PythonProgram& program, const py::dict& tensors);
/// Whether a graph calls Python, which a file cannot.
bool calls_host(const Program& program);
/// The program with `edited` in the place of its graph. Nothing if that needs Python to run.
std::optional<PythonProgram> with_edits(const PythonProgram& program, const Graph& edited,
                                        const py::dict& tensors);
/// The same, or else the program with its own graph, recorded anew.
Rewritten retraced(const PythonProgram& program, const Graph* edited);
/// A functional program. `find(op)` gives None to keep an operator, True for its composite kernel,
/// or a function.
Rewritten decomposed(const PythonProgram& program, const py::dict& tensors, py::handle find);
Frozen frozen(const PythonProgram& program, const py::dict& tensors);

/// `signatures` has what `Signature::describe` gives: under None for the root, and otherwise under
/// the index of a preserved call.
PythonProgram unpack(const archive::Package& package, const py::dict& signatures);

}  // namespace fxx
