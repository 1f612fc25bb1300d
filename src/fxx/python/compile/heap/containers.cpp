// Subscripts, iteration, comparison and arithmetic, as the built-in types do them.
#include "fxx/python/compile/heap/access.h"
#include "fxx/python/compile/rules/support.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/cpython/generators.h"

namespace fxx::compile {
namespace {

bool is_python_override(py::handle object, py::handle name) {
  const py::handle method = overridden(object, name);
  return method && PyFunction_Check(method.ptr());
}

/// Those of libraries hold names and the like, which would be guarded on each turn.
bool is_users_generator(py::handle object) {
  return PyGen_CheckExact(object.ptr()) && find_author(code_of_generator(object)) == Author::User;
}

}  // namespace

Kind Access::readable_kind(py::handle object) {
  const Kind kind = heap_.kind_of(object);
  if (kind == Kind::Tensor) require_tensor(object);
  if (kind == Kind::Value) heap_.settle(object);
  if (kind != Kind::Opaque || is_profiler_range(object)) return kind;
  const Outer* outer = heap_.find(object);
  if (outer != nullptr && heap_.phase() == Phase::Program && is_users_generator(object))
    side_effects_.open_generator(object);
  if (outer != nullptr && heap_.phase() == Phase::Opaque && PyIter_Check(object.ptr()) != 0)
    recorder_.note_irreversible();
  if (heap_.is_tainted(object, {}) || (outer != nullptr && outer->kind == Kind::Opaque))
    throw Refusal(Reason::OpaqueObject, describe_object(object));
  if (outer != nullptr) heap_.read(object, outer->kind);
  return kind;
}

void Access::require_tensor(py::handle tensor, std::string_view needs_size_for) {
  if (heap_.phase() != Phase::Program) return;
  if (!recorder_.knows(as_tensor(tensor))) {
    throw heap_.find(tensor) != nullptr ? Refusal(Reason::SpecialTensor, describe_object(tensor))
                                        : Refusal(Reason::UnknownObject, "a tensor");
  }
  if (needs_size_for.empty()) return;
  const Sizing sizing = recorder_.sizing_of(as_tensor(tensor));
  if (sizing == Sizing::ByData) throw Refusal(Reason::ReadsDataDependentSize, needs_size_for);
  if (sizing == Sizing::Varying) heap_.numbers().pin_inputs();
}

void Access::inspect_but_numbers(py::handle object) {
  const auto inspect_part = [&](py::handle part) {
    if (heap_.numbers().find(part) == nullptr) inspect(part);
  };
  if (!PyList_Check(object.ptr()) && !PyTuple_Check(object.ptr())) return inspect_part(object);
  iterate(object);
  std::ranges::for_each(contents_of(object, Kind::List), inspect_part);
}

void Access::inspect(py::handle object) {
  if (heap_.is_settled(object)) return;
  ska::flat_hash_set<const PyObject*> seen;
  inspect(object, /*addresses=*/false, seen);
}

void Access::reveal(py::handle object) {
  if (heap_.is_settled(object)) return;
  ska::flat_hash_set<const PyObject*> seen;
  inspect(object, /*addresses=*/true, seen);
}

void Access::inspect(py::handle object, bool addresses, ska::flat_hash_set<const PyObject*>& seen) {
  if (!object || heap_.is_settled(object)) return;
  const Kind kind = readable_kind(object);
  if (kind == Kind::Tensor || kind == Kind::Value) return;
  const Nesting nesting;
  const auto inspect_part = [&](py::handle part) { inspect(part, addresses, seen); };
  if (kind == Kind::Tuple) {
    std::ranges::for_each(items_of(object), inspect_part);
    return;
  }
  if (PySlice_Check(object.ptr())) {
    std::ranges::for_each(bounds_of(object), inspect_part);
    return;
  }
  if (!seen.insert(object.ptr()).second) return;
  PyTypeObject* base = native_base(Py_TYPE(object.ptr()));
  if (is_container(kind)) {
    iterate(object);
    std::ranges::for_each(contents_of(object, kind), inspect_part);
  } else if (kind == Kind::Holder) {
    for (const Member& member : members_of(base)) inspect_part(member_at(object, member.offset));
  } else if (kind == Kind::Exception) {
    static const py::handle name = interned("args");
    inspect_part(heap_.member(object, offsetof(PyBaseExceptionObject, args), name));
  } else if (kind == Kind::Instance && base->tp_richcompare != PyBaseObject_Type.tp_richcompare) {
    inspect_part(heap_.instance_dict(object, kind, /*make=*/true));  // A `SimpleNamespace`.
  } else if (kind == Kind::Type) {
    heap_.adopt_known(object);
  } else if (kind == Kind::Opaque) {
    inspect_part(viewed_dict(object));
  } else if (addresses && Py_TYPE(object.ptr())->tp_repr == base->tp_repr) {
    heap_.pin(object);
  }
}

void Access::iterate(py::handle iterable) {
  static const py::handle keys = interned("keys");
  if (heap_.is_settled(iterable)) return;
  const Kind kind = readable_kind(iterable);
  if (is_container(kind)) heap_.contents(iterable, kind);
  if (kind == Kind::Set || kind == Kind::FrozenSet) {
    // Addresses decide the order.
    for (const py::object& item : contents_of(iterable, kind)) heap_.pin(item);
  }
  if (Py_IS_TYPE(iterable.ptr(), &PyDictProxy_Type)) iterate(viewed_dict(iterable));
  // This is how C code tells a mapping.
  if (is_python_class(Py_TYPE(iterable.ptr())) && (kind == Kind::Instance || kind == Kind::Dict))
    heap_.class_attribute(py::type::handle_of(iterable), keys);
}

void Access::length(py::handle object) {
  const Kind kind = readable_kind(object);
  if (is_container(kind)) heap_.length(object, kind);
  if (Py_IS_TYPE(object.ptr(), &PyDictProxy_Type)) length(viewed_dict(object));
}

void Access::truth(py::handle object) {
  static const py::handle negate = import_forever("operator", "not_");
  const PyTypeObject* type = Py_TYPE(object.ptr());
  const Kind kind = heap_.kind_of(object);
  if (heap_.phase() == Phase::Program) {
    if (heap_.numbers().find(object) != nullptr) {
      heap_.numbers().apply(negate, {borrow(object)}, {});
      return;
    }
    if (kind == Kind::Tensor && recorder_.knows(as_tensor(object)) &&
        !recorder_.is_literal(as_tensor(object)))
      throw Refusal(Reason::ReadsData, "this branch");
  }
  if (is_container(kind)) return heap_.truth(object, kind);
  const bool is_always_true =
      (type->tp_as_number == nullptr || type->tp_as_number->nb_bool == nullptr) &&
      (type->tp_as_mapping == nullptr || type->tp_as_mapping->mp_length == nullptr) &&
      (type->tp_as_sequence == nullptr || type->tp_as_sequence->sq_length == nullptr);
  if (!is_always_true) length(object);
}

void Access::contains(py::handle container, py::handle item) {
  inspect(item);
  const Kind kind = readable_kind(container);
  if (Py_IS_TYPE(container.ptr(), &PyDictProxy_Type)) return contains(viewed_dict(container), item);
  if (kind == Kind::Dict && heap_.is_simple_key(item)) {
    heap_.has_entry(container, item);
    return;
  }
  const bool hashes = kind == Kind::Dict || kind == Kind::Set || kind == Kind::FrozenSet;
  if (hashes) {
    heap_.contents(container, kind);
  } else {
    inspect(container);
  }
}

void Access::entry(py::handle dict, py::handle key) {
  inspect(key);
  if (heap_.is_simple_key(key)) {
    heap_.entry(dict, key);
  } else {
    heap_.contents(dict, Kind::Dict);
  }
}

void Access::item(py::handle container, py::handle key) {
  static const py::handle get_item = interned("__getitem__");
  heap_.kind_of(container);
  if (!is_python_override(container, get_item)) native_item(container, key);
}

void Access::native_item(py::handle container, py::handle key) {
  const Kind kind = readable_kind(container);
  if (kind == Kind::Tensor) return tensor_index(container, key, 0);
  if (Py_IS_TYPE(container.ptr(), &PyDictProxy_Type)) return item(viewed_dict(container), key);
  if (kind == Kind::Dict) {
    entry(container, key);
    if (is_default_dict(container) && (!heap_.is_simple_key(key) || !heap_.entry(container, key)))
      missing_entry(container);
    return;
  }
  inspect(key);
  if (kind == Kind::Type) heap_.adopt_known(container);
  if (kind == Kind::List && PyLong_CheckExact(key.ptr()))
    return heap_.list_item(container, PyNumber_AsSsize_t(key.ptr(), nullptr));
  if (is_container(kind)) heap_.contents(container, kind);
}

void Access::missing_entry(py::handle dict) {
  static const py::handle name = interned("default_factory");
  const py::handle factory = heap_.member(dict, sizeof(PyDictObject), name);
  if (!factory || factory.is_none()) return;
  side_effects_.rewrite(dict, Kind::Dict);
  if (PyFunction_Check(factory.ptr())) return;
  if (!is_plain_factory(factory)) throw Refusal(Reason::UnknownCall, "this defaultdict's factory");
  await_result([this](py::handle result) {
    if (!is_atom(result) && heap_.find(result) == nullptr) heap_.note_fresh(result);
  });
}

void Access::tensor_index(py::handle tensor, py::handle index, int depth) {
  if (is_atom(index)) return inspect(index);
  if (PySlice_Check(index.ptr())) {
    // PyTorch leaves out a slice that happens to cover everything.
    const bool is_bounded = reinterpret_cast<PySliceObject*>(index.ptr())->stop != Py_None;
    require_tensor(tensor, is_bounded ? "a slice" : "");
  }
  const bool is_tuple = depth == 0 && PyTuple_Check(index.ptr());
  if (!is_tuple) {
    inspect(index);
    if (!is_tensor(index) && !PySlice_Check(index.ptr()) && holds_tensor(index))
      throw Refusal(Reason::ReadsData, "a list of tensors in a subscript");
    return;
  }
  for (const py::handle part : items_of(index)) tensor_index(tensor, part, depth + 1);
}

void Access::set_item(py::handle container, py::handle key, py::handle value) {
  static const py::handle set = interned("__setitem__");
  static const py::handle remove = interned("__delitem__");
  if (heap_.phase() != Phase::Repeated) heap_.kind_of(container);
  if (!is_python_override(container, value ? set : remove)) set_native_item(container, key, value);
}

void Access::set_native_item(py::handle container, py::handle key, py::handle value) {
  if (heap_.phase() == Phase::Repeated) {
    return PyDict_Check(container.ptr()) ? side_effects_.set_entry(container, key, value)
                                         : heap_.taint(container);
  }
  const Kind kind = heap_.kind_of(container);
  if (kind == Kind::Opaque) return side_effects_.change_unknown(container);
  if (kind == Kind::Tensor) {
    native_item(container, key);
    if (value) inspect(value);
    if (value && is_tensor(value) && recorder_.sizing_of(as_tensor(value)) == Sizing::Varying)
      heap_.numbers().pin_inputs();
    if (value && !is_tensor(value) && holds_tensor(value))
      throw Refusal(Reason::ReadsData, "assigning a list of tensors");
    return;
  }
  inspect(key);
  if (kind == Kind::Dict) return side_effects_.set_entry(container, key, value);
  if (value && PySlice_Check(key.ptr())) iterate(value);
  if (is_mutable_container(kind)) side_effects_.rewrite(container, kind);
}

void Access::update(py::handle target, py::handle operand) {
  static const py::handle extend = py::object(as_object(&PyList_Type).attr("extend")).release();
  const bool extends = PyList_CheckExact(target.ptr()) && !target.is(operand) &&
                       (PyList_CheckExact(operand.ptr()) || PyTuple_CheckExact(operand.ptr()));
  if (heap_.phase() == Phase::Repeated) {
    if (is_mutable_container(classify(Py_TYPE(target.ptr())))) heap_.taint(target);
    return;
  }
  const Kind kind = heap_.kind_of(target);
  if (kind == Kind::List || kind == Kind::Deque) {
    iterate(operand);
  } else {
    inspect(operand);
  }
  if (extends) return side_effects_.change(extend, {borrow(target), py::tuple(borrow(operand))});
  if (is_mutable_container(kind)) return side_effects_.rewrite(target, kind);
  inspect(target);
}

}  // namespace fxx::compile
