#include "fxx/python/cpython/collector.h"

#include <Python.h>

#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>

#include <utility>

#include "fxx/python/cpython/generators.h"

namespace fxx {
namespace {

// The GIL guards these.
bool was_on = false;
int pauses = 0;
thread_local int own_pauses = 0;

void resume_unless_paused() {
  if (pauses == 0 && std::exchange(was_on, false)) PyGC_Enable();
}

/// Python itself keeps weak references to these, and they lead to everything else.
bool is_definition(PyObject* object) {
  return PyType_Check(object) || PyModule_Check(object) || PyCode_Check(object) ||
         PyFunction_Check(object);
}

bool is_death_watched(py::handle object) {
  static const py::handle finalizer = interned("__del__");
  static const py::handle count_references = import_forever("_weakref", "getweakrefcount");
  PyTypeObject* type = Py_TYPE(object.ptr());
  if (type == &PyGen_Type && !generator_state(object).empty()) return true;
  if (type->tp_finalize != nullptr) {
    PyObject* method = _PyType_Lookup(type, finalizer.ptr());
    if (method != nullptr && !Py_IS_TYPE(method, &PyWrapperDescr_Type)) return true;
  }
  return PyType_SUPPORTS_WEAKREFS(type) != 0 &&
         PyLong_AsLong(own(PyObject_CallOneArg(count_references.ptr(), object.ptr())).ptr()) > 0;
}

using Referents = c10::SmallVector<PyObject*, 16>;

void add_referents(PyObject* object, Referents& referents) {
  if (PyObject_IS_GC(object) == 0) return;
  const visitproc visit = [](PyObject* referent, void* list) {
    static_cast<Referents*>(list)->push_back(referent);
    return 0;
  };
  Py_TYPE(object)->tp_traverse(object, visit, &referents);
}

AllocationWatch* watching = nullptr;
allocfunc original_allocate = nullptr;

}  // namespace

CollectorPause::CollectorPause() {
  if (PyGC_Disable() != 0) was_on = true;
  ++pauses;
  ++own_pauses;
}

CollectorPause::~CollectorPause() {
  --pauses;
  --own_pauses;
  resume_unless_paused();
}

void CollectorPause::forget_other_threads() {
  pauses = own_pauses;
  resume_unless_paused();
}

bool dies_visibly(py::handle object, IsOwned is_owned) {
  return object && !is_definition(object.ptr()) &&
         (is_death_watched(object) || has_part_that_dies_visibly(object, is_owned));
}

bool has_part_that_dies_visibly(py::handle object, IsOwned is_owned) {
  Referents parts;
  ska::flat_hash_set<const PyObject*> shared;
  add_referents(object.ptr(), parts);
  while (!parts.empty()) {
    PyObject* part = parts.pop_back_val();
    if (part == object.ptr() || is_definition(part) || !is_owned(part)) continue;
    if (Py_REFCNT(part) > 1 && !shared.insert(part).second) continue;
    if (is_death_watched(part)) return true;
    add_referents(part, parts);
  }
  return false;
}

AllocationWatch::AllocationWatch(py::handle type)
    : type_(reinterpret_cast<PyTypeObject*>(type.ptr())) {
  original_allocate = std::exchange(type_->tp_alloc, allocate);
  watching = this;
}

AllocationWatch::~AllocationWatch() {
  type_->tp_alloc = original_allocate;
  watching = nullptr;
}

PyObject* AllocationWatch::allocate(PyTypeObject* type, Py_ssize_t items) {
  PyObject* object = original_allocate(type, items);
  if (watching != nullptr) watching->born_.insert(object);
  return object;
}

}  // namespace fxx
