#include "fxx/python/cpython/objects.h"

#include <array>
#include <cstring>

namespace fxx {

std::span<const Py_ssize_t> function_members() {
  static constexpr auto kOffsets = std::to_array<Py_ssize_t>({
      offsetof(PyFunctionObject, func_closure),
      offsetof(PyFunctionObject, func_defaults),
      offsetof(PyFunctionObject, func_kwdefaults),
      offsetof(PyFunctionObject, func_name),
      offsetof(PyFunctionObject, func_qualname),
      offsetof(PyFunctionObject, func_module),
      offsetof(PyFunctionObject, func_doc),
      offsetof(PyFunctionObject, func_annotations),
#if PY_VERSION_HEX >= 0x030C0000
      offsetof(PyFunctionObject, func_typeparams),
#endif
#if PY_VERSION_HEX >= 0x030E0000
      offsetof(PyFunctionObject, func_annotate),
#endif
  });
  return kOffsets;
}

py::object unshared_text(py::handle text) {
  const Py_ssize_t length = PyUnicode_GET_LENGTH(text.ptr());
  py::object copy = own(PyUnicode_New(length, PyUnicode_MAX_CHAR_VALUE(text.ptr())));
  check(static_cast<int>(PyUnicode_CopyCharacters(copy.ptr(), 0, text.ptr(), 0, length)));
  return copy;
}

bool is_small_int(py::handle object) {
  if (!PyLong_CheckExact(object.ptr())) return false;
  int overflow = 0;
  const auto value = PyLong_AsLongAndOverflow(object.ptr(), &overflow);
  return overflow == 0 && value >= -5 && value <= 256;
}

py::object unshared_number(py::handle number) {
  if (PyFloat_CheckExact(number.ptr()))
    return own(PyFloat_FromDouble(PyFloat_AS_DOUBLE(number.ptr())));
  if (!is_small_int(number))
    return own(PyNumber_Negative(own(PyNumber_Negative(number.ptr())).ptr()));
  py::object copy = own(PyType_GenericAlloc(&PyLong_Type, 1));
  std::memcpy(copy.ptr() + 1, number.ptr() + 1,
              PyLong_Type.tp_basicsize + PyLong_Type.tp_itemsize - sizeof(PyObject));
#if PY_VERSION_HEX >= 0x030E0000
  constexpr uintptr_t kNeverFreed = 4;
  reinterpret_cast<PyLongObject*>(copy.ptr())->long_value.lv_tag &= ~kNeverFreed;
#endif
  return copy;
}

}  // namespace fxx
