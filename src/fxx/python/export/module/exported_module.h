// The `nn.Module` that runs a program. It holds the state under the model's own names, and each
// call reads it from there, so `load_state_dict`, optimizers and assignments all take effect.
#pragma once

#include "fxx/python/export/module/python_program.h"

namespace fxx {

/// Gives `root` the submodules, parameters, buffers and constants of the program.
void populate(const PythonProgram& program, py::handle root, const py::dict& tensors);

/// Checks the arguments, runs the graph without the GIL, and rebuilds the model's result.
py::object call_module(const PythonProgram& program, py::handle root, const py::tuple& args,
                       const py::dict& kwargs);

/// For a graph that Python runs, the two ends of a call: the checked leaves of the arguments, and
/// the model's result for the graph's results.
py::list flatten_arguments(const PythonProgram& program, py::handle root, const py::tuple& args,
                           const py::dict& kwargs);
py::object finish_call(const PythonProgram& program, py::handle root, const py::tuple& results);

/// The checked values of the program's inputs that are not state. `root` may be None.
Stack bind_inputs(const PythonProgram& program, py::handle root, const py::tuple& args,
                  const py::dict& kwargs);
/// The same for whichever variant the call needs, if the state is fixed.
Stack bind_arguments(const PythonProgram& program, const py::tuple& args, const py::dict& kwargs);
/// Runs `work` without the GIL. If a node fails, its own exception is raised with its place.
Stack execute(c10::function_ref<Stack()> work);

/// Runs the graph on one value for each of its inputs.
py::tuple call_graph(const PythonProgram& program, const py::tuple& inputs);

}  // namespace fxx
