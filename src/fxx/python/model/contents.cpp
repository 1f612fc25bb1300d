#include "fxx/python/model/contents.h"

#include <algorithm>

#include "fxx/python/convert/hooks.h"

namespace fxx {
namespace {

bool is_deque(py::handle object) {
  static const py::handle deque = import_forever("collections", "deque");
  return py::type::handle_of(object).is(deque);
}

}  // namespace

bool Item::operator==(const Item& other) const {
  const bool are_bytes = value && other.value && PyBytes_CheckExact(value.ptr()) &&
                         PyBytes_CheckExact(other.value.ptr());
  return key.is(other.key) && (are_bytes ? value.equal(other.value) : value.is(other.value));
}

bool is_atom(py::handle object) {
  PyObject* raw = object.ptr();
  return raw == Py_None || PyLong_CheckExact(raw) || PyBool_Check(raw) || PyFloat_CheckExact(raw) ||
         PyUnicode_CheckExact(raw);
}

bool is_container(py::handle object) {
  PyObject* raw = object.ptr();
  return PyDict_Check(raw) || PyList_Check(raw) || PyTuple_Check(raw) ||
         Py_IS_TYPE(raw, &PySet_Type) || is_deque(object);
}

bool has_hidden_items(py::handle object) {
  // What has a dict and no more, and most that is written in C, needs no call of Python.
  PyTypeObject* const type = Py_TYPE(object.ptr());
  const bool may_have = PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) != 0
                            ? Py_SIZE(type) > 0 || type->tp_dictoffset == 0
                            : PyObject_CheckBuffer(object.ptr()) != 0;
  return may_have && hooks().has_hidden_items(object).cast<bool>();
}

void read_items(py::handle container, std::vector<Item>& items) {
  PyObject* raw = container.ptr();
  if (!is_container(container)) {
    read_items(hooks().hidden_items(container), items);
  } else if (PyODict_Check(raw)) {
    if (PyDict_GET_SIZE(raw) == 0) return;
    for (const py::handle key : own(PyODict_Type.tp_iter(raw))) {
      items.push_back({borrow(key), borrow(PyDict_GetItem(raw, key.ptr()))});
    }
  } else if (PyDict_Check(raw)) {
    for (const auto [key, value] : borrow<py::dict>(container))
      items.push_back({borrow(key), borrow(value)});
  } else if (PyList_Check(raw) || PyTuple_Check(raw)) {
    for (PyObject* value : items_of(container)) items.push_back({{}, borrow(value)});
  } else if (PyObject_Size(raw) > 0) {
    for (const py::handle value : container) items.push_back({{}, borrow(value)});
  }
}

void write_items(py::handle container, std::span<const Item> items) {
  std::vector<Item> now;
  read_items(container, now);
  if (std::ranges::equal(items, now)) return;

  PyObject* raw = container.ptr();
  if (!is_container(container)) {
    py::dict hidden;
    for (const auto& [key, value] : items) hidden[key] = value;
    hooks().restore_hidden_items(container, hidden);
    return;
  }
  if (PyDict_Check(raw)) {
    const bool same_keys = std::ranges::equal(
        items, now, [](const Item& a, const Item& b) { return a.key.is(b.key); });
    const bool ordered = PyODict_Check(raw) && !same_keys;
    if (ordered) py::handle(reinterpret_cast<PyObject*>(&PyODict_Type)).attr("clear")(container);
    if (!same_keys) PyDict_Clear(raw);
    for (const auto& [key, value] : items)
      check((ordered ? PyODict_SetItem : PyDict_SetItem)(raw, key.ptr(), value.ptr()));
    return;
  }
  py::list values;
  for (const Item& item : items) values.append(item.value);
  if (PyList_Check(raw)) return check(PyList_SetSlice(raw, 0, PY_SSIZE_T_MAX, values.ptr()));
  container.attr("clear")();
  container.attr(is_deque(raw) ? "extend" : "update")(values);
}

}  // namespace fxx
