// Attribute lookup, as `object`, `type`, `super` and modules do it.
#include <Python.h>

#include <structmember.h>

#include "fxx/ir/words.h"
#include "fxx/python/compile/guards/torch_function.h"
#include "fxx/python/compile/heap/access.h"
#include "fxx/python/compile/rules/support.h"
#include "fxx/python/convert/values.h"

namespace fxx::compile {
namespace {

/// Guards on a tensor fix these, also for all that is computed from it.
constexpr Words kTensorFacts(
    "dtype device layout ndim requires_grad is_cpu is_cuda is_xpu is_mps is_xla "
    "is_mtia is_ipu is_maia is_vulkan is_meta is_sparse is_sparse_csr is_mkldnn is_quantized "
    "is_nested itemsize T H mT mH real imag");

bool is_data_descriptor(py::handle object) {
  return object && Py_TYPE(object.ptr())->tp_descr_get != nullptr &&
         Py_TYPE(object.ptr())->tp_descr_set != nullptr;
}

/// The field behind a descriptor, if it holds an object.
const PyMemberDef* object_member(py::handle descriptor) {
  if (!Py_IS_TYPE(descriptor.ptr(), &PyMemberDescr_Type)) return nullptr;
  const PyMemberDef* member = reinterpret_cast<PyMemberDescrObject*>(descriptor.ptr())->d_member;
  return member->type == T_OBJECT || member->type == T_OBJECT_EX ? member : nullptr;
}

bool is_native_property(py::handle descriptor) {
  return Py_IS_TYPE(descriptor.ptr(), &PyGetSetDescr_Type) ||
         Py_IS_TYPE(descriptor.ptr(), &PyMemberDescr_Type);
}

bool applies_to(py::handle descriptor, py::handle object) {
  return object && PyObject_TypeCheck(object.ptr(), PyDescr_TYPE(descriptor.ptr())) != 0;
}

/// Whether it is one of these methods of `dict`, as in `__getattr__ = dict.get`.
bool is_dict_method(py::handle method, Words names) {
  return is_descriptor(method) && PyDescr_TYPE(method.ptr()) == &PyDict_Type &&
         names.contains(text_of(PyDescr_NAME(method.ptr())));
}

[[noreturn]] void refuse_attribute(py::handle object, py::handle name) {
  throw Refusal(Reason::OpaqueObject,
                c10::str('.', text_of(name), " of ", describe_object(object)));
}

}  // namespace

py::handle overridden(py::handle object, py::handle name) {
  PyTypeObject* type = Py_TYPE(object.ptr());
  if (!is_python_class(type)) return {};
  PyObject* method = _PyType_Lookup(type, name.ptr());
  return method != _PyType_Lookup(native_base(type), name.ptr()) ? method : nullptr;
}

py::handle Access::attribute(py::handle object, py::handle name) {
  static const py::handle get_attribute = interned("__getattribute__");
  if (is_atom(object)) return {};
  if (PyWeakref_CheckProxy(object.ptr())) return attribute(heap_.behind_proxy(object), name);
  if (Py_TYPE(object.ptr())->tp_getattro == PyObject_GenericGetAttr)
    return generic_attribute(object, heap_.kind_of(object), name);
  heap_.kind_of(object);
  const py::handle own_lookup = overridden(object, get_attribute);
  if (own_lookup && PyFunction_Check(own_lookup.ptr())) return {};
  const py::handle value = native_attribute(object, name);
  if (!value) fallback_attribute(object, name);
  return value;
}

py::handle Access::native_attribute(py::handle object, py::handle name) {
  static const py::handle module_fallback = interned("__getattr__");
  static const py::handle spec = interned("__spec__");
  static const py::handle has_location = interned("has_location");
  const Kind kind = heap_.kind_of(object);
  if (kind == Kind::Type) {
    type_attribute(object, name);
    return {};
  }
  if (Py_IS_TYPE(object.ptr(), &PySuper_Type)) {
    const py::object self = object.attr("__self__");
    if (!self.is_none()) super_attribute(object.attr("__thisclass__"), self, name);
    return {};
  }
  if (PyMethod_Check(object.ptr()) && _PyType_Lookup(&PyMethod_Type, name.ptr()) == nullptr)
    return attribute(PyMethod_GET_FUNCTION(object.ptr()), name);
  if (Py_IS_TYPE(object.ptr(), &Py_GenericAliasType)) attribute(object.attr("__origin__"), name);
  if (kind == Kind::Opaque &&
      native_base(Py_TYPE(object.ptr()))->tp_getattro != PyObject_GenericGetAttr)
    refuse_attribute(object, name);
  warm_up(object, kind, name, recorder_);
  const py::handle value = generic_attribute(object, kind, name);
  if (!value && kind == Kind::Module) {
    const py::handle globals = heap_.instance_dict(object, kind, /*make=*/true);
    // From Python 3.13, the error for a missing name asks a property of the spec.
    const py::handle found =
        heap_.entry(globals, module_fallback) ? py::handle() : heap_.entry(globals, spec);
    if (found && !found.is_none()) generic_attribute(found, heap_.kind_of(found), has_location);
  }
  return value;
}

py::handle Access::generic_attribute(py::handle object, Kind kind, py::handle name) {
  const py::handle in_class = heap_.class_attribute(py::type::handle_of(object), name);
  if (!is_data_descriptor(in_class)) {
    // An opaque call may have changed it, but not its methods.
    const bool is_hidden = kind == Kind::Tensor && heap_.is_new_wrapper(object)
                               ? !own_attribute(object, name)
                               : heap_.is_fresh(object) && heap_.is_tainted(object, {});
    const py::handle dict =
        in_class && is_hidden ? py::handle() : heap_.instance_dict(object, kind, /*make=*/false);
    if (const py::handle value = dict ? heap_.entry(dict, name) : py::handle()) return value;
  }
  if (!in_class || Py_TYPE(in_class.ptr())->tp_descr_get == nullptr) return in_class;
  get_through(in_class, object, name);
  return {};
}

void Access::fallback_attribute(py::handle object, py::handle name) {
  static const py::handle get_attr = interned("__getattr__");
  const py::handle fallback = overridden(object, get_attr);
  if (!fallback || PyFunction_Check(fallback.ptr())) return;
  if (!is_dict_method(fallback, Words("get __getitem__"))) refuse_attribute(object, name);
  native_item(object, name);
}

void Access::type_attribute(py::handle type, py::handle name) {
  heap_.adopt_known(type);
  const py::handle in_metaclass = heap_.class_attribute(py::type::handle_of(type), name);
  if (is_data_descriptor(in_metaclass)) return get_through(in_metaclass, type, name);
  if (const py::handle value = heap_.class_attribute(type, name))
    return get_through(value, {}, name);
  if (in_metaclass) get_through(in_metaclass, type, name);
}

void Access::super_attribute(py::handle start, py::handle self, py::handle name) {
  const bool on_class = PyType_Check(self.ptr()) && PyType_Check(start.ptr()) &&
                        PyType_IsSubtype(as_type(self), as_type(start)) != 0;
  const py::handle type = on_class ? self : py::type::handle_of(self);
  if (!PyType_Check(start.ptr()) || PyType_IsSubtype(as_type(type), as_type(start)) == 0)
    refuse_attribute(self, name);
  if (const py::handle value = heap_.class_attribute(type, name, start))
    get_through(value, on_class ? py::handle() : self, name);
}

void Access::get_through(py::handle descriptor, py::handle object, py::handle name) {
  static const py::handle get = interned("__get__");
  const PyTypeObject* type = Py_TYPE(descriptor.ptr());
  if (type == &PyFunction_Type || type == &PyMethodDescr_Type || type->tp_descr_get == nullptr)
    return;
  if (is_native_property(descriptor)) {
    if (!applies_to(descriptor, object)) return;
    if (const PyMemberDef* member = object_member(descriptor);
        member && text_of(name) != "__dict__") {
      heap_.member(object, member->offset, name);
      return;
    }
    return getter(descriptor, object, name);
  }
  const Kind kind = heap_.kind_of(descriptor);
  if (overridden(descriptor, get) || !object) return;
  if (PyObject_TypeCheck(descriptor.ptr(), &PyProperty_Type)) {
    const py::object read = descriptor.attr("fget");
    // pybind11's properties are its C functions.
    if (!read.is_none() && !PyFunction_Check(read.ptr())) refuse_attribute(object, name);
  } else if (kind == Kind::Opaque && !is_cached_function(descriptor)) {
    refuse_attribute(object, name);
  }
}

void Access::getter(py::handle descriptor, py::handle object, py::handle name) {
  const std::string_view text = text_of(PyDescr_NAME(descriptor.ptr()));
  const Kind kind = heap_.kind_of(object);
  if (text == "__class__") return;
  if (text == "__dict__") {
    if (kind != Kind::Type) {
      heap_.instance_dict(object, kind, /*make=*/true);
      return;
    }
    if (!is_immutable_type(object)) {
      heap_.class_dict(object);
      return;
    }
    // It never changes, and so needs no more guards than a fresh one.
    return heap_.note_fresh(viewed_dict(py::object(object.attr("__dict__"))));
  }
  if (kind == Kind::Tensor) return tensor_getter(descriptor, object, name);
  if (kind == Kind::Cell) return cell(object, name);
  const bool is_known = kind == Kind::Opaque ? heap_.find(object) == nullptr &&
                                                   has_plain_getters(Py_TYPE(object.ptr()))
                                             : text != "__weakref__";
  if (!is_known) refuse_attribute(object, name);
  if (kind == Kind::Value) return heap_.settle(object);
  heap_.read(object, kind, name);
  heap_.probe(object, descriptor);
  // Some getters make their dict when first asked.
  if (heap_.find(object) == nullptr && text == "__annotations__") {
    await_result([this](py::handle result) { heap_.note_fresh(result); });
  }
}

void Access::track_shape(py::handle tensor, py::handle result) {
  if (PyBool_Check(result.ptr())) return;  // It was `hasattr`.
  if (!is_shape(result)) return require_tensor(tensor, ".shape");
  heap_.numbers().track_sizes(tensor, result);
}

/// Its `is_leaf` or its `grad_fn`.
void Access::read_history(py::handle descriptor, py::handle tensor, py::handle name) {
  recorder_.speculate_unique(as_tensor(tensor));
  if (text_of(PyDescr_NAME(descriptor.ptr())) == "is_leaf" || as_tensor(tensor).is_leaf()) return;
  // Which kernel made a tensor, and so the class of its node, may follow its sizes.
  if (recorder_.mutations().irreversible) refuse_attribute(tensor, name);
  if (heap_.find(tensor) != nullptr) {
    heap_.probe(tensor, descriptor);
  } else {
    require_tensor(tensor, ".grad_fn");
  }
}

void Access::tensor_getter(py::handle descriptor, py::handle tensor, py::handle name) {
  static const Operator& data = Operator::named("aten::data");
  const std::string_view text = text_of(PyDescr_NAME(descriptor.ptr()));
  require_tensor(tensor, text == "nbytes" ? ".nbytes" : "");
  if (!kTensorFacts.contains(text) &&
      !Words("shape grad is_leaf grad_fn data nbytes").contains(text))
    refuse_attribute(tensor, name);
  if (has_torch_function(tensor)) return;  // If the handler reads it, it comes here again.
  if (text == "shape") {
    if (heap_.phase() == Phase::Program && recorder_.sizing_of(as_tensor(tensor)) != Sizing::Fixed)
      await_result([this, held = borrow(tensor)](py::handle result) { track_shape(held, result); });
  } else if (text == "grad") {
    if (heap_.find(tensor) != nullptr && !as_tensor(tensor).is_leaf())
      refuse_attribute(tensor, name);
    if (side_effects_.has_first_gradient(tensor)) heap_.probe(tensor, descriptor);
  } else if (text == "is_leaf" || text == "grad_fn") {
    if (heap_.phase() == Phase::Program) read_history(descriptor, tensor, name);
  } else if (text == "data") {
    if (heap_.phase() != Phase::Program) return;
    await_result([this, source = borrow(tensor)](py::handle result) {
      if (is_tensor(result)) recorder_.record(data, {as_tensor(source)}, as_tensor(result));
    });
  }
}

void Access::set_attribute(py::handle object, py::handle name, py::handle value) {
  static const py::handle set = interned("__setattr__");
  static const py::handle remove = interned("__delattr__");
  if (heap_.phase() != Phase::Repeated) heap_.kind_of(object);
  if (heap_.phase() == Phase::Program && PyWeakref_CheckProxy(object.ptr()))
    return set_attribute(heap_.behind_proxy(object), name, value);
  const py::handle own_store = overridden(object, value ? set : remove);
  if (!own_store ||
      own_store.ptr() == _PyType_Lookup(&PyBaseObject_Type, (value ? set : remove).ptr()))
    return set_native_attribute(object, name, value);
  if (PyFunction_Check(own_store.ptr())) return;
  if (!is_dict_method(own_store, Words("__setitem__ __delitem__"))) refuse_attribute(object, name);
  set_native_item(object, name, value);
}

void Access::set_native_attribute(py::handle object, py::handle name, py::handle value) {
  if (heap_.phase() == Phase::Repeated) {
    if (PyType_Check(object.ptr())) return side_effects_.set_class_attribute(object, name, value);
    const py::handle in_class = _PyType_Lookup(Py_TYPE(object.ptr()), name.ptr());
    if (const PyMemberDef* member = in_class ? object_member(in_class) : nullptr)
      return side_effects_.set_member(object, member->offset, name, value);
    PyObject* const* dict = _PyObject_GetDictPtr(object.ptr());
    return dict != nullptr && *dict != nullptr ? heap_.taint(*dict, name) : heap_.taint(object);
  }
  const Kind kind = heap_.kind_of(object);
  const py::handle in_class = heap_.class_attribute(py::type::handle_of(object), name);
  if (in_class && Py_TYPE(in_class.ptr())->tp_descr_set != nullptr)
    return set_through(in_class, object, name, value);
  if (kind == Kind::Type) {
    if (is_immutable_type(object)) return;
    const bool is_slot = text_of(name).starts_with("__") && text_of(name) != "__slotnames__";
    if (is_slot) refuse_attribute(object, name);
    return side_effects_.set_class_attribute(object, name, value);
  }
  if (kind == Kind::Opaque) return side_effects_.change_unknown(object);
  if (kind == Kind::Tensor && heap_.phase() == Phase::Program)
    recorder_.speculate_unique(as_tensor(object));
  if (const py::handle dict = heap_.instance_dict(object, kind, /*make=*/true))
    side_effects_.set_entry(dict, name, value);
}

/// Whether the assignment is sure to succeed on later calls too, when it comes after the graph.
bool Access::can_assign_gradient(py::handle tensor, py::handle value) {
  const auto is_fixed = [&](py::handle t) {
    return is_tensor(t) && recorder_.knows(as_tensor(t)) &&
           recorder_.sizing_of(as_tensor(t)) == Sizing::Fixed;
  };
  return heap_.find(tensor) != nullptr && as_tensor(tensor).is_leaf() &&
         !has_torch_function(tensor) &&
         (!value || value.is_none() || (is_fixed(tensor) && is_fixed(value)));
}

void Access::set_through(py::handle descriptor, py::handle object, py::handle name,
                         py::handle value) {
  static const py::handle set = interned("__set__");
  static const py::handle remove = interned("__delete__");
  const Kind kind = heap_.kind_of(object);
  if (!is_native_property(descriptor)) {
    if (heap_.kind_of(descriptor) == Kind::Builtin || overridden(descriptor, value ? set : remove))
      return;
    const py::object write = py::getattr(descriptor, value ? "fset" : "fdel", descriptor);
    if (!write.is_none() && !PyFunction_Check(write.ptr())) refuse_attribute(object, name);
    return;
  }
  if (!applies_to(descriptor, object)) return;
  if (const PyMemberDef* member = object_member(descriptor)) {
    if ((member->flags & READONLY) == 0)
      side_effects_.set_member(object, member->offset, name, value);
    return;
  }
  const std::string_view text = text_of(PyDescr_NAME(descriptor.ptr()));
  if (kind == Kind::Cell) return set_cell(object, value);
  if (kind == Kind::Tensor && heap_.phase() == Phase::Program) {
    if (text == "grad" && can_assign_gradient(object, value))
      return side_effects_.set_gradient(object, value ? value : py::handle(Py_None));
    if (text != "requires_grad") refuse_attribute(object, name);
    await_result([this, tensor = borrow(object)](py::handle) {
      recorder_.follow_requires_grad(as_tensor(tensor));
    });
    return require_tensor(object);
  }
  if (value) heap_.settle(value);
  side_effects_.change_unknown(object);
}

py::handle Access::module_attribute(py::handle module, py::handle name) {
  static const std::array kShelves = {interned("_parameters"), interned("_buffers"),
                                      interned("_modules")};
  const py::handle attributes = heap_.instance_dict(module, heap_.kind_of(module), /*make=*/true);
  for (const py::handle key : kShelves) {
    const py::handle member_dict = heap_.entry(attributes, key);
    if (!member_dict || is_python_class(Py_TYPE(member_dict.ptr())) ||
        !PyDict_Check(member_dict.ptr()))
      return {};
    if (const py::handle value = heap_.entry(member_dict, name)) return value;
  }
  return {};
}

void Access::global(py::handle globals, py::handle builtins, py::handle name) {
  if (!PyDict_CheckExact(globals.ptr()) || !PyDict_CheckExact(builtins.ptr()))
    throw Refusal(Reason::OpaqueObject, "globals that are not a plain dict");
  if (!heap_.entry(globals, name)) heap_.entry(builtins, name);
}

void Access::cell(py::handle cell, py::handle name) {
  heap_.member(cell, offsetof(PyCellObject, ob_ref), name);
}

void Access::set_cell(py::handle cell, py::handle value) {
  static const py::handle name = interned("cell_contents");
  side_effects_.set_member(cell, offsetof(PyCellObject, ob_ref), name, value);
}

}  // namespace fxx::compile
