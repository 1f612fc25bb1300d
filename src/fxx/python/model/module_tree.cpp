#include "fxx/python/model/module_tree.h"

#include <algorithm>
#include <array>
#include <span>

#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"

namespace fxx {
namespace {

py::object attribute(py::handle module, py::handle name) {
  const py::handle usual = own_attribute(module, name);
  return usual ? borrow(usual) : module.attr(name);
}

/// A TorchScript module has objects that only resemble dicts.
py::dict members(py::handle module, py::handle kind) {
  const py::object found = attribute(module, kind);
  return PyDict_Check(found.ptr()) ? borrow<py::dict>(found) : py::dict(found.attr("items")());
}

std::string join(const std::string& path, py::handle name) {
  const auto text = name.cast<std::string_view>();
  std::string joined;
  joined.reserve(path.size() + text.size() + 1);
  return joined.append(path).append(path.empty() ? "" : ".").append(text);
}

thread_local int users_on_thread = 0;

py::handle python_getattr() { return hooks().MODULE_GETATTR; }

PyObject* get_attribute(PyObject* module, PyObject* name) {
  PyObject* found = _PyObject_GenericGetAttrWithDict(module, name, nullptr, /*suppress=*/1);
  if (found != nullptr || PyErr_Occurred() != nullptr) return found;
  const py::handle member = users_on_thread > 0 ? registered_member(module, name) : nullptr;
  if (member) return member.inc_ref().ptr();
  return PyObject_CallFunctionObjArgs(python_getattr().ptr(), module, name, nullptr);
}

}  // namespace

bool has_hooks(py::handle module, HookKind kind) {
  static const std::array tables = {interned("_forward_hooks"), interned("_forward_pre_hooks"),
                                    interned("_backward_hooks"), interned("_backward_pre_hooks")};
  return std::ranges::any_of(
      std::span(tables).last(kind == HookKind::Any ? 4 : 2),
      [&](py::handle table) { return py::len(attribute(module, table)) > 0; });
}

bool has_global_hooks() {
  static const py::handle scope = import_forever("torch.nn.modules.module", "__dict__");
  return std::ranges::any_of(items_of(hooks().GLOBAL_HOOKS),
                             [](py::handle name) { return py::len(scope[name]) > 0; });
}

ModuleTree::ModuleTree(py::handle root) {
  static const py::handle children = interned("_modules");
  static const py::handle parameters = interned("_parameters");
  static const py::handle buffers = interned("_buffers");
  static const py::handle transient = interned("_non_persistent_buffers_set");

  std::vector<std::pair<Module, size_t>> pending = {{{"", borrow(root)}, 0}};
  std::vector<PyObject*> ancestors;
  while (!pending.empty()) {
    auto [next, depth] = std::move(pending.back());
    pending.pop_back();
    ancestors.resize(depth);
    if (std::ranges::count(ancestors, next.object.ptr()) > 0) continue;  // A link to a parent.
    ancestors.push_back(next.object.ptr());
    const Module& module = modules.emplace_back(std::move(next));

    for (const InputKind kind : {InputKind::Parameter, InputKind::Buffer}) {
      const bool is_buffer = kind == InputKind::Buffer;
      for (const auto [name, value] : members(module.object, is_buffer ? buffers : parameters)) {
        if (!is_tensor(value)) continue;
        const bool persistent =
            !is_buffer ||
            PySequence_Contains(attribute(module.object, transient).ptr(), name.ptr()) != 1;
        tensors.push_back({kind, persistent, join(module.path, name), borrow(value)});
      }
    }
    const auto siblings = std::ssize(pending);
    for (const auto [name, child] : members(module.object, children)) {
      if (!child.is_none())
        pending.push_back({{join(module.path, name), borrow(child)}, depth + 1});
    }
    std::reverse(pending.begin() + siblings, pending.end());
  }
}

py::handle registered_member(py::handle module, py::handle name) {
  static const std::array shelves = {interned("_parameters"), interned("_buffers"),
                                     interned("_modules")};
  for (const py::handle key : shelves) {
    const py::handle member_dict = own_attribute(module, key);
    if (!member_dict || !PyDict_CheckExact(member_dict.ptr())) break;
    if (PyObject* member = PyDict_GetItem(member_dict.ptr(), name.ptr())) return member;
  }
  return {};
}

void ModuleSlots::speed_up(py::handle module) {
  static const py::handle fallback = interned("__getattr__");
  static const py::handle lookup = interned("__getattribute__");
  PyTypeObject* type = Py_TYPE(module.ptr());
  if (type->tp_getattro == get_attribute ||
      _PyType_Lookup(type, fallback.ptr()) != python_getattr().ptr() ||
      _PyType_Lookup(type, lookup.ptr()) != _PyType_Lookup(&PyBaseObject_Type, lookup.ptr())) {
    return;
  }
  replaced_.emplace_back(borrow(py::type::handle_of(module)),
                         std::exchange(type->tp_getattro, get_attribute));
}

ModuleSlots::ModuleSlots() { ++users_on_thread; }

ModuleSlots::~ModuleSlots() {
  --users_on_thread;
  for (const auto& [type, original] : replaced_) {
    getattrofunc& slot = as_type(type)->tp_getattro;
    if (slot == get_attribute) slot = original;  // Otherwise the class has been edited since.
  }
}

}  // namespace fxx
