// The part of the heap that puts tracked numbers in the place of those that vary.
//
// It changes the user's containers, but only to equal values. So however the program comes by such
// a number, through an attribute, an iterator or C code, it gets the tracked one. When
// the capture ends, the originals go back.
#include "fxx/python/compile/heap/heap.h"
#include "fxx/python/compile/numbers/numbers.h"
#include "fxx/python/compile/rules/support.h"

namespace fxx::compile {
namespace {

/// A tuple may be a constant of some code, so it is copied and never changed.
bool is_copyable_tuple(py::handle object) {
  PyTypeObject* type = Py_TYPE(object.ptr());
  if (!PyTuple_Check(object.ptr()) || type->tp_dictoffset != 0) return false;
  return native_base(type) == &PyTuple_Type || is_shape(object);
}

}  // namespace

void Heap::settle(py::handle object) {
  if (phase_ != Phase::Program) return;
  numbers_.pin(object);
  const Deferred* deferred = find_deferred(object);
  if (deferred == nullptr) return;
  if (deferred->parts.empty()) {
    throw Refusal(Reason::ReadsData, is_atom(object) ? "looking into the text of a tensor"
                                                     : "this use of a NumPy scalar");
  }
  const Nesting nesting;
  for (const py::object& part : deferred->parts) settle(part);
  deferred_.erase(object.ptr());
}

bool Heap::holds_varying(py::handle object, Path path) {
  if (is_plain_number(object))
    return numbers_.find(object) == nullptr && profile_.number_varies(path, object) &&
           TrackingLock::is_mine();
  if (!is_copyable_tuple(object) || find(object) != nullptr) return false;
  const Nesting nesting;
  bool found = false;
  size_t position = 0;
  // The profile must see them all.
  for (const py::handle item : items_of(object))
    found |= holds_varying(item, path.child(position++));
  return found;
}

py::object Heap::take(py::handle object, Reg reg) {
  if (!object || !holds_varying(object, guards_.path(reg))) {
    adopt(object, reg);
    return borrow(object);
  }
  return PyTuple_Check(object.ptr()) ? take_tuple(object, reg) : numbers_.track_input(object, reg);
}

py::object Heap::take_tuple(py::handle tuple, Reg reg) {
  PyTypeObject* type = Py_TYPE(tuple.ptr());
  const Objects items = contents_of(tuple, Kind::Tuple);
  // Not `tp_alloc`, which in Python 3.14 leaves a wrong hash in the tuple's cache.
  const py::list listed;
  for (const py::object& item : items) check(PyList_Append(listed.ptr(), item.ptr()));
  py::object copy = own(PyTuple_Type.tp_new(type, py::make_tuple(listed).ptr(), nullptr));
  know_type(copy);
  numbers_.note_copy(copy, tuple);
  guards_.check({.code = Command::Type, .a = reg, .b = find(as_object(type))->reg});
  const Reg first = load_contents(add(copy, reg, Kind::Tuple), items.size());
  for (size_t i = 0; i < items.size(); ++i) {
    py::object taken = take(items[i], first + i);
    Py_SETREF(reinterpret_cast<PyTupleObject*>(copy.ptr())->ob_item[i], taken.release().ptr());
  }
  return copy;
}

py::object Heap::varying_length(py::handle list) {
  static const py::handle length = import_forever("builtins", "len");
  static const py::handle plus = import_forever("operator", "add");
  Outer* outer =
      phase_ == Phase::Program && PyList_CheckExact(list.ptr()) ? read(list, Kind::List) : nullptr;
  const std::optional<Py_ssize_t> growth = outer && !outer->sized ? outer->growth() : std::nullopt;
  if (!growth) return {};
  if (!outer->first_length) {
    // Most lists are read whole, so a length varies only once it has changed.
    Path path = guards_.path(outer->reg).child(address_of(length.ptr()));
    path.root = Path::Root::State;
    const py::int_ first(PyList_GET_SIZE(list.ptr()) - *growth);
    if (!holds_varying(first, path)) return {};
    outer->first_length =
        numbers_.track_input(first, guards_.load_call(register_of(length), {outer->reg}, {}));
  }
  return *growth == 0 ? outer->first_length
                      : numbers_.apply(plus, {outer->first_length, py::int_(*growth)}, {});
}

void Heap::untrack_numbers() {
  if (!numbers_.any()) return;
  for (const Outer& outer : outers_) {
    if (!outer.is_sealed) numbers_.untrack(outer.object, outer.kind);
  }
  for (const py::object& type : written_classes_) {
    for (const auto [name, value] : borrow<py::dict>(as_type(type)->tp_dict)) {
      if (const py::handle original = numbers_.original(value); !original.is(value))
        check(PyType_Type.tp_setattro(type.ptr(), name.ptr(), original.ptr()));
    }
  }
}

void Heap::take_contents(Outer& outer) {
  Objects contents = contents_of(outer.object, outer.kind);
  const bool is_replaceable =
      outer.kind == Kind::List || outer.kind == Kind::Dict || outer.kind == Kind::Frame;
  if (!is_replaceable || outer.is_sealed) return adopt_contents(outer, contents);
  const Reg first = load_contents(outer, contents.size());
  bool is_changed = false;
  for (size_t i = 0; i < contents.size(); ++i) {
    if (outer.kind == Kind::Dict && i % 2 == 0) {
      adopt(contents[i], first + i);
      continue;
    }
    py::object taken = take(contents[i], first + i);
    is_changed |= !taken.is(contents[i]);
    contents[i] = std::move(taken);
  }
  if (is_changed) refill(outer.object, outer.kind, pointers_to(contents));
}

}  // namespace fxx::compile
