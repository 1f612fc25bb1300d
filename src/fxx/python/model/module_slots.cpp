#include "fxx/python/model/module_slots.h"

#include <array>

#include "fxx/python/convert/hooks.h"

namespace fxx {
namespace {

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
