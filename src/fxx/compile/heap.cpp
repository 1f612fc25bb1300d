#include "fxx/compile/heap.h"

#include <algorithm>

#include "fxx/compile/iterators.h"
#include "fxx/compile/support.h"
#include "fxx/export/python_values.h"
#include "fxx/ir/words.h"
#include "fxx/shape/fake_tensor.h"

namespace fxx::compile {
namespace {

constexpr Words kConversions(
    "__len__ __length_hint__ __index__ __int__ __float__ __complex__ __trunc__ __hash__ __bool__ "
    "__contains__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __instancecheck__ __subclasscheck__");

int64_t address_of(const void* pointer) { return reinterpret_cast<intptr_t>(pointer); }

bool is_immutable_type(py::handle type) {
  return PyType_HasFeature(as_type(type), Py_TPFLAGS_IMMUTABLETYPE) != 0;
}

/// Whether the program can tell two equal instances apart by more than `is`.
bool has_identity(Kind kind) {
  return kind != Kind::Tuple && kind != Kind::FrozenSet && kind != Kind::Holder &&
         kind != Kind::Builtin && kind != Kind::Type;
}

/// C code makes the others out of sight, but never hands out an old one that holds anything new.
bool needs_known_birth(Kind kind) {
  return is_mutable_container(kind) || kind == Kind::Instance || kind == Kind::Function ||
         kind == Kind::Cell || kind == Kind::Module || kind == Kind::ThreadLocal ||
         kind == Kind::ContextVar || kind == Kind::Generator;
}

/// Whether operators treat it as they treat `torch.Tensor`.
bool is_ordinary_tensor(py::handle tensor) {
  static const py::handle name = interned("__torch_function__");
  static const py::handle disabled = import_forever("torch._C", "_disabled_torch_function_impl");
  PyTypeObject* type = Py_TYPE(tensor.ptr());
  return is_plain(as_tensor(tensor)) && !is_fake(as_tensor(tensor)) &&
         (type == as_type(tensor_type()) || _PyType_Lookup(type, name.ptr()) == disabled.ptr());
}

/// Whether what it leads to outlives calls, and mostly stays as it is.
bool holds_state(py::handle object, Kind kind) {
  static const py::handle classes = support("STATE_HOLDERS");
  return kind == Kind::Function || kind == Kind::Module ||
         std::ranges::any_of(items_of(classes),
                             [&](py::handle c) { return is_instance(object, c); });
}

void replace_class_attribute(py::handle type, py::handle name, py::handle value) {
  const auto owner = std::ranges::find_if(items_of(as_type(type)->tp_mro), [&](py::handle base) {
    return base.attr("__dict__").contains(name);
  });
  check(PyType_Type.tp_setattro(*owner, name.ptr(), value.ptr()));
}

py::handle find_in_dict(py::handle dict, py::handle key) {
  PyObject* found = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (found == nullptr && PyErr_Occurred() != nullptr) throw py::error_already_set();
  return found;
}

}  // namespace

std::string describe_object(py::handle object) {
  return "an object of class " + std::string(Py_TYPE(object.ptr())->tp_name);
}

void Outer::note_write(py::handle key) {
  if (!writes) {
    writes = std::make_unique<Writes>();
    if (can_refill(kind)) writes->before = contents_of(object, kind);
  }
  writes->parts.add(key);
}

Heap::Heap(Guards& guards, Tape& tape, Numbers& numbers, Profile& profile)
    : guards_(guards), tape_(tape), numbers_(numbers), profile_(profile) {
  constexpr size_t kRoom = 1024;
  by_address_.reserve(kRoom);
  slots_.reserve(kRoom);
}

Phase Heap::enter_phase(Phase phase) {
  if (phase_ == Phase::Program && phase == Phase::Opaque) ++opaque_calls_;
  return std::exchange(phase_, phase);
}

Kind Heap::know_type(py::handle instance) {
  PyTypeObject* type = Py_TYPE(instance.ptr());
  if (const auto found = kinds_.find(type); found != kinds_.end()) return found->second;
  // CPython completes a few of its own classes only when they are first asked for an attribute.
  if (!PyType_HasFeature(type, Py_TPFLAGS_READY)) check(PyType_Ready(type));
  const Kind kind = kinds_.emplace(type, classify(type)).first->second;
  adopt_known(as_object(type));
  return kind;
}

bool Heap::is_constant(py::handle object) {
  if (is_atom(object)) return is_settled(object);
  if (is_python_class(Py_TYPE(object.ptr())) || is_deferred(object)) return false;
  const Kind kind = know_type(object);
  if (kind != Kind::Tuple) return kind == Kind::Value;
  const Nesting nesting;
  return std::ranges::all_of(items_of(object), [&](py::handle i) { return is_constant(i); });
}

Outer& Heap::add(py::handle object, Reg reg, Kind kind) {
  Outer& outer = outers_.emplace_back(borrow(object), reg, kind);
  by_address_.emplace(object.ptr(), &outer);
  return outer;
}

Outer& Heap::adopt_known(py::handle object) {
  if (Outer* known = find(object)) return *known;
  if (PyType_Check(object.ptr())) return adopt_type(object);
  const Kind kind = know_type(object);
  py::object weak = own(PyWeakref_NewRef(object.ptr(), nullptr));
  return add(object, guards_.load({.code = Command::Weak, .constant = std::move(weak)}), kind);
}

Outer& Heap::adopt_type(py::handle type) {
  if (is_immutable_type(type))
    return add(type, guards_.load({.code = Command::Constant, .constant = borrow(type)}),
               Kind::Type);
  py::object weak = own(PyWeakref_NewRef(type.ptr(), nullptr));
  Outer& outer =
      add(type, guards_.load({.code = Command::Weak, .constant = std::move(weak)}), Kind::Type);
  guards_.check_specials(
      outer.reg, digest_specials(type, [this](py::handle name, py::handle method) {
        if (kConversions.contains(text_of(name))) conversions_.insert(method.ptr());
        const bool is_wrapped = Py_IS_TYPE(method.ptr(), &PyClassMethod_Type) ||
                                Py_IS_TYPE(method.ptr(), &PyStaticMethod_Type);
        specials_.insert(is_wrapped ? member_at(method, sizeof(PyObject)) : method.ptr());
      }));
  know_type(type);
  return outer;
}

Outer* Heap::adopt(py::handle object, Reg reg) {
  if (!object) return guards_.check({.code = Command::Missing, .a = reg}), nullptr;
  const Nesting nesting;
  // Another way has led to a number that was replaced.
  if (const Term* term = numbers_.find(object); term && term->source == Term::Source::Guard)
    return guards_.check({.code = Command::Same, .a = reg, .b = term->reg}), nullptr;
  settle(object);
  if (is_constant(object))
    return guards_.check({.code = Command::Equal, .a = reg, .constant = borrow(object)}), nullptr;
  const Kind kind = know_type(object);
  if (Outer* known = kind == Kind::Type ? &adopt_known(object) : find(object)) {
    guards_.check({.code = Command::Same, .a = reg, .b = known->reg});
    return known;
  }
  births_.erase(object.ptr());  // A cache that was filled just now may have reused the address.
  Outer& outer = add(object, reg, kind);
  if (kind == Kind::Builtin) return adopt_builtin(outer), &outer;
  const Reg type = find(py::type::handle_of(object))->reg;
  guards_.check({.code = Command::Type, .a = reg, .b = type});
  if (has_identity(kind)) guards_.check_distinct(reg, object);
  if (profile_.varies_from_the_start() && holds_state(object, kind))
    guards_.path(reg).root = Path::Root::State;
  adopt_parts(outer);
  return &outer;
}

void Heap::adopt_builtin(Outer& outer) {
  PyObject* raw = outer.object.ptr();
  PyObject* self = PyCFunction_Check(raw) ? PyCFunction_GET_SELF(raw) : nullptr;
  if (self != nullptr && !PyModule_Check(self) && !PyCapsule_CheckExact(self)) {
    static const py::handle name = interned("__self__");
    const PyMethodDef* definition = reinterpret_cast<PyCFunctionObject*>(raw)->m_ml;
    guards_.check({.code = Command::Definition, .a = outer.reg, .number = address_of(definition)});
    member(outer.object, offsetof(PyCFunctionObject, m_self), name);
    return;
  }
  // The descriptor of a slot would keep the user's class alive.
  const bool describes_slot =
      Py_IS_TYPE(raw, &PyMemberDescr_Type) || Py_IS_TYPE(raw, &PyGetSetDescr_Type);
  guards_.check({.code = Command::Address,
                 .a = outer.reg,
                 .number = address_of(raw),
                 .constant = describes_slot ? py::object() : outer.object});
}

/// Guards what can never change in an object, so that C code may read it at any time.
void Heap::adopt_parts(Outer& outer) {
  const py::handle object = outer.object;
  switch (outer.kind) {
    case Kind::Tuple:
    case Kind::FrozenSet: return adopt_contents(outer, contents_of(object, outer.kind));
    case Kind::Holder:
      for (const auto& [offset, name] : members_of(native_base(Py_TYPE(object.ptr()))))
        member(object, offset, py::str(name));
      return;
    case Kind::Deque:
      return probe(object,
                   py::object(as_object(native_base(Py_TYPE(object.ptr()))).attr("maxlen")));
    case Kind::Value:
      return guards_.check({.code = Command::Equal, .a = outer.reg, .constant = outer.object});
    case Kind::Generator:  // Nodes name it directly.
      return guards_.check({.code = Command::Address,
                            .a = outer.reg,
                            .number = address_of(object.ptr()),
                            .constant = outer.object});
    case Kind::Tensor: return adopt_tensor(outer);
    default: return;
  }
}

void Heap::adopt_tensor(const Outer& outer) {
  const py::handle tensor = outer.object;
  if (!is_ordinary_tensor(tensor)) return guards_.check_tensor(outer.reg, TensorGuard(tensor));
  const std::optional<Dimensions> varying = profile_.varying_sizes(guards_.path(outer.reg), tensor);
  guards_.check_tensor(outer.reg, TensorGuard(tensor, varying));
  tape_.declare(as_tensor(tensor), outer.reg, varying ? Sizing::Varying : Sizing::Fixed);
  if (varying) numbers_.track_input_sizes(tensor, outer.reg, *varying);
}

void Heap::adopt_constant(py::handle object) {
  if (find(object) != nullptr) return pin(object);
  add(object, guards_.load({.code = Command::Constant, .constant = borrow(object)}), Kind::Value);
}

Reg Heap::load_contents(Outer& outer, size_t count) {
  outer.whole = outer.sized = true;
  return guards_.load({.code = Command::Contents,
                       .kind = outer.kind,
                       .a = outer.reg,
                       .number = static_cast<int64_t>(count) / (outer.kind == Kind::Dict ? 2 : 1)});
}

void Heap::adopt_contents(Outer& outer, const Objects& contents) {
  Reg reg = load_contents(outer, contents.size());
  for (const py::object& item : contents) adopt(item, reg++);
}

Reg Heap::register_of(py::handle object) {
  if (const Outer* outer = PyType_Check(object.ptr()) ? &adopt_known(object) : find(object))
    return outer->reg;
  if (!is_constant(object) && (PyTuple_CheckExact(object.ptr()) || is_type_expression(object))) {
    static const py::handle pack = support("pack");
    static const py::handle make_type = support("make_type");
    const bool is_tuple = PyTuple_CheckExact(object.ptr());
    const Objects parts =
        is_tuple ? contents_of(object, Kind::Tuple)
                 : Objects{py::getattr(object, "__origin__", py::none()), object.attr("__args__")};
    std::vector<Reg> registers;
    for (const py::object& part : parts) registers.push_back(register_of(part));
    const Reg make =
        guards_.load({.code = Command::Constant, .constant = borrow(is_tuple ? pack : make_type)});
    return guards_.load_call(make, std::move(registers), {});
  }
  const bool is_static =
      kind_of(object) == Kind::Builtin && (!PyCFunction_Check(object.ptr()) || !is_fresh(object));
  if (!is_static && !is_constant(object))
    throw Refusal(Reason::UnknownObject, describe_object(object));
  return guards_.load({.code = Command::Constant, .constant = borrow(object)});
}

void Heap::fill(Registers& registers) const {
  registers.resize(guards_.register_count());
  for (const Outer& outer : outers_) registers[outer.reg] = outer.object;
}

void Heap::note_fresh(py::handle object) {
  constexpr Py_ssize_t kMaxParts = 16;
  PyObject* raw = object.ptr();
  births_[raw] = phase_ == Phase::Opaque ? opaque_calls_ : 0;
  // C code returns new containers in tuples, as `__reduce_ex__` does.
  if (PyTuple_CheckExact(raw) && Py_SIZE(raw) <= kMaxParts) {
    for (PyObject* item : items_of(object)) {
      if (item != nullptr && Py_REFCNT(item) == 1 && !is_atom(item) && !PyTuple_Check(item))
        note_fresh(item);
    }
  }
}

bool Heap::is_doubtful(py::handle object) {
  if (is_atom(object) || is_tensor(object) || find(object) != nullptr) return false;
  const Kind kind = kind_of(object);
  if (kind == Kind::Exception) return is_instance(object, PyExc_BaseExceptionGroup);
  if (kind != Kind::Opaque) return needs_known_birth(kind) && !is_fresh(object);
  return !viewed_dict(object) && !is_known_iterator(object) && !is_profiler_range(object);
}

bool Heap::is_local(py::handle object) const {
  const auto birth = births_.find(object.ptr());
  return find(object) == nullptr && (birth == births_.end() || birth->second == opaque_calls_);
}

Outer* Heap::read(py::handle object, Kind kind, py::handle key) {
  if (!taints_.empty() && is_tainted(object, key)) {
    if (phase_ != Phase::Program) return nullptr;
    throw Refusal(Reason::OutOfOrder, describe_object(object));
  }
  Outer* outer = find(object);
  if (outer == nullptr) {
    if (phase_ == Phase::Program && needs_known_birth(kind) && !is_fresh(object))
      throw Refusal(Reason::UnknownObject, describe_object(object));
    return nullptr;
  }
  if (!outer->writes || !outer->writes->parts.overlap(key)) return outer;
  if (phase_ == Phase::Opaque) throw Refusal(Reason::OutOfOrder, describe_object(object));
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

bool Heap::is_simple_key(py::handle key) {
  if (is_constant(key)) return true;
  // These hash by identity, or by a value that is guarded.
  static const py::handle enumeration = import_forever("enum", "Enum");
  const Kind kind = kind_of(key);
  const bool by_identity = Py_TYPE(key.ptr())->tp_hash == PyBaseObject_Type.tp_hash &&
                           Py_TYPE(key.ptr())->tp_richcompare == PyBaseObject_Type.tp_richcompare;
  return kind == Kind::Type ? by_identity
                            : find(key) != nullptr && (by_identity || kind == Kind::Tensor ||
                                                       is_instance(key, enumeration));
}

/// Null if the entry needs no guard.
Heap::Slot* Heap::entry_slot(py::handle dict, py::handle key) {
  Outer* outer = read(dict, Kind::Dict, key);
  if (outer == nullptr || outer->whole) return nullptr;
  if (outer->writes && outer->writes->parts.all) return contents(dict, Kind::Dict), nullptr;
  if (const auto found = slots_.find({dict.ptr(), key.ptr()}); found != slots_.end())
    return &found->second;
  const Reg reg =
      is_constant(key)
          ? guards_.load({.code = Command::Item, .a = outer->reg, .constant = borrow(key)})
          : guards_.load({.code = Command::ItemAt, .a = outer->reg, .b = register_of(key)});
  return &slots_.emplace(SlotKey(dict.ptr(), key.ptr()), Slot{reg, false}).first->second;
}

py::handle Heap::entry(py::handle dict, py::handle key) {
  Slot* slot = entry_slot(dict, key);
  const py::handle value = find_in_dict(dict, key);
  if (slot == nullptr || std::exchange(slot->adopted, true)) return value;
  const Reg reg = slot->reg;
  if (find(dict)->is_sealed) return adopt(value, reg), value;
  const py::object taken = take(value, reg);
  if (!taken.is(value)) check(PyDict_SetItem(dict.ptr(), key.ptr(), taken.ptr()));
  return taken.ptr();
}

bool Heap::has_entry(py::handle dict, py::handle key) {
  Slot* slot = entry_slot(dict, key);
  const bool found = static_cast<bool>(find_in_dict(dict, key));
  if (slot != nullptr && !slot->adopted) {
    guards_.check({.code = found ? Command::Present : Command::Missing, .a = slot->reg});
    slot->adopted = !found;
  }
  return found;
}

bool Heap::entry_is_empty(py::handle dict, py::handle key) {
  const py::handle value = find_in_dict(dict, key);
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
  PyObject*& value = member_at(object, offset);
  const Outer* outer = read(object, kind_of(object), py::int_(offset));
  if (outer == nullptr || !slots_.emplace(SlotKey(object.ptr(), &value), Slot()).second)
    return value;
  const Reg reg = guards_.load(
      {.code = Command::Member, .a = outer->reg, .number = offset, .constant = borrow(name)});
  // A call from C has copied the defaults before the engine sees the function.
  if (outer->kind == Kind::Function) return adopt(value, reg), value;
  py::object taken = take(value, reg);
  if (taken.ptr() != value) Py_SETREF(value, taken.release().ptr());
  return value;
}

void Heap::list_item(py::handle list, Py_ssize_t index) {
  const Outer* outer = read(list, Kind::List);
  if (outer == nullptr || outer->whole) return;
  if (outer->writes) return contents(list, Kind::List);
  const Py_ssize_t size = PyList_GET_SIZE(list.ptr());
  const Py_ssize_t at = index < 0 ? index + size : index;
  const py::handle item = at >= 0 && at < size ? PyList_GET_ITEM(list.ptr(), at) : nullptr;
  py::object taken =
      take(item, guards_.load({.code = Command::Index, .a = outer->reg, .number = index}));
  if (!taken.is(item)) check(PyList_SetItem(list.ptr(), at, taken.release().ptr()));
}

void Heap::contents(py::handle container, Kind kind) {
  Outer* outer = read(container, kind);
  if (outer == nullptr || outer->whole) return;
  outer->writes ? adopt_contents(*outer, outer->writes->before) : take_contents(*outer);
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

void Heap::pin(py::handle object) {
  Outer* outer = find(object);
  if (outer != nullptr && !std::exchange(outer->pinned, true))
    guards_.check({.code = Command::Address, .a = outer->reg, .number = address_of(object.ptr())});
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
    if (!taken.is(value)) return replace_class_attribute(type, name, taken), taken.ptr();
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
    if (const auto birth = births_.find(object.ptr()); birth != births_.end()) {
      births_[dict.ptr()] = uint32_t{birth->second};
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
    if (phase_ == Phase::Program && specials_.count(function.ptr()) == 0)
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
