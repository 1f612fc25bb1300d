#include "fxx/python/cpython/objects.h"

#include <torch/csrc/Exceptions.h>

#include <array>
#include <cstring>

#include "fxx/ir/refusal.h"
#include "fxx/python/cpython/python.h"

namespace fxx {
namespace {

// No header declares these two layouts, which are the same from 3.11 to 3.14.
struct CacheLink {
  PyObject head;
  std::array<CacheLink*, 2> neighbours;
  Py_hash_t hash;
  PyObject* key;
  PyObject* result;
};

struct CachedFunction {
  CacheLink root;
  void* strategy;
  int is_typed;
  PyObject* table;
  Py_ssize_t hits;
  PyObject* function;
  Py_ssize_t capacity;  ///< Negative if there is no bound. The table then holds bare results.
  Py_ssize_t misses;
  PyObject* separator;
};

py::object cache_key(const CachedFunction& cache, std::span<PyObject* const> values,
                     py::handle keywords) {
  const auto names = keywords ? items_of(keywords) : std::span<PyObject* const>();
  const size_t count = values.size() - names.size();
  if (cache.is_typed == 0 && names.empty() && count == 1 &&
      (PyUnicode_CheckExact(values[0]) || PyLong_CheckExact(values[0]))) {
    return borrow(values[0]);
  }
  py::list parts;
  for (const py::handle value : values.first(count)) parts.append(value);
  if (!names.empty()) parts.append(py::handle(cache.separator));
  for (size_t i = 0; i < names.size(); ++i) {
    parts.append(py::handle(names[i]));
    parts.append(py::handle(values[count + i]));
  }
  if (cache.is_typed != 0) {
    for (const py::handle value : values) parts.append(py::type::handle_of(value));
  }
  return own(PyList_AsTuple(parts.ptr()));
}

thread_local int nesting_depth = 0;
thread_local size_t nesting_steps = 0;

}  // namespace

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

py::object peek_lru_cache(py::handle function, std::span<PyObject* const> values,
                          py::handle keywords) {
  const auto& cache = *reinterpret_cast<const CachedFunction*>(function.ptr());
  PyObject* found = dict_entry(cache.table, cache_key(cache, values, keywords)).ptr();
  const bool is_link = found != nullptr && cache.capacity > 0;
  return borrow(is_link ? reinterpret_cast<CacheLink*>(found)->result : found);
}

Nesting::Nesting() {
  nesting_steps = nesting_depth == 0 ? 1 : nesting_steps + 1;
  if (nesting_depth >= kMaxNesting) {
    PyErr_Format(PyExc_RecursionError,
                 "the arguments or the results contain themselves, or are nested more than %d deep",
                 kMaxNesting);
  } else if (nesting_steps > kMaxContainers) {
    PyErr_Format(PyExc_RecursionError, "the arguments or the results have more than %zu parts",
                 kMaxContainers);
  } else if (Py_EnterRecursiveCall(" in nested arguments or results") == 0) {
    ++nesting_depth;
    return;
  }
  throw py::error_already_set();
}

Nesting::~Nesting() {
  --nesting_depth;
  Py_LeaveRecursiveCall();
}

py::error_already_set as_python_error(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const py::error_already_set& python) {
    return python;
  } catch (const py::builtin_exception& builtin) {
    builtin.set_error();
  } catch (...) {
    torch::translate_exception_to_python(error);
  }
  return {};
}

}  // namespace fxx
