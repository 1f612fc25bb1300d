#pragma once

#include <c10/util/flat_hash_map.h>

#include "fxx/cpython/python.h"

namespace fxx {

/// Tells the instances of a class that any thread makes during its lifetime from older ones.
/// There can be one at a time.
class BirthWatch {
 public:
  explicit BirthWatch(py::handle type);
  BirthWatch(const BirthWatch&) = delete;
  BirthWatch& operator=(const BirthWatch&) = delete;
  ~BirthWatch();

  /// Deaths need no watching: an older object that is still alive never gave its address away.
  bool is_new(py::handle object) const { return born_.count(object.ptr()) > 0; }

 private:
  static PyObject* allocate(PyTypeObject* type, Py_ssize_t items);

  PyTypeObject* type_;
  ska::flat_hash_set<const PyObject*> born_;
};

}  // namespace fxx
