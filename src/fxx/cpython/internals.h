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

inline _PyInterpreterFrame*& innermost_frame() {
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

/// The setters here count no references.
inline void set_code(_PyInterpreterFrame* frame, PyObject* code) {
#if PY_VERSION_HEX >= 0x030D0000
  frame->f_executable = code;
#else
  frame->f_code = reinterpret_cast<PyCodeObject*>(code);
#endif
}

inline PyObject* function_of(const _PyInterpreterFrame* frame) {
#if PY_VERSION_HEX >= 0x030C0000
  return frame->f_funcobj;
#else
  return reinterpret_cast<PyObject*>(frame->f_func);
#endif
}

inline void set_function(_PyInterpreterFrame* frame, PyObject* function) {
#if PY_VERSION_HEX >= 0x030C0000
  frame->f_funcobj = function;
#else
  frame->f_func = reinterpret_cast<PyFunctionObject*>(function);
#endif
}

/// Sets what `_PyInterpreterFrame_LASTI` gives.
inline void point_at(_PyInterpreterFrame* frame, int unit) {
  _Py_CODEUNIT* const position =
      _PyCode_CODE(reinterpret_cast<PyCodeObject*>(code_of(frame))) + unit;
#if PY_VERSION_HEX >= 0x030D0000
  frame->instr_ptr = position;
#else
  frame->prev_instr = position;
#endif
}

inline PyGenObject* as_generator(PyObject* object) {
  return reinterpret_cast<PyGenObject*>(object);
}

inline _PyInterpreterFrame* frame_of(PyGenObject* generator) {
  return reinterpret_cast<_PyInterpreterFrame*>(&generator->gi_iframe[0]);
}

/// A generator keeps its code after its frame has been cleared.
inline PyObject* generator_code(PyGenObject* generator) {
#if PY_VERSION_HEX >= 0x030C0000
  return code_of(frame_of(generator));
#else
  return reinterpret_cast<PyObject*>(generator->gi_code);
#endif
}

inline void set_generator_code(PyGenObject* generator, PyObject* code) {
#if PY_VERSION_HEX >= 0x030C0000
  set_code(frame_of(generator), code);
#else
  generator->gi_code = reinterpret_cast<PyCodeObject*>(code);
#endif
}

/// The variables, followed by the value stack.
inline PyObject** slots_of(_PyInterpreterFrame* frame) { return &frame->localsplus[0]; }

}  // namespace fxx::internals
