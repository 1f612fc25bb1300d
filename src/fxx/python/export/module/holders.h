// Modules that hold a program's state under the model's own names.
#pragma once

#include "fxx/python/export/module/python_program.h"

namespace fxx {

py::dict attributes_of(py::handle module);
/// The dict in which a module keeps state of a kind.
py::dict member_dict(py::handle module, InputKind kind);
py::dict children_of(py::handle module);

/// An empty module of a subclass of `Holder`.
py::object blank_module(py::handle type, py::handle training);

/// Gives `root` a blank submodule for each of `owners`, and puts the tensors in their places. It
/// returns all those modules.
std::vector<py::object> fill(py::handle root, py::handle type, const Owners& owners,
                             const Program& program,
                             std::span<const PythonProgram::StateSlot> places,
                             const py::dict& tensors);

}  // namespace fxx
