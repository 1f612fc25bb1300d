#pragma once

#include <c10/util/flat_hash_map.h>

#include "fxx/python/cpython/python.h"

namespace fxx {

/// Tells the instances of a class that any thread makes during its lifetime from older ones.
/// There can be one at a time.
class AllocationWatch {
 public:
  explicit AllocationWatch(py::handle type);
  AllocationWatch(const AllocationWatch&) = delete;
  AllocationWatch& operator=(const AllocationWatch&) = delete;
  ~AllocationWatch();

  /// Deaths need no watching: an older object that is still alive never gave its address away.
  bool is_new(py::handle object) const { return born_.count(object.ptr()) > 0; }

 private:
  static PyObject* allocate(PyTypeObject* type, Py_ssize_t items);

  PyTypeObject* type_;
  ska::flat_hash_set<const PyObject*> born_;
};

}  // namespace fxx
