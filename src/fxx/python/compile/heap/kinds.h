// Sorts Python's types by how C code reads and changes their instances. A class written in Python
// has the kind of its C base: whatever it adds is bytecode, which the engine watches.
#pragma once

#include <string_view>
#include <vector>

#include "fxx/python/cpython/python.h"

namespace fxx::compile {

enum class Kind : uint8_t {
  Value,  ///< Immutable, and holds no other object: a number, a string, a dtype.
  Tuple,
  FrozenSet,
  List,
  Deque,
  Dict,
  Set,
  Holder,   ///< Its members never change: a method, a slice, a property, a partial.
  Builtin,  ///< A C function or descriptor.
  Function,
  Cell,
  Type,
  Module,
  Instance,  ///< All its state is in attributes.
  Exception,
  ThreadLocal,
  ContextVar,
  Tensor,
  Generator,  ///< Of random numbers, for tensors.
  Opaque,     ///< Only its own C code knows its state.
  Frame,      ///< Not that of any class: a generator whose state is taken for its contents.
};

constexpr bool is_container(Kind kind) { return kind >= Kind::Tuple && kind <= Kind::Set; }
constexpr bool is_mutable_container(Kind kind) { return kind >= Kind::List && kind <= Kind::Set; }
constexpr bool can_refill(Kind kind) { return is_mutable_container(kind) || kind == Kind::Frame; }

/// C code makes the others out of sight, but never hands out an old one that holds anything new.
constexpr bool needs_known_birth(Kind kind) {
  return is_mutable_container(kind) || kind == Kind::Instance || kind == Kind::Function ||
         kind == Kind::Cell || kind == Kind::Module || kind == Kind::ThreadLocal ||
         kind == Kind::ContextVar || kind == Kind::Generator;
}

using Objects = std::vector<py::object>;

inline std::span<PyObject* const> pointers_to(std::span<const py::object> objects) {
  return {reinterpret_cast<PyObject* const*>(objects.data()), objects.size()};
}

bool is_python_class(const PyTypeObject* type);
PyTypeObject* native_base(PyTypeObject* type);
Kind classify(PyTypeObject* type);

/// The commonest values, told without a table.
inline bool is_atom(py::handle object) {
  const PyTypeObject* type = Py_TYPE(object.ptr());
  return type == &PyLong_Type || type == &PyUnicode_Type || type == &PyBool_Type ||
         type == &PyFloat_Type || object.is_none();
}

inline py::handle as_object(const PyTypeObject* type) {
  return reinterpret_cast<PyObject*>(const_cast<PyTypeObject*>(type));
}

/// By the name that C gives the type.
inline bool has_type(py::handle object, std::string_view name) {
  return Py_TYPE(object.ptr())->tp_name == name;
}

/// Whether it is a method of a C class, not yet bound.
inline bool is_descriptor(py::handle callee) {
  return Py_IS_TYPE(callee.ptr(), &PyMethodDescr_Type) ||
         Py_IS_TYPE(callee.ptr(), &PyWrapperDescr_Type);
}

inline bool is_immutable_type(py::handle type) {
  return PyType_HasFeature(as_type(type), Py_TPFLAGS_IMMUTABLETYPE) != 0;
}

inline int64_t address_of(const void* pointer) { return reinterpret_cast<intptr_t>(pointer); }

/// The field of an object at an offset in bytes, which may hold null.
inline PyObject*& member_at(py::handle object, Py_ssize_t offset) {
  return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object.ptr()) + offset);
}

struct Member {
  Py_ssize_t offset;
  const char* name;
};
/// The fields of a holder, or the slots of an instance.
std::vector<Member> members_of(PyTypeObject* type);

// These bypass whatever a subclass overrides. A dict's keys and values take turns.
Objects contents_of(py::handle container, Kind kind);
Py_ssize_t size_of(py::handle container, Kind kind);
void refill(py::handle container, Kind kind, std::span<PyObject* const> contents);

/// Whether no program could tell two constants apart, but by their addresses.
bool same_value(py::handle a, py::handle b);
/// Whether they are one object, both null, or equal numbers or strings.
inline bool is_interchangeable(py::handle a, py::handle b) {
  return a.is(b) || (a && b && is_atom(a) && same_value(a, b));
}

}  // namespace fxx::compile
