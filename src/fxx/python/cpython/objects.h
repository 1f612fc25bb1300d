// The fields of CPython's objects that are private, or that come and go with its versions.
#pragma once

#include <span>

#include "fxx/python/cpython/python.h"

namespace fxx {

/// The offsets of all that a function holds besides its code, its globals and its dict.
std::span<const Py_ssize_t> function_members();

/// An equal int or float that nothing else refers to, so that its address can stand for it.
py::object unshared_number(py::handle number);
/// Likewise for a string that is not empty.
py::object unshared_text(py::handle text);

/// Whether it is one of the small ints that Python keeps one object for, or equal to one.
bool is_small_int(py::handle object);

/// A number that no other dict has, and that changes with its entries. It is 0 from Python 3.13 on,
/// where an attribute may be stored past its dict.
inline uint64_t dict_version([[maybe_unused]] py::handle dict) {
#if PY_VERSION_HEX < 0x030D0000
  _Py_COMP_DIAG_PUSH _Py_COMP_DIAG_IGNORE_DEPR_DECLS;
  return reinterpret_cast<PyDictObject*>(dict.ptr())->ma_version_tag;
  _Py_COMP_DIAG_POP
#else
  return 0;
#endif
}

/// What a weak reference or a weak proxy points to, or None.
inline py::handle referent_of(py::handle weak) {
  PyObject* object = reinterpret_cast<PyWeakReference*>(weak.ptr())->wr_object;
  return Py_REFCNT(object) > 0 ? object : Py_None;
}

/// What a `functools.lru_cache` holds for a call, or null. Its contents, order and counts stay as
/// they are. `keywords` names the last of the values, or is null.
py::object peek_lru_cache(py::handle function, std::span<PyObject* const> values,
                          py::handle keywords);

}  // namespace fxx
