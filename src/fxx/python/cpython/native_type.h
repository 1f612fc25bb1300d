// A Python class whose instances hold a C++ `T` in line. It is leaner than a pybind11 class, which
// matters for objects that come by the hundred thousand. Instances take attributes and weak
// references, and cooperate with the cycle collector through `T::references`.
#pragma once

#include <pybind11/pybind11.h>

#include <structmember.h>

#include <array>
#include <cstddef>

#include "fxx/python/cpython/python.h"

namespace fxx {

template <class T>
class NativeType {
 public:
  /// Makes the class, under a name such as `fxx.node.Node`. `T::references(f)` must call `f` on
  /// each `py::object` that it holds, and `T::clear()` drop enough of them to break any cycle.
  static py::handle define(const char* name, const char* doc) {
    static std::array members = {
        PyMemberDef{"__dictoffset__", T_PYSSIZET, offsetof(Header, dict), READONLY, nullptr},
        PyMemberDef{"__weaklistoffset__", T_PYSSIZET, offsetof(Header, weakrefs), READONLY,
                    nullptr},
        PyMemberDef{}};
    static std::array properties = {
        PyGetSetDef{"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, nullptr, nullptr},
        PyGetSetDef{}};
    std::array slots = {slot(Py_tp_new, &create),
                        slot(Py_tp_dealloc, &destroy),
                        slot(Py_tp_traverse, &traverse),
                        slot(Py_tp_clear, &clear),
                        slot(Py_tp_members, members.data()),
                        slot(Py_tp_getset, properties.data()),
                        slot(Py_tp_doc, const_cast<char*>(doc)),
                        PyType_Slot{}};
    PyType_Spec spec = {name, sizeof(Header) + sizeof(T), 0,
                        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
                        slots.data()};
    return type_ = own(PyType_FromSpec(&spec)).release();
  }

  static py::handle type() { return type_; }
  static bool holds(py::handle object) { return is_instance(object, type_); }
  static py::object make(py::handle type = type_) {
    return own(create(as_type(type), nullptr, nullptr));
  }

  /// Throws a TypeError for an object of another class.
  static T& of(py::handle object) {
    if (!holds(object)) {
      throw py::type_error("expected a " + qualified_type_name(type_) + ", but got a " +
                           qualified_type_name(py::type::handle_of(object)));
    }
    return value(object.ptr());
  }
  static py::handle object_of(const T& held) {
    return &(reinterpret_cast<Header*>(const_cast<T*>(&held)) - 1)->base;
  }

 private:
  struct Header {
    PyObject base;
    PyObject* dict;
    PyObject* weakrefs;
  };
  static Header* header(PyObject* self) { return reinterpret_cast<Header*>(self); }
  static T& value(PyObject* self) { return *reinterpret_cast<T*>(header(self) + 1); }

  template <class Pointer>
  static PyType_Slot slot(int id, Pointer pointer) {
    return {id, reinterpret_cast<void*>(pointer)};
  }

  static PyObject* create(PyTypeObject* type, PyObject* /*args*/, PyObject* /*kwargs*/) {
    PyObject* self = type->tp_alloc(type, 0);
    if (self != nullptr) new (&value(self)) T();
    return self;
  }

  static void destroy(PyObject* self) {
    PyTypeObject* type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    if (header(self)->weakrefs != nullptr) PyObject_ClearWeakRefs(self);
    Py_CLEAR(header(self)->dict);
    value(self).~T();
    type->tp_free(self);
    Py_DECREF(type);
  }

  static int traverse(PyObject* self, visitproc visit, void* arg) {
    int status = 0;
    const auto each = [&](py::handle held) {
      if (held && status == 0) status = visit(held.ptr(), arg);
    };
    each(py::type::handle_of(self));
    each(header(self)->dict);
    value(self).references(each);
    return status;
  }

  static int clear(PyObject* self) {
    Py_CLEAR(header(self)->dict);
    value(self).clear();
    return 0;
  }

  static inline py::handle type_;
};

/// Adds methods and properties to a class, as `py::class_` would.
class Members {
 public:
  explicit Members(py::handle type) : type_(type) {}

  template <class F, class... Extra>
  Members& method(const char* name, F&& f, const Extra&... extra) {
    // pybind11 would take a function called `__init__` for the constructor of a class of its own.
    const char* shown = std::string_view(name) == "__init__" ? "init" : name;
    py::setattr(
        type_, name,
        py::cpp_function(std::forward<F>(f), py::name(shown), py::is_method(type_), extra...));
    return *this;
  }

  /// `kGet` takes the instance, and `kSet` the instance and a value. These skip pybind11's
  /// dispatcher, which would triple the cost of a loop over nodes.
  template <auto kGet, auto kSet = nullptr>
  Members& property(const char* name, const char* doc = nullptr) {
    static PyGetSetDef definition = {
        name, [](PyObject* self, void*) { return guarded([&] { return kGet(self); }); }, nullptr,
        doc, nullptr};
    if constexpr (!std::is_null_pointer_v<decltype(kSet)>) {
      definition.set = [](PyObject* self, PyObject* value, void*) {
        const auto done = py::reinterpret_steal<py::object>(guarded([&] {
          if (value == nullptr) throw py::attribute_error("this attribute cannot be deleted");
          kSet(self, value);
          return py::none();
        }));
        return done ? 0 : -1;
      };
    }
    py::setattr(type_, name, own(PyDescr_NewGetSet(as_type(type_), &definition)));
    return *this;
  }

 private:
  py::handle type_;
};

}  // namespace fxx
