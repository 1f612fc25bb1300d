#include "fxx/python/cpython/allocation_watch.h"

#include <utility>

namespace fxx {
namespace {

AllocationWatch* watching = nullptr;
allocfunc original_allocate = nullptr;

}  // namespace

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
