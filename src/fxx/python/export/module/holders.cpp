#include "fxx/python/export/module/holders.h"

#include <array>

namespace fxx {
namespace {

const std::array<py::handle, 3>& shelf_names() {
  static const std::array names = {interned("_parameters"), interned("_buffers"),
                                   interned("_modules")};
  return names;
}

}  // namespace

py::dict attributes_of(py::handle module) {
  return own<py::dict>(PyObject_GenericGetDict(module.ptr(), nullptr));
}

py::dict member_dict(py::handle module, InputKind kind) {
  if (kind == InputKind::Constant) return attributes_of(module);
  return attributes_of(module)[shelf_names().at(static_cast<size_t>(kind))];
}

py::dict children_of(py::handle module) { return attributes_of(module)[shelf_names().back()]; }

py::object blank_module(py::handle type, py::handle training) {
  static const py::handle mode = interned("training");
  py::object module = own(PyBaseObject_Type.tp_new(as_type(type), py::tuple().ptr(), nullptr));
  const py::dict held = attributes_of(module);
  held[mode] = training;
  for (const py::handle key : shelf_names()) held[key] = py::dict();
  return module;
}

std::vector<py::object> fill(py::handle root, py::handle type, const Owners& owners,
                             const Program& program,
                             std::span<const PythonProgram::StateSlot> places,
                             const py::dict& tensors) {
  const py::object training = root.attr("training");
  std::vector<py::object> modules = {borrow(root)};
  for (const auto& [parent, name] : std::span(owners.entries()).subspan(1)) {
    modules.push_back(blank_module(type, training));
    children_of(modules[parent])[name] = modules.back();
  }
  for (size_t i = 0; i < places.size(); ++i) {
    const Program::Input& input = program.inputs[i];
    const py::handle owner = modules[places[i].owner];
    member_dict(owner, input.kind)[places[i].name] = tensors[places[i].path];
    if (input.kind == InputKind::Buffer && !input.persistent)
      owner.attr("_non_persistent_buffers_set").attr("add")(places[i].name);
  }
  return modules;
}

}  // namespace fxx
