// What every layer that talks to Python needs.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <span>

#if PY_VERSION_HEX >= 0x030F0000 || defined(Py_GIL_DISABLED)
#error "fxx supports CPython 3.11 to 3.14, with the GIL"
#endif

namespace fxx {

namespace py = pybind11;

// The CPython that fxx is being built for.
constexpr bool kSince312 = PY_VERSION_HEX >= 0x030C0000;
constexpr bool kSince313 = PY_VERSION_HEX >= 0x030D0000;
constexpr bool kSince314 = PY_VERSION_HEX >= 0x030E0000;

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

/// Unlike pybind11's, it does not go through the builtins of the running frame, which may be none.
inline py::object import_module(const char* name) {
  const py::tuple innermost = py::make_tuple("__name__");
  return own(PyImport_ImportModuleLevel(name, nullptr, nullptr, innermost.ptr(), 0));
}

/// An attribute of a module, as a reference that is never given back. That suits statics, which
/// are destroyed after the interpreter.
inline py::handle import_forever(const char* module, const char* name) {
  return py::object(import_module(module).attr(name)).release();
}

inline py::handle interned(const char* text) {
  return own(PyUnicode_InternFromString(text)).release();
}

inline PyTypeObject* as_type(py::handle type) {
  return reinterpret_cast<PyTypeObject*>(type.ptr());
}

inline PyCodeObject* as_code(py::handle code) {
  return reinterpret_cast<PyCodeObject*>(code.ptr());
}

template <class To, class From>
To function_cast(From function) {
  return reinterpret_cast<To>(reinterpret_cast<void (*)()>(function));
}

inline bool is_instance(py::handle object, py::handle type) {
  return PyObject_TypeCheck(object.ptr(), as_type(type)) != 0;
}

/// Of a tuple or a list.
inline std::span<PyObject* const> items_of(py::handle sequence) {
  return {PySequence_Fast_ITEMS(sequence.ptr()),
          static_cast<size_t>(PySequence_Fast_GET_SIZE(sequence.ptr()))};
}

/// Null if the index is out of range. A negative one counts from the end.
inline py::handle list_entry(py::handle list, Py_ssize_t index) {
  const Py_ssize_t size = PyList_GET_SIZE(list.ptr());
  if (index < 0) index += size;
  return index >= 0 && index < size ? PyList_GET_ITEM(list.ptr(), index) : nullptr;
}

/// Null if the key is missing.
inline py::handle dict_entry(py::handle dict, py::handle key) {
  PyObject* found = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (found == nullptr && PyErr_Occurred() != nullptr) throw py::error_already_set();
  return found;
}

/// The start, the stop and the step.
inline std::array<py::handle, 3> bounds_of(py::handle slice) {
  const auto* raw = reinterpret_cast<PySliceObject*>(slice.ptr());
  return {raw->start, raw->stop, raw->step};
}

/// An entry of an object's `__dict__`, or null.
inline py::handle own_attribute(py::handle object, py::handle name) {
  PyObject* const* attributes = _PyObject_GetDictPtr(object.ptr());
  return attributes != nullptr && *attributes != nullptr ? PyDict_GetItem(*attributes, name.ptr())
                                                         : nullptr;
}

/// The exception being handled, as the Python exception that torch would make of it.
py::error_already_set as_python_error(const std::exception_ptr& error);

/// Runs `f`, which gives an object, and returns as a C function of Python's does.
template <class F>
PyObject* guarded(const F& f) noexcept {  // NOLINT(bugprone-exception-escape): only bad_alloc does.
  try {
    return py::object(f()).release().ptr();
  } catch (...) {
    as_python_error(std::current_exception()).restore();
    return nullptr;
  }
}

inline py::object call_python(py::handle callable, py::handle args, py::handle kwargs = {}) {
  return own(PyObject_Call(callable.ptr(), args.ptr(), kwargs.ptr()));
}

/// One step into a value. It fails with a RecursionError before the C stack runs out, and before a
/// value that holds the same part many times over takes forever.
class Nesting {
 public:
  Nesting();
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;
  ~Nesting();
};

/// As in `torch.nn.modules.linear.Linear`.
inline std::string qualified_type_name(py::handle type) {
  return std::string(py::str(type.attr("__module__"))) + '.' +
         std::string(py::str(type.attr("__qualname__")));
}

}  // namespace fxx
