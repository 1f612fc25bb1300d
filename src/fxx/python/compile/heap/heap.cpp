#include "fxx/python/compile/heap/heap.h"

#include <algorithm>

#include "fxx/ir/words.h"
#include "fxx/python/compile/guards/torch_function.h"
#include "fxx/python/compile/rules/support.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/shape/fake_tensor.h"

namespace fxx::compile {
namespace {

constexpr Words kConversions(
    "__len__ __length_hint__ __index__ __int__ __float__ __complex__ __trunc__ __hash__ __bool__ "
    "__contains__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __instancecheck__ __subclasscheck__");

/// Whether the program can tell two equal instances apart by more than `is`.
bool has_identity(Kind kind) {
  return kind != Kind::Tuple && kind != Kind::FrozenSet && kind != Kind::Holder &&
         kind != Kind::Builtin && kind != Kind::Type;
}

/// Whether what it leads to outlives calls, and mostly stays as it is.
bool holds_state(py::handle object, Kind kind) {
  return kind == Kind::Function || kind == Kind::Module ||
         std::ranges::any_of(items_of(hooks().STATE_HOLDERS),
                             [&](py::handle c) { return is_instance(object, c); });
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

std::optional<Py_ssize_t> Outer::growth() const {
  if (kind != Kind::List || (writes && !writes->only_appends)) return std::nullopt;
  return writes ? PyList_GET_SIZE(object.ptr()) - std::ssize(writes->before) : 0;
}

Heap::Heap(Guards& guards, RealRecorder& recorder, Numbers& numbers, Profile& profile)
    : guards_(guards), recorder_(recorder), numbers_(numbers), profile_(profile) {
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
  const bool is_type = PyType_Check(object.ptr());
  if (is_type && is_immutable_type(object))
    return add(object, guards_.load_constant(object), Kind::Type);
  const Kind kind = is_type ? Kind::Type : know_type(object);
  py::object weak = own(PyWeakref_NewRef(object.ptr(), nullptr));
  Outer& outer =
      add(object, guards_.load({.code = Command::Weak, .constant = std::move(weak)}), kind);
  if (!is_type) return outer;
  guards_.check_specials(
      outer.reg, digest_specials(object, [this](py::handle name, py::handle method) {
        if (kConversions.contains(text_of(name))) conversions_.insert(method.ptr());
        const bool is_wrapped = Py_IS_TYPE(method.ptr(), &PyClassMethod_Type) ||
                                Py_IS_TYPE(method.ptr(), &PyStaticMethod_Type);
        const PyObject* function = is_wrapped ? member_at(method, sizeof(PyObject)) : method.ptr();
        specials_.insert(function);
        if (text_of(name) == "__torch_function__") overrides_.insert(function);
      }));
  has_subclasses_ |=
      classify(as_type(object)) == Kind::Tensor && overrides_functions(as_type(object));
  know_type(object);
  return outer;
}

Outer* Heap::adopt(py::handle object, Reg reg) {
  if (!object) {
    guards_.check({.code = Command::Missing, .a = reg});
    return nullptr;
  }
  const Nesting nesting;
  // Another way has led to a number that was replaced.
  if (const Term* term = numbers_.find(object); term && term->source == Term::Source::Guard) {
    guards_.check({.code = Command::Same, .a = reg, .b = term->reg});
    return nullptr;
  }
  settle(object);
  if (is_constant(object)) {
    guards_.check_equal(reg, object);
    return nullptr;
  }
  const Kind kind = know_type(object);
  if (Outer* known = kind == Kind::Type ? &adopt_known(object) : find(object)) {
    guards_.check({.code = Command::Same, .a = reg, .b = known->reg});
    return known;
  }
  allocations_.erase(
      object.ptr());  // A cache that was filled just now may have reused the address.
  Outer& outer = add(object, reg, kind);
  if (kind == Kind::Builtin) {
    adopt_builtin(outer);
    return &outer;
  }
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
  guards_.check_address(outer.reg, raw, describes_slot ? py::object() : outer.object);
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
    case Kind::Value: return guards_.check_equal(outer.reg, outer.object);
    case Kind::Generator:  // Nodes name it directly.
      return guards_.check_address(outer.reg, object, outer.object);
    case Kind::Tensor: return adopt_tensor(outer);
    default: return;
  }
}

void Heap::adopt_tensor(const Outer& outer) {
  const py::handle tensor = outer.object;
  if (!is_plain(as_tensor(tensor)) || is_fake(as_tensor(tensor))) {
    guards_.check_tensor(outer.reg, TensorGuard(tensor));
    if (has_python_dispatch(as_tensor(tensor)) && adopt_wrapper(outer))
      recorder_.declare(as_tensor(tensor), outer.reg);
    return;
  }
  const std::optional<Dimensions> varying = profile_.varying_sizes(guards_.path(outer.reg), tensor);
  guards_.check_tensor(outer.reg, TensorGuard(tensor, varying));
  recorder_.declare(as_tensor(tensor), outer.reg, varying ? Sizing::Varying : Sizing::Fixed);
  if (varying) numbers_.track_input_sizes(tensor, outer.reg, *varying);
}

void Heap::adopt_constant(py::handle object) {
  if (find(object) != nullptr) return pin(object);
  add(object, guards_.load_constant(object), Kind::Value);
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
    const bool is_tuple = PyTuple_CheckExact(object.ptr());
    const Objects parts =
        is_tuple ? contents_of(object, Kind::Tuple)
                 : Objects{py::getattr(object, "__origin__", py::none()), object.attr("__args__")};
    std::vector<Reg> registers;
    for (const py::object& part : parts) registers.push_back(register_of(part));
    const Reg make = guards_.load_constant(is_tuple ? hooks().pack : hooks().make_type);
    return guards_.load_call(make, std::move(registers), {});
  }
  const bool is_static =
      kind_of(object) == Kind::Builtin && (!PyCFunction_Check(object.ptr()) || !is_fresh(object));
  if (!is_static && !is_constant(object))
    throw Refusal(Reason::UnknownObject, describe_object(object));
  return guards_.load_constant(object);
}

void Heap::fill(Registers& registers) const {
  registers.resize(guards_.register_count());
  for (const Outer& outer : outers_) registers[outer.reg] = outer.object;
}

void Heap::note_fresh(py::handle object) {
  constexpr Py_ssize_t kMaxParts = 16;
  PyObject* raw = object.ptr();
  allocations_[raw] = phase_ == Phase::Opaque ? opaque_calls_ : 0;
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
  const auto birth = allocations_.find(object.ptr());
  return find(object) == nullptr && (birth == allocations_.end() || birth->second == opaque_calls_);
}

void Heap::note_seen(Outer& outer, py::handle key, py::handle value) const {
  if (!is_shared_) return;
  if (!outer.seen) outer.seen = py::dict();
  outer.seen[key] = value ? value : py::handle(outer.object);  // It stands for a missing one.
}

py::handle Heap::as_last_seen(py::handle object, py::handle key, py::handle value) const {
  Outer* outer = find(object);
  if (outer == nullptr || phase_ != Phase::Program || (outer->writes && outer->writes->parts.all))
    return value;
  const py::handle seen = outer->seen ? PyDict_GetItem(outer->seen.ptr(), key.ptr()) : nullptr;
  if (!seen) {
    // Imports and lazy attributes fill what was missing, out of sight.
    if (value) note_seen(*outer, key, value);
  } else if (!seen.is(value ? value : object) &&
             (numbers_.find(seen) != nullptr || !is_interchangeable(seen, value))) {
    throw Refusal(Reason::Contended, describe_object(object));
  }
  return value;
}

void Heap::require_as_left(const Outer& outer) {
  const std::optional<Objects>& latest = outer.writes->latest;
  if (latest && !std::ranges::equal(pointers_to(*latest),
                                    pointers_to(contents_of(outer.object, outer.kind)))) {
    throw Refusal(Reason::Contended, describe_object(outer.object));
  }
}

void Heap::note_updates() {
  ska::flat_hash_map<Reg, const Outer*> written;
  for_each_written([&](const Outer& outer) { written.emplace(outer.reg, &outer); });
  if (written.empty()) return;
  guards_.find_updates([&](const Command& command) {
    if (command.code == Command::Lookup) return written_in_classes_.contains(command.constant);
    const auto found = written.find(command.a);
    if (found == written.end() || found->second->kind == Kind::Frame) return false;
    const auto is_written = [&outer = *found->second, this](py::handle key) {
      return outer.writes->parts.overlap(key) && !is_tainted(outer.object, key);
    };
    switch (command.code) {
      case Command::Item: return is_written(command.constant);
      case Command::Member: return is_written(py::int_(command.number));
      case Command::ItemAt:
      case Command::Index:
      case Command::Contents:
      case Command::Length:
      case Command::NotEmpty: return is_written({});
      default: return false;
    }
  });
}

}  // namespace fxx::compile
