#include "fxx/python/cpython/lru_cache.h"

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

}  // namespace

py::object peek_lru_cache(py::handle function, std::span<PyObject* const> values,
                          py::handle keywords) {
  const auto& cache = *reinterpret_cast<const CachedFunction*>(function.ptr());
  PyObject* found = PyDict_GetItemWithError(cache.table, cache_key(cache, values, keywords).ptr());
  if (found == nullptr && PyErr_Occurred() != nullptr) throw py::error_already_set();
  const bool is_link = found != nullptr && cache.capacity > 0;
  return borrow(is_link ? reinterpret_cast<CacheLink*>(found)->result : found);
}

}  // namespace fxx
