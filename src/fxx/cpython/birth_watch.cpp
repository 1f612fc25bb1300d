#include "fxx/cpython/birth_watch.h"

#include <utility>

namespace fxx {
namespace {

BirthWatch* watching = nullptr;
allocfunc original_allocate = nullptr;

}  // namespace

BirthWatch::BirthWatch(py::handle type) : type_(reinterpret_cast<PyTypeObject*>(type.ptr())) {
  original_allocate = std::exchange(type_->tp_alloc, allocate);
  watching = this;
}

BirthWatch::~BirthWatch() {
  type_->tp_alloc = original_allocate;
  watching = nullptr;
}

PyObject* BirthWatch::allocate(PyTypeObject* type, Py_ssize_t items) {
  PyObject* object = original_allocate(type, items);
  if (watching != nullptr) watching->born_.insert(object);
  return object;
}

}  // namespace fxx
