#include "fxx/python/objects/arguments.h"

#include <c10/util/overloaded.h>

#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"

namespace fxx {
namespace {

using Kind = Sequence::Kind;

bool is_named_tuple(py::handle object) {
  static const py::handle make = interned("_make");
  return PyTuple_Check(object.ptr()) &&
         _PyType_Lookup(Py_TYPE(object.ptr()), make.ptr()) != nullptr;
}

/// Other subclasses of tuple, such as `torch.Size`, are constants.
std::optional<Kind> kind_of(py::handle object) {
  PyObject* raw = object.ptr();
  if (PyTuple_CheckExact(raw)) return Kind::Tuple;
  if (PyList_Check(raw)) return Kind::List;
  if (PyDict_Check(raw)) return Kind::Dict;
  if (PySlice_Check(raw)) return Kind::Slice;
  return is_named_tuple(object) ? std::optional(Kind::NamedTuple) : std::nullopt;
}

/// The items as a `Sequence` lists them. They are copied out, as a callback may change a list.
py::tuple parts_of(py::handle container, Kind kind) {
  if (kind == Kind::Tuple || kind == Kind::List)
    return own<py::tuple>(PySequence_Tuple(container.ptr()));
  py::list parts;
  if (kind == Kind::Dict) {
    for (const py::handle pair : own(PyMapping_Items(container.ptr()))) {
      for (const py::handle part : pair) parts.append(part);
    }
  } else if (kind == Kind::Slice) {
    for (const py::handle bound : bounds_of(container)) parts.append(bound);
  } else {
    parts.append(py::type::handle_of(container));
    for (const py::handle item : items_of(container)) parts.append(item);
  }
  return parts;
}

py::object assemble(Kind kind, py::tuple parts, Mutability mutability) {
  const std::span<PyObject* const> items = items_of(parts);
  const bool frozen = mutability == Mutability::Immutable;
  switch (kind) {
    case Kind::Tuple: return parts;
    case Kind::List: return frozen ? hooks().immutable_list(parts) : py::list(parts);
    case Kind::Slice: return own(PySlice_New(items[0], items[1], items[2]));
    case Kind::NamedTuple:
      return py::handle(items[0]).attr("_make")(parts[py::slice(1, std::nullopt, std::nullopt)]);
    case Kind::Dict: break;
  }
  py::object dict = frozen ? hooks().immutable_dict() : py::dict();
  for (size_t i = 0; i < items.size(); i += 2)
    check(PyDict_SetItem(dict.ptr(), items[i], items[i + 1]));
  return dict;
}

}  // namespace

Argument to_argument(py::handle object) {
  if (NodeObject::holds(object)) return NodeObject::of(object).node;
  const std::optional<Kind> kind = kind_of(object);
  if (!kind) {
    if (is_instance(object, hooks().Proxy))
      throw py::type_error("an argument of a node cannot be a Proxy; give its .node");
    return to_constant(object);
  }
  const Nesting nesting;
  return Sequence{*kind, to_arguments(parts_of(object, *kind))};
}

Arguments to_arguments(py::handle args) {
  Arguments converted;
  if (args.is_none()) return converted;
  if (!PyTuple_Check(args.ptr()) && !PyList_Check(args.ptr())) {
    throw py::type_error(c10::str("args must be a tuple, but is a ", Py_TYPE(args.ptr())->tp_name));
  }
  const py::tuple items = parts_of(args, Kind::Tuple);
  converted.reserve(items.size());
  for (const py::handle item : items_of(items)) converted.push_back(to_argument(item));
  return converted;
}

Keywords to_keywords(py::handle kwargs) {
  Keywords converted;
  if (kwargs.is_none()) return converted;
  if (!PyDict_Check(kwargs.ptr()))
    throw py::type_error(
        c10::str("kwargs must be a dict, but is a ", Py_TYPE(kwargs.ptr())->tp_name));
  for (const auto [name, value] : borrow<py::dict>(kwargs)) {
    if (!PyUnicode_Check(name.ptr())) throw py::type_error("the keys of kwargs must be strings");
    converted.push_back({name.cast<std::string>(), to_argument(value)});
  }
  return converted;
}

py::object to_python(const Argument& argument, GraphObject& graph) {
  return argument.visit(c10::overloaded(
      [&](Node* node) { return graph.wrap(*node); },
      [&](const Sequence& sequence) {
        return assemble(sequence.kind, to_python(sequence.items, graph), Mutability::Immutable);
      },
      [](const auto& constant) { return to_python(constant); }));
}

py::tuple to_python(const Arguments& args, GraphObject& graph) {
  py::tuple items(args.size());
  for (size_t i = 0; i < items.size(); ++i) items[i] = to_python(args.at(i), graph);
  return items;
}

py::object to_python(const Keywords& kwargs, GraphObject& graph) {
  py::tuple parts(2 * kwargs.size());
  for (size_t i = 0; i < parts.size(); i += 2) {
    parts[i] = py::str(kwargs.at(i / 2).name);
    parts[i + 1] = to_python(kwargs.at(i / 2).value, graph);
  }
  return assemble(Kind::Dict, parts, Mutability::Immutable);
}

py::object map_items(py::handle container, Leaf f, Mutability mutability) {
  const std::optional<Kind> kind = kind_of(container);
  if (!kind) return {};
  const Nesting nesting;
  const py::tuple parts = parts_of(container, *kind);
  py::tuple mapped(parts.size());
  for (size_t i = 0; i < parts.size(); ++i) {
    const bool is_item = kind == Kind::Dict ? i % 2 == 1 : kind != Kind::NamedTuple || i > 0;
    mapped[i] = is_item ? f(parts[i]) : py::object(parts[i]);
  }
  return assemble(*kind, mapped, mutability);
}

py::object map_leaves(py::handle tree, Leaf f, Mutability mutability) {
  py::object mapped =
      map_items(tree, [&](py::handle item) { return map_leaves(item, f, mutability); }, mutability);
  return mapped ? mapped : f(tree);
}

py::handle find_leaf(py::handle tree, c10::function_ref<bool(py::handle)> test) {
  const std::optional<Kind> kind = kind_of(tree);
  if (!kind) return test(tree) ? tree : py::handle();
  const Nesting nesting;
  for (const py::handle part : parts_of(tree, *kind)) {
    if (const py::handle found = find_leaf(part, test)) return found;
  }
  return {};
}

}  // namespace fxx
