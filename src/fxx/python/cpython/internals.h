// CPython's private headers, and the fields that its versions name differently. Only the sources of
// this folder include it.
#pragma once

#include "fxx/python/cpython/slot.h"

#define Py_BUILD_CORE  // NOLINT(readability-identifier-naming)
#include <internal/pycore_frame.h>
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#endif
#undef Py_BUILD_CORE

namespace fxx::internals {

// A frame's own form of a reference, to and from a pointer. Neither counts one.
#if PY_VERSION_HEX >= 0x030E0000
static_assert(Slot::kUncounted == Py_TAG_REFCNT && Slot::kNumber == Py_INT_TAG);
inline PyObject* object_of(_PyStackRef reference) { return PyStackRef_AsPyObjectBorrow(reference); }
inline _PyStackRef reference_to(PyObject* object) {
  return object != nullptr ? PyStackRef_FromPyObjectSteal(object) : PyStackRef_NULL;
}
#else
inline PyObject* object_of(PyObject* reference) { return reference; }
inline PyObject* reference_to(PyObject* object) { return object; }
#endif

inline _PyInterpreterFrame*& innermost_frame() {
#if PY_VERSION_HEX >= 0x030D0000
  return PyThreadState_Get()->current_frame;
#else
  return PyThreadState_Get()->cframe->current_frame;
#endif
}

inline PyObject* code_of(const _PyInterpreterFrame* frame) {
#if PY_VERSION_HEX >= 0x030D0000
  return object_of(frame->f_executable);
#else
  return reinterpret_cast<PyObject*>(frame->f_code);
#endif
}

/// The setters here count no references.
inline void set_code(_PyInterpreterFrame* frame, PyObject* code) {
#if PY_VERSION_HEX >= 0x030D0000
  frame->f_executable = reference_to(code);
#else
  frame->f_code = reinterpret_cast<PyCodeObject*>(code);
#endif
}

inline PyObject* function_of(const _PyInterpreterFrame* frame) {
#if PY_VERSION_HEX >= 0x030C0000
  return object_of(frame->f_funcobj);
#else
  return reinterpret_cast<PyObject*>(frame->f_func);
#endif
}

inline void set_function(_PyInterpreterFrame* frame, PyObject* function) {
#if PY_VERSION_HEX >= 0x030C0000
  frame->f_funcobj = reference_to(function);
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
  return reinterpret_cast<_PyInterpreterFrame*>(&generator->gi_iframe);
}

inline PyObject* generator_of(_PyInterpreterFrame* frame) {
  return reinterpret_cast<PyObject*>(reinterpret_cast<char*>(frame) -
                                     offsetof(PyGenObject, gi_iframe));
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
inline Slot* slots_of(_PyInterpreterFrame* frame) {
  return reinterpret_cast<Slot*>(&frame->localsplus[0]);
}

/// How many slots are in use, in a frame that is not running.
inline int slot_count(const _PyInterpreterFrame* frame) {
#if PY_VERSION_HEX >= 0x030E0000
  return static_cast<int>(frame->stackpointer - &frame->localsplus[0]);
#else
  return frame->stacktop;
#endif
}

inline void set_slot_count(_PyInterpreterFrame* frame, int count) {
#if PY_VERSION_HEX >= 0x030E0000
  frame->stackpointer = &frame->localsplus[0] + count;
#else
  frame->stacktop = count;
#endif
}

inline void push(_PyInterpreterFrame* frame, py::object value) {
  slots_of(frame)[slot_count(frame)].fill(std::move(value));
  set_slot_count(frame, slot_count(frame) + 1);
}

inline py::object pop(_PyInterpreterFrame* frame) {
  set_slot_count(frame, slot_count(frame) - 1);
  return slots_of(frame)[slot_count(frame)].take();
}

}  // namespace fxx::internals
