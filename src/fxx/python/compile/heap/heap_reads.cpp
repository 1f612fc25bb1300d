// The guard that each kind of read from an outer object needs.
#include <algorithm>

#include "fxx/python/compile/heap/heap.h"
#include "fxx/python/compile/rules/support.h"
#include "fxx/python/convert/signature.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/cpython/objects.h"
#include "fxx/python/cpython/patch.h"

namespace fxx::compile {
namespace {

/// Returns the class that defines it.
py::handle replace_class_attribute(py::handle type, py::handle name, py::handle value) {
  const auto owner = std::ranges::find_if(items_of(as_type(type)->tp_mro), [&](py::handle base) {
    return base.attr("__dict__").contains(name);
  });
  check(PyType_Type.tp_setattro(*owner, name.ptr(), value.ptr()));
  return *owner;
}

}  // namespace

Outer* Heap::read(py::handle object, Kind kind, py::handle key) {
  if (!taints_.empty() && is_tainted(object, key)) {
    if (phase_ != Phase::Program) return nullptr;
    throw Refusal(Reason::OutOfOrder, describe_object(object));
  }
  Outer* outer = find(object);
  if (outer == nullptr) {
    if (phase_ == Phase::Program && needs_known_birth(kind) && !is_fresh(object))
      throw Refusal(Reason::UnknownObject, describe_object(object));
    if (phase_ == Phase::Program && kind == Kind::Tensor && is_new_wrapper(object))
      throw Refusal(Reason::OpaqueObject, describe_object(object));
    return nullptr;
  }
  if (!outer->writes || !outer->writes->parts.overlap(key)) return outer;
  if (phase_ == Phase::Opaque) throw Refusal(Reason::OutOfOrder, describe_object(object));
  require_as_left(*outer);
  return key && outer->writes->parts.keys.contains(key) ? nullptr : outer;
}

void Heap::taint(py::handle object, py::handle key) {
  auto& [held, parts] = taints_[object.ptr()];
  held = borrow(object);
  // A fresh object is rebuilt whole, or not at all.
  parts.add(is_fresh(object) ? py::handle() : key);
}

bool Heap::is_tainted(py::handle object, py::handle key) const {
  const auto found = taints_.find(object.ptr());
  return found != taints_.end() && found->second.second.overlap(key);
}

void Heap::for_each_written(c10::function_ref<void(Outer&)> f) {
  for (Outer& outer : outers_) {
    if (outer.writes) f(outer);
  }
}

bool Heap::has_writes() const {
  return std::ranges::any_of(outers_,
                             [](const Outer& outer) { return static_cast<bool>(outer.writes); });
}

bool Heap::is_simple_key(py::handle key) {
  if (is_constant(key)) return true;
  // These hash by identity, or by a value that is guarded.
  const Kind kind = kind_of(key);
  const bool by_identity = Py_TYPE(key.ptr())->tp_hash == PyBaseObject_Type.tp_hash &&
                           Py_TYPE(key.ptr())->tp_richcompare == PyBaseObject_Type.tp_richcompare;
  return kind == Kind::Type
             ? by_identity
             : find(key) != nullptr && (by_identity || kind == Kind::Tensor || is_enum(key));
}

Command Heap::load_of_entry(const Outer& dict, py::handle key) {
  if (is_constant(key)) return {.code = Command::Item, .a = dict.reg, .constant = borrow(key)};
  return {.code = Command::ItemAt, .a = dict.reg, .b = register_of(key)};
}

/// Null if the entry needs no guard.
Heap::Slot* Heap::entry_slot(py::handle dict, py::handle key) {
  Outer* outer = read(dict, Kind::Dict, key);
  if (outer == nullptr || outer->whole) return nullptr;
  if (outer->writes && outer->writes->parts.all) {
    contents(dict, Kind::Dict);
    return nullptr;
  }
  if (const auto found = slots_.find({dict.ptr(), key.ptr()}); found != slots_.end())
    return &found->second;
  const Reg reg = guards_.load(load_of_entry(*outer, key));
  return &slots_.emplace(SlotKey(dict.ptr(), key.ptr()), Slot{reg, false}).first->second;
}

py::handle Heap::entry(py::handle dict, py::handle key) {
  const py::handle value = take_entry(dict, key);
  return is_shared_ ? as_last_seen(dict, key, value) : value;
}

py::handle Heap::take_entry(py::handle dict, py::handle key) {
  Slot* slot = entry_slot(dict, key);
  const py::handle value = dict_entry(dict, key);
  if (slot == nullptr || std::exchange(slot->adopted, true)) return value;
  const Reg reg = slot->reg;
  if (find(dict)->is_sealed) {
    adopt(value, reg);
    return value;
  }
  const py::object taken = take(value, reg);
  if (!taken.is(value)) check(PyDict_SetItem(dict.ptr(), key.ptr(), taken.ptr()));
  return taken.ptr();
}

bool Heap::has_entry(py::handle dict, py::handle key) {
  Slot* slot = entry_slot(dict, key);
  const bool found = static_cast<bool>(dict_entry(dict, key));
  if (slot != nullptr && !slot->adopted) {
    guards_.check({.code = found ? Command::Present : Command::Missing, .a = slot->reg});
    slot->adopted = !found;
  }
  return found;
}

bool Heap::entry_is_empty(py::handle dict, py::handle key) {
  const py::handle value = dict_entry(dict, key);
  if (!value || !(PyODict_CheckExact(value.ptr()) || PyDict_CheckExact(value.ptr()))) return false;
  const Slot* slot = find(value) == nullptr ? entry_slot(dict, key) : nullptr;
  if (slot != nullptr && PyDict_GET_SIZE(value.ptr()) == 0 && !is_tainted(value, {})) {
    guards_.check({.code = Command::EmptyDict, .a = slot->reg});
  } else {
    truth(entry(dict, key), Kind::Dict);
  }
  return PyDict_GET_SIZE(value.ptr()) == 0;
}

py::handle Heap::member(py::handle object, Py_ssize_t offset, py::handle name) {
  const py::handle value = take_member(object, offset, name);
  return is_shared_ ? as_last_seen(object, py::int_(offset), value) : value;
}

py::handle Heap::take_member(py::handle object, Py_ssize_t offset, py::handle name) {
  PyObject*& value = member_at(object, offset);
  const Outer* outer = read(object, kind_of(object), py::int_(offset));
  if (outer == nullptr || !slots_.emplace(SlotKey(object.ptr(), &value), Slot()).second)
    return value;
  const Reg reg = guards_.load(
      {.code = Command::Member, .a = outer->reg, .number = offset, .constant = borrow(name)});
  // A call from C has copied the defaults before the engine sees the function.
  if (outer->kind == Kind::Function) {
    adopt(value, reg);
    return value;
  }
  py::object taken = take(value, reg);
  if (taken.ptr() != value) Py_SETREF(value, taken.release().ptr());
  return value;
}

void Heap::list_item(py::handle list, Py_ssize_t index) {
  const Outer* outer = read(list, Kind::List);
  if (outer == nullptr || outer->whole) return;
  const std::optional<Py_ssize_t> growth = outer->growth();
  const Py_ssize_t size = PyList_GET_SIZE(list.ptr());
  if (!growth || (*growth > 0 && index >= size - *growth)) return contents(list, Kind::List);
  if (index < 0 && index >= -*growth) return;  // The call has put it there.
  const py::handle item = list_entry(list, index);
  const Py_ssize_t at = index < 0 ? index + size : index;
  const Reg reg = guards_.load(
      {.code = Command::Index, .a = outer->reg, .number = index < 0 ? index + *growth : index});
  py::object taken = take(item, reg);
  if (!taken.is(item)) check(PyList_SetItem(list.ptr(), at, taken.release().ptr()));
}

void Heap::contents(py::handle container, Kind kind) {
  Outer* outer = read(container, kind);
  if (outer == nullptr || outer->whole) return;
  if (outer->writes) {
    adopt_contents(*outer, outer->writes->before);
  } else {
    take_contents(*outer);
  }
}

void Heap::length(py::handle container, Kind kind) {
  Outer* outer = read(container, kind);
  if (outer == nullptr || outer->whole) return;
  // Only a list grows by the same amount whatever it holds.
  if (outer->writes && kind != Kind::List) return contents(container, kind);
  if (std::exchange(outer->sized, true)) return;
  const Py_ssize_t size =
      outer->writes ? std::ssize(outer->writes->before) : size_of(container, kind);
  guards_.check({.code = Command::Length, .kind = kind, .a = outer->reg, .number = size});
}

void Heap::truth(py::handle container, Kind kind) {
  const Outer* outer = read(container, kind);
  if (outer != nullptr && outer->growth() > 0) return;
  if (outer == nullptr || outer->writes || outer->sized || size_of(container, kind) == 0)
    return length(container, kind);
  guards_.check({.code = Command::NotEmpty, .kind = kind, .a = outer->reg});
}

void Heap::probe(py::handle object, py::handle descriptor) {
  const Outer* outer = PyType_Check(object.ptr()) ? &adopt_known(object) : find(object);
  if (outer == nullptr || !slots_.emplace(SlotKey(object.ptr(), descriptor.ptr()), Slot()).second)
    return;
  const descrgetfunc get = Py_TYPE(descriptor.ptr())->tp_descr_get;
  const auto value =
      py::reinterpret_steal<py::object>(get(descriptor.ptr(), object.ptr(), nullptr));
  if (!value) return PyErr_Clear();  // The program is about to get the same error.
  adopt(value,
        guards_.load({.code = Command::Get, .a = outer->reg, .constant = borrow(descriptor)}));
}

py::handle Heap::behind_proxy(py::handle proxy) {
  static const py::handle peek = py::cpp_function(referent_of, py::name("referent")).release();
  const Outer* outer = find(proxy);
  const py::handle referent = referent_of(proxy);
  if (outer == nullptr || referent.is_none())
    throw Refusal(Reason::OpaqueObject, describe_object(proxy));
  if (slots_.emplace(SlotKey(proxy.ptr(), peek.ptr()), Slot()).second)
    adopt(referent, guards_.load_call(guards_.load_constant(peek), {outer->reg}, {}));
  return referent;
}

void Heap::pin(py::handle object) {
  Outer* outer = find(object);
  if (outer != nullptr && !std::exchange(outer->pinned, true))
    guards_.check_address(outer->reg, object, {});
}

py::handle Heap::class_attribute(py::handle type, py::handle name, py::handle after) {
  if (after || (!written_in_classes_.empty() && written_in_classes_.contains(name))) {
    adopt_known(type);
    for (const py::handle base : items_of(as_type(type)->tp_mro)) {
      if (after) {
        if (base.is(after)) after = {};
      } else if (is_immutable_type(base)) {
        if (base.attr("__dict__").contains(name)) return _PyType_Lookup(as_type(base), name.ptr());
      } else if (const py::handle value = entry(class_dict(base), name)) {
        return value;
      }
    }
    return {};
  }
  const py::handle value = _PyType_Lookup(as_type(type), name.ptr());
  if (!is_immutable_type(type) && slots_.emplace(SlotKey(type.ptr(), name.ptr()), Slot()).second) {
    const Reg reg = adopt_known(type).reg;
    const py::object taken =
        take(value, guards_.load({.code = Command::Lookup, .a = reg, .constant = borrow(name)}));
    if (taken.is(value)) return value;
    written_classes_.push_back(borrow(replace_class_attribute(type, name, taken)));
    return taken.ptr();
  }
  return value;
}

py::handle Heap::class_dict(py::handle type) {
  Outer& outer = adopt_known(type);
  if (outer.attributes == nullptr) {
    outer.attributes =
        adopt(as_type(type)->tp_dict, guards_.load({.code = Command::ClassDict, .a = outer.reg}));
    outer.attributes->is_sealed = true;  // The cache of lookups does not own what it holds.
  }
  return as_type(type)->tp_dict;
}

py::handle Heap::instance_dict(py::handle object, Kind kind, bool make) {
  static const py::handle get_attribute = import_forever("builtins", "getattr");
  static const py::handle name = interned("__dict__");
  Outer* outer = find(object);
  if (outer != nullptr && outer->attributes != nullptr) return outer->attributes->object;
  if (outer == nullptr) read(object, kind);
  const bool is_local = kind == Kind::ThreadLocal;
  if (!is_local) {
    PyObject* const* held = _PyObject_GetDictPtr(object.ptr());
    if (held == nullptr) return {};
    // Most tensors have no dict, and guards should not give each input one.
    if (!make && *held == nullptr && (kind == Kind::Tensor || outer == nullptr)) {
      if (outer != nullptr && !std::exchange(outer->sized, true))
        guards_.check({.code = Command::NoAttributes, .a = outer->reg});
      return {};
    }
  }
  const py::object dict = own(is_local ? PyObject_GetAttr(object.ptr(), name.ptr())
                                       : PyObject_GenericGetDict(object.ptr(), nullptr));
  if (outer == nullptr) {
    if (const auto birth = allocations_.find(object.ptr()); birth != allocations_.end()) {
      allocations_[dict.ptr()] = uint32_t{birth->second};
    } else {
      note_fresh(dict);
    }
  } else if (is_local) {
    const Reg getter = register_of(get_attribute);
    outer->attributes = adopt(dict, guards_.load_call(getter, {outer->reg, register_of(name)}, {}));
  } else {
    outer->attributes = adopt(dict, guards_.load({.code = Command::InstanceDict, .a = outer->reg}));
  }
  return dict.ptr();
}

void Heap::enter_function(py::handle function) {
  static const std::array kNames = {interned("__code__"),       interned("__globals__"),
                                    interned("__builtins__"),   interned("__defaults__"),
                                    interned("__kwdefaults__"), interned("__closure__")};
  Outer* outer = find(function);
  if (outer == nullptr) {
    if (is_fresh(function)) return;
    // Otherwise C code called it by itself, as it does signal handlers.
    if (phase_ == Phase::Program && specials_.count(function.ptr()) == 0 &&
        !Patch::has_displaced(function))
      throw Refusal(Reason::UnknownObject,
                    py::str(function.attr("__qualname__")).cast<std::string>());
    outer = &adopt_known(function);
  }
  if (std::exchange(outer->whole, true)) return;
  member(function, offsetof(PyFunctionObject, func_code), kNames[0]);
  member(function, offsetof(PyFunctionObject, func_globals), kNames[1]);
  member(function, offsetof(PyFunctionObject, func_builtins), kNames[2]);
  member(function, offsetof(PyFunctionObject, func_defaults), kNames[3]);
  if (const py::handle named =
          member(function, offsetof(PyFunctionObject, func_kwdefaults), kNames[4])) {
    if (Outer* defaults = find(named)) defaults->is_sealed = true;
    contents(named, Kind::Dict);
  }
  member(function, offsetof(PyFunctionObject, func_closure), kNames[5]);
}

}  // namespace fxx::compile
