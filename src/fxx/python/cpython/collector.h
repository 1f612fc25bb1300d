// When objects are made and when they die.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>

#include "fxx/python/cpython/python.h"

namespace fxx {

/// Holds off the cycle collector during work that allocates much and leaves little garbage. The
/// collector belongs to the process, so it resumes when the last pause of any thread ends.
class CollectorPause {
 public:
  CollectorPause();
  CollectorPause(const CollectorPause&) = delete;
  CollectorPause& operator=(const CollectorPause&) = delete;
  ~CollectorPause();

  /// For the child of a fork, where the pauses of other threads would never end.
  static void forget_other_threads();
};

/// Says whether an object has no other owner than the one that refers to it.
using IsOwned = c10::function_ref<bool(py::handle)>;

/// Whether a program can tell when an object dies, or a part that would die with it: by its
/// `__del__`, by the `finally` blocks of a generator, or through a weak reference.
bool dies_visibly(py::handle object, IsOwned is_owned);
bool has_part_that_dies_visibly(py::handle object, IsOwned is_owned);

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
