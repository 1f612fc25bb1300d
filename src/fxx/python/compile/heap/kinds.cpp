#include "fxx/python/compile/heap/kinds.h"

#include <structmember.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "fxx/ir/words.h"
#include "fxx/python/cpython/generators.h"

namespace fxx::compile {
namespace {

/// By the name that C gives the type. A C subclass of one of these is opaque unless it is listed.
constexpr auto kKinds = std::to_array<std::pair<Kind, Words>>({
    {Kind::Instance, Words("object types.SimpleNamespace typing.Generic fxx._C.Compiled")},
    {Kind::Value,
     Words("NoneType bool int float complex str bytes range ellipsis NotImplementedType code "
           "re.Pattern torch.dtype torch.device torch.layout torch.memory_format torch.qscheme "
           "torch.finfo torch.iinfo SDPBackend torch._C._distributed.Shard "
           "torch._C._distributed.StridedShard torch._C._distributed.Replicate "
           "torch._C._distributed.Partial")},
    {Kind::List, Words("list")},
    {Kind::Dict, Words("dict collections.OrderedDict collections.defaultdict")},
    {Kind::Set, Words("set")},
    {Kind::FrozenSet, Words("frozenset")},
    {Kind::Deque, Words("collections.deque")},
    {Kind::Function, Words("function")},
    {Kind::Cell, Words("cell")},
    {Kind::Module, Words("module")},
    {Kind::Holder,
     Words("method slice property classmethod staticmethod super mappingproxy functools.partial "
           "instancemethod types.GenericAlias types.UnionType typing.Union method-wrapper "
           "string.templatelib.Template string.templatelib.Interpolation")},
    {Kind::Builtin,
     Words("builtin_function_or_method builtin_method method_descriptor classmethod_descriptor "
           "wrapper_descriptor getset_descriptor member_descriptor _collections._tuplegetter "
           "collections._tuplegetter operator.itemgetter operator.attrgetter "
           "torch._C._VariableFunctionsClass typing.TypeVar typing.ParamSpec")},
    {Kind::ThreadLocal, Words("_thread._local")},
    {Kind::ContextVar, Words("_contextvars.ContextVar")},
    {Kind::Tensor, Words("torch._C.TensorBase")},
    {Kind::Generator, Words("torch._C.Generator")},
});

bool has_base_named(const PyTypeObject* type, Words names) {
  for (; type != nullptr; type = type->tp_base) {
    if (names.contains(type->tp_name)) return true;
  }
  return false;
}

bool is_numpy_number(const PyTypeObject* type) {
  return has_base_named(type, Words("numpy.number numpy.bool numpy.bool_"));
}

py::handle deque_type() {
  static const py::handle type = import_forever("collections", "deque");
  return type;
}

Objects drain(const py::object& iterator) {
  Objects items;
  for (const py::handle item : iterator) items.push_back(borrow(item));
  return items;
}

Objects dict_contents(py::handle dict) {
  Objects items;
  items.reserve(2 * PyDict_GET_SIZE(dict.ptr()));
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  if (!PyODict_Check(dict.ptr())) {
    for (Py_ssize_t at = 0; PyDict_Next(dict.ptr(), &at, &key, &value) != 0;) {
      items.push_back(borrow(key));
      items.push_back(borrow(value));
    }
    return items;
  }
  // It keeps an order of its own.
  for (py::object& ordered : drain(own(PyODict_Type.tp_iter(dict.ptr())))) {
    value = PyDict_GetItemWithError(dict.ptr(), ordered.ptr());
    if (value == nullptr) throw py::key_error("a key of an OrderedDict has changed");
    items.push_back(std::move(ordered));
    items.push_back(borrow(value));
  }
  return items;
}

bool has_keys(py::handle dict, std::span<PyObject* const> contents) {
  const Objects present = dict_contents(dict);
  if (present.size() != contents.size()) return false;
  for (size_t i = 0; i < present.size(); i += 2) {
    if (present[i].ptr() != contents[i] &&
        !(is_atom(present[i]) && same_value(present[i], contents[i]))) {
      return false;
    }
  }
  return true;
}

}  // namespace

bool is_python_class(const PyTypeObject* type) {
  static const traverseproc of_python_classes =
      as_type(import_forever("abc", "ABCMeta"))->tp_traverse;
  return type->tp_traverse == of_python_classes;
}

PyTypeObject* native_base(PyTypeObject* type) {
  while (is_python_class(type)) type = type->tp_base;
  return type;
}

Kind classify(PyTypeObject* type) {
  if (PyType_FastSubclass(type, Py_TPFLAGS_TYPE_SUBCLASS)) return Kind::Type;
  if (PyType_FastSubclass(type, Py_TPFLAGS_TUPLE_SUBCLASS)) return Kind::Tuple;
  if (PyType_FastSubclass(type, Py_TPFLAGS_BASE_EXC_SUBCLASS)) return Kind::Exception;
  if (has_base_named(type, Words("torch._C.TensorBase"))) return Kind::Tensor;
  const PyTypeObject* base = native_base(type);
  for (const auto& [kind, names] : kKinds) {
    if (names.contains(base->tp_name)) return kind;
  }
  return is_numpy_number(base) ? Kind::Value : Kind::Opaque;
}

std::vector<Member> members_of(PyTypeObject* type) {
  // These two have a field that they do not declare.
  if (type == &PyDictProxy_Type) return {{sizeof(PyObject), "mapping"}};
  std::vector<Member> members;
  if (std::string_view(type->tp_name) == "method-wrapper")
    members.push_back({sizeof(PyObject), "descriptor"});
  for (; type != nullptr; type = type->tp_base) {
    for (const PyMemberDef* m = type->tp_members; m != nullptr && m->name != nullptr; ++m) {
      if (m->type == T_OBJECT || m->type == T_OBJECT_EX) members.push_back({m->offset, m->name});
    }
  }
  return members;
}

Objects contents_of(py::handle container, Kind kind) {
  switch (kind) {
    case Kind::Dict: return dict_contents(container);
    case Kind::Frame: return generator_state(container);
    case Kind::Deque: return drain(own(as_type(deque_type())->tp_iter(container.ptr())));
    case Kind::Set:
    case Kind::FrozenSet: return drain(own(PySet_Type.tp_iter(container.ptr())));
    default: break;
  }
  Objects items;
  items.reserve(Py_SIZE(container.ptr()));
  for (const py::handle item : items_of(container)) items.push_back(borrow(item));
  return items;
}

Py_ssize_t size_of(py::handle container, Kind kind) {
  if (kind == Kind::Dict) return PyDict_GET_SIZE(container.ptr());
  if (kind == Kind::Frame) return std::ssize(generator_state(container));
  if (kind == Kind::Set || kind == Kind::FrozenSet) return PySet_GET_SIZE(container.ptr());
  return Py_SIZE(container.ptr());
}

void refill(py::handle container, Kind kind, std::span<PyObject* const> contents) {
  PyObject* raw = container.ptr();
  PyTypeObject* base = native_base(Py_TYPE(raw));
  if (kind == Kind::Frame) return set_generator_state(container, contents);
  // A loop may be under way, and goes on as long as a deque keeps its length and a dict its keys.
  if (kind == Kind::Deque && size_of(container, kind) == std::ssize(contents)) {
    for (Py_ssize_t i = 0; i < std::ssize(contents); ++i)
      check(base->tp_as_sequence->sq_ass_item(raw, i, contents[i]));
    return;
  }
  const bool keeps_keys = kind == Kind::Dict && has_keys(container, contents);
  if (size_of(container, kind) > 0 && !keeps_keys) as_object(base).attr("clear")(container);
  for (size_t i = 0; i < contents.size(); ++i) {
    if (kind == Kind::Dict) {
      check(base->tp_as_mapping->mp_ass_subscript(raw, contents[i], contents[i + 1]));
      ++i;
    } else if (kind == Kind::Deque) {
      deque_type().attr("append")(container, py::handle(contents[i]));
    } else {
      check(kind == Kind::Set ? PySet_Add(raw, contents[i]) : PyList_Append(raw, contents[i]));
    }
  }
}

bool same_value(py::handle a, py::handle b) {
  if (a.is(b)) return true;
  PyTypeObject* type = Py_TYPE(a.ptr());
  if (type != Py_TYPE(b.ptr())) return false;
  if (PyTuple_Check(a.ptr())) return std::ranges::equal(items_of(a), items_of(b), same_value);
  if (PyRange_Check(a.ptr())) return py::repr(a).equal(py::repr(b));
  const PyTypeObject* base = native_base(type);
  const bool is_text_or_integer = base == &PyLong_Type || base == &PyUnicode_Type;
  if (!is_text_or_integer && (base == &PyFloat_Type || base == &PyComplex_Type)) {
    // `==` would confuse the two zeros, and find no NaN.
    return std::memcmp(a.ptr() + 1, b.ptr() + 1, base->tp_basicsize - sizeof(PyObject)) == 0;
  }
  if (!is_text_or_integer && is_numpy_number(base))
    return a.attr("tobytes")().equal(b.attr("tobytes")());
  return base->tp_richcompare != nullptr &&
         own(base->tp_richcompare(a.ptr(), b.ptr(), Py_EQ)).ptr() == Py_True;
}

}  // namespace fxx::compile
