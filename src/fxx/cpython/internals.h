// CPython's private headers, and the fields that its versions name differently. Only the sources of
// this folder include it.
#pragma once

#include <Python.h>

#if PY_VERSION_HEX >= 0x030E0000
#error "fxx supports CPython 3.11 to 3.13"
#endif

#define Py_BUILD_CORE  // NOLINT(readability-identifier-naming)
#include <internal/pycore_frame.h>
#undef Py_BUILD_CORE

namespace fxx::internals {

inline _PyInterpreterFrame* innermost_frame() {
#if PY_VERSION_HEX >= 0x030D0000
  return PyThreadState_Get()->current_frame;
#else
  return PyThreadState_Get()->cframe->current_frame;
#endif
}

inline PyObject* code_of(const _PyInterpreterFrame* frame) {
#if PY_VERSION_HEX >= 0x030D0000
  return frame->f_executable;
#else
  return reinterpret_cast<PyObject*>(frame->f_code);
#endif
}

inline PyObject* function_of(const _PyInterpreterFrame* frame) {
#if PY_VERSION_HEX >= 0x030C0000
  return frame->f_funcobj;
#else
  return reinterpret_cast<PyObject*>(frame->f_func);
#endif
}

/// The variables, followed by the value stack.
inline PyObject** slots_of(_PyInterpreterFrame* frame) { return &frame->localsplus[0]; }

}  // namespace fxx::internals
