#include "fxx/python/export/capture/argument_attributes.h"

#include <algorithm>

#include "fxx/ir/refusal.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/export/watch/code_facts.h"
#include "fxx/record/recorder.h"

namespace fxx {
namespace {

thread_local ArgumentAttributes* watching = nullptr;

/// A file can hold this, unlike the value.
std::string attribute_text(py::handle tensor, const std::string& name) {
  const py::handle value =
      name == "__class__" ? py::type::handle_of(tensor) : own_attribute(tensor, py::str(name));
  return value ? std::string(py::repr(value)) : "missing";
}

}  // namespace

ArgumentAttributes::ArgumentAttributes() { watching = this; }

ArgumentAttributes::~ArgumentAttributes() {
  watching = nullptr;
  for (const py::handle type : types_) {
    getattrofunc& slot = as_type(type)->tp_getattro;
    if (slot == get_attribute) slot = PyObject_GenericGetAttr;
  }
}

void ArgumentAttributes::watch(py::handle fake, py::handle example) {
  arguments_.emplace_back(borrow(fake), example);
  PyTypeObject* type = Py_TYPE(fake.ptr());
  if (type->tp_getattro == PyObject_GenericGetAttr) {
    type->tp_getattro = get_attribute;
    types_.push_back(py::type::of(fake));
  }
  // An instruction that CPython has specialized would read the dict without the slot.
  PyObject* const* attributes = _PyObject_GetDictPtr(fake.ptr());
  if (attributes != nullptr && *attributes != nullptr) PyType_Modified(type);
}

PyObject* ArgumentAttributes::get_attribute(PyObject* tensor, PyObject* name) {
  if (watching == nullptr || _PyType_Lookup(Py_TYPE(tensor), name) != nullptr)
    return PyObject_GenericGetAttr(tensor, name);
  return guarded([&] {
    if (is_called_by_user()) note(tensor, name);
    return own(PyObject_GenericGetAttr(tensor, name));
  });
}

void ArgumentAttributes::note(py::handle tensor, py::handle name) {
  Recorder* recorder = Recorder::listening();
  if (watching == nullptr || recorder == nullptr) return;
  const auto argument = std::ranges::find_if(
      watching->arguments_, [&](const auto& entry) { return entry.first.is(tensor); });
  if (argument == watching->arguments_.end()) return;
  const py::handle value = own_attribute(tensor, name);
  if (!value.is(own_attribute(argument->second, name))) return;  // The model has set it.
  const std::string text = py::str(name);
  if (value && is_tensor(value))
    refuse(Reason::UnsupportedValue, "a tensor in the attribute '" + text + "' of an argument");
  recorder->host().note_condition(
      {Condition::Kind::Attribute, 0, {"", text, attribute_text(tensor, text)}},
      {as_tensor(tensor)});
}

std::optional<std::string> changed_attribute(const Condition& condition, py::handle tensor) {
  const std::string& name = condition.subjects.at(1);
  if (attribute_text(tensor, name) == condition.subjects.at(2)) return std::nullopt;
  return c10::str("for '", condition.subjects[0], '.', name, "', which then was ",
                  condition.subjects[2]);
}

}  // namespace fxx
