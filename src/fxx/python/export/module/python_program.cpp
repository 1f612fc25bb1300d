#include "fxx/python/export/module/python_program.h"

#include <array>
#include <unordered_set>

#include "fxx/interpreter/conditions.h"

namespace fxx {
namespace {

std::string_view parent_of(std::string_view path) {
  const size_t dot = path.rfind('.');
  return path.substr(0, dot == std::string_view::npos ? 0 : dot);
}

py::str last_part(std::string_view path) { return path.substr(path.rfind('.') + 1); }

const std::array<py::handle, 3>& shelf_names() {
  static const std::array names = {interned("_parameters"), interned("_buffers"),
                                   interned("_modules")};
  return names;
}

}  // namespace

size_t Owners::add(const std::string& path) {
  if (const auto known = indices_.find(path); known != indices_.end()) return known->second;
  const Nesting nesting;
  entries_.push_back({add_holder(path), last_part(path)});
  return indices_[path] = entries_.size() - 1;
}

size_t Owners::add_holder(const std::string& path) { return add(std::string(parent_of(path))); }

std::vector<PythonProgram::StateSlot> PythonProgram::place_state(Owners& modules) const {
  std::vector<StateSlot> places;
  for (const Program::Input& input : std::span(flat.inputs).first(flat.state_count()))
    places.push_back({py::str(input.path), modules.add_holder(input.path), last_part(input.path)});
  return places;
}

void PythonProgram::set_flat(Program program) {
  flat = std::move(program);
  lazy_executables.assign(1 + flat.alternatives.size(), nullptr);
  // In the model's order, which is that of its `state_dict()`.
  std::unordered_set<std::string_view> holders;
  for (const Program::Input& input : std::span(flat.inputs).first(flat.state_count()))
    holders.insert(parent_of(input.path));
  owners = {};
  for (const std::string& path : flat.modules) {
    if (holders.contains(path)) owners.add(path);
  }
  state = place_state(owners);
}

const Executable& PythonProgram::executable(size_t variant) const {
  std::shared_ptr<const Executable>& executable = lazy_executables.at(variant);
  if (!executable) executable = std::make_shared<Executable>(variant_of(flat, variant));
  return *executable;
}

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
