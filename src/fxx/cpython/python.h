// What every layer that talks to Python needs.
#pragma once

#include <pybind11/pybind11.h>

namespace fxx {

namespace py = pybind11;

/// Takes over a new reference from the C API, or throws the error that a null one stands for.
template <class T = py::object>
T own(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<T>(result);
}

template <class T = py::object>
T borrow(py::handle object) {
  return py::reinterpret_borrow<T>(object);
}

inline void check(int status) {
  if (status < 0) throw py::error_already_set();
}

/// An attribute of a module, as a reference that is never given back. That suits statics, which
/// are destroyed after the interpreter.
inline py::handle import_forever(const char* module, const char* name) {
  return py::object(py::module_::import(module).attr(name)).release();
}

inline py::handle interned(const char* text) {
  return own(PyUnicode_InternFromString(text)).release();
}

inline PyTypeObject* as_type(py::handle type) {
  return reinterpret_cast<PyTypeObject*>(type.ptr());
}

inline bool is_instance(py::handle object, py::handle type) {
  return PyObject_TypeCheck(object.ptr(), as_type(type)) != 0;
}

/// An entry of an object's `__dict__`, or null.
inline py::handle own_attribute(py::handle object, py::handle name) {
  PyObject* const* attributes = _PyObject_GetDictPtr(object.ptr());
  return attributes != nullptr && *attributes != nullptr ? PyDict_GetItem(*attributes, name.ptr())
                                                         : nullptr;
}

/// Holds off the cycle collector during work that allocates much and leaves little garbage.
class CollectorPause {
 public:
  CollectorPause() : was_on_(PyGC_Disable() != 0) {}
  CollectorPause(const CollectorPause&) = delete;
  CollectorPause& operator=(const CollectorPause&) = delete;
  ~CollectorPause() {
    if (was_on_) PyGC_Enable();
  }

 private:
  bool was_on_;
};

/// As in `torch.nn.modules.linear.Linear`.
inline std::string qualified_type_name(py::handle type) {
  return std::string(py::str(type.attr("__module__"))) + '.' +
         std::string(py::str(type.attr("__qualname__")));
}

}  // namespace fxx
