#include "fxx/python/export/watch/outer_state.h"

#include <algorithm>

#include "fxx/ir/words.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/model/channels.h"
#include "fxx/shape/fake_tensor.h"

namespace fxx {
namespace {

constexpr int kSearchDepth = 3;
/// A larger container is a table, and what its values hold is not copied.
constexpr size_t kMostSearchedItems = 16;
constexpr Words kSourceModules("time random _random secrets uuid datetime numpy.random subprocess");

std::string_view text_of(PyObject* name) {
  return name != nullptr && PyUnicode_Check(name) ? py::handle(name).cast<std::string_view>() : "";
}

std::string_view module_name(py::handle module) {
  static const py::handle key = interned("__name__");
  return text_of(PyDict_GetItem(PyModule_GetDict(module.ptr()), key.ptr()));
}

bool is_library_module(py::handle module) {
  static const py::handle standard = import_forever("sys", "stdlib_module_names");
  const std::string_view package = module_name(module).substr(0, module_name(module).find('.'));
  return package == "torch" || package == "fxx" || standard.contains(py::str(package));
}

bool holds_state(py::handle type) { return hooks().holds_state(type).cast<bool>(); }

bool is_cache(py::handle value) {
  static const py::handle type = import_forever("functools", "_lru_cache_wrapper");
  return py::type::handle_of(value).is(type);
}

bool holds_fake(py::handle value, int depth = 0) {
  if (is_atom(value) || depth > kSearchDepth) return false;
  if (is_tensor(value)) return is_fake(as_tensor(value));
  if (is_symbolic_number(value)) return true;
  if (!is_container(value) && !is_cache(value) && !holds_state(py::type::handle_of(value)))
    return false;
  static const py::handle referents = import_forever("gc", "get_referents");
  const py::object parts = referents(value);
  return std::ranges::any_of(items_of(parts),
                             [&](py::handle part) { return holds_fake(part, depth + 1); });
}

/// `after`, with what `before` had wherever a fake tensor was stored under a name.
std::vector<Item> without_fakes(std::vector<Item> after, const std::vector<Item>& before) {
  for (Item& item : after) {
    if (!item.key || !holds_fake(item.value)) continue;
    const auto old =
        std::ranges::find_if(before, [&](const Item& it) { return it.key.is(item.key); });
    item.value = old != before.end() ? old->value : py::object();
  }
  std::erase_if(after, [](const Item& item) { return !item.value; });
  return after;
}

}  // namespace

bool is_source(py::handle value) {
  PyObject* raw = value.ptr();
  if (PyFunction_Check(raw)) return kSourceModules.contains(text_of(PyFunction_GET_MODULE(raw)));
  if (PyCFunction_Check(raw) &&
      Words("urandom times read readv input")
          .contains(reinterpret_cast<PyCFunctionObject*>(raw)->m_ml->ml_name))
    return true;
  if (Py_TYPE(raw)->tp_name == std::string_view("method-wrapper"))
    return is_source(value.attr("__self__"));
  PyObject* self = PyMethod_Check(raw)      ? PyMethod_GET_SELF(raw)
                   : PyCFunction_Check(raw) ? PyCFunction_GET_SELF(raw)
                                            : raw;
  if (self == nullptr) return false;
  if (PyModule_Check(self)) return kSourceModules.contains(module_name(self));
  if (PyType_Check(self))
    return std::string_view(as_type(self)->tp_name).starts_with("datetime.date");
  return PyIter_Check(self) != 0 || is_channel(self) ||
         std::ranges::any_of(items_of(Py_TYPE(self)->tp_mro), [](py::handle base) {
           const std::string_view name = as_type(base)->tp_name;
           return name == "_random.Random" || name.starts_with("numpy.random.");
         });
}

OuterState::Items OuterState::Variable::read() const {
  Items items;
  PyObject* raw = owner.ptr();
  if (!key) {
    read_items(owner, items);
  } else if (PyObject* value =
                 PyCell_Check(raw)
                     ? PyCell_GET(raw)
                     : PyDict_GetItem(PyType_Check(raw) ? as_type(owner)->tp_dict : raw,
                                      key.ptr())) {
    items.push_back({key, borrow(value)});
  }
  return items;
}

void OuterState::Variable::write(const Items& items) const {
  if (!key) return write_items(owner, items);
  if (items == read()) return;
  PyObject* raw = owner.ptr();
  PyObject* value = items.empty() ? nullptr : items[0].value.ptr();
  check(PyCell_Check(raw)   ? PyCell_Set(raw, value)
        : PyType_Check(raw) ? PyType_Type.tp_setattro(raw, key.ptr(), value)
        : value != nullptr  ? PyDict_SetItem(raw, key.ptr(), value)
                            : PyDict_DelItem(raw, key.ptr()));
}

bool OuterState::add(py::handle owner, py::handle key, py::handle name) {
  if (!known_.emplace(owner.ptr(), key.ptr()).second) return false;
  Variable& place = places_.emplace_back(Variable{borrow(owner), borrow(key), borrow(name)});
  place.before = place.after = place.read();
  return true;
}

void OuterState::note_call(const Frame& frame, const CodeFacts& facts, const Snapshot& model) {
  const Search search{facts, model};
  PyObject* const function = frame.function().ptr();
  auto* const code = reinterpret_cast<PyCodeObject*>(frame.code.ptr());
  if (visited_.emplace(frame.code.ptr(), frame.globals().ptr()).second) {
    names_source_ |= facts.names_source;
    for (const py::handle name : facts.stored_globals) add(frame.globals(), name, name);
    for (const py::handle name : facts.globals)
      visit(PyDict_GetItem(frame.globals().ptr(), name.ptr()), name, search, 0);
    visit(PyFunction_GET_DEFAULTS(function), code->co_name, search, 0);
    visit(PyFunction_GET_KW_DEFAULTS(function), code->co_name, search, 0);
  }
  if (PyObject* closure = PyFunction_GET_CLOSURE(function)) {
    const auto names = items_of(code->co_localsplusnames).last(code->co_nfreevars);
    for (size_t i = 0; i < names.size(); ++i) {
      PyObject* const cell = items_of(closure)[i];
      if (facts.stores_cells) add(cell, Py_None, names[i]);
      if (visited_.emplace(frame.code.ptr(), PyCell_GET(cell)).second)
        visit(PyCell_GET(cell), names[i], search, 0);
    }
  }
  const py::handle self = code->co_argcount > 0 ? frame.local(0) : py::handle();
  if (!self || is_tensor(self)) return;
  const py::handle type = PyType_Check(self.ptr()) ? self : py::type::handle_of(self);
  if (visited_.emplace(frame.code.ptr(), type.ptr()).second) visit_namespace(type, search, 0);
  if (!facts.stored_attributes.empty() && !is_container(self))
    visit(self, code->co_name, search, kSearchDepth - 1);
}

void OuterState::note_opaque_objects(const Snapshot& model) {
  for (const py::handle value : model.opaque_objects()) {
    if (is_source(value)) sources_.append(value);
    if (is_cache(value)) caches_.push_back(borrow(value));
    if (has_hidden_items(value) && add(value, {}, py::type::handle_of(value).attr("__name__")))
      places_.back().is_models = true;
  }
}

void OuterState::visit(py::handle value, py::handle name, const Search& search, int depth) {
  if (!value || depth > kSearchDepth || is_atom(value) || is_tensor(value)) return;
  PyObject* raw = value.ptr();
  if (is_container(value)) {
    if (search.model.covers(value) || raw == PyImport_GetModuleDict() ||
        (!PyTuple_Check(raw) && !add(value, {}, name)))
      return;
    Items items;
    if (std::cmp_less_equal(PyObject_Size(raw), kMostSearchedItems)) read_items(value, items);
    for (const Item& item : items) visit(item.value, name, search, depth + 1);
  } else if (is_source(value)) {
    sources_.append(value);
  } else if (is_cache(value)) {
    caches_.push_back(borrow(value));
  } else if (PyType_Check(raw) || PyFunction_Check(raw) || PyModule_Check(raw)) {
    visit_namespace(value, search, depth);
  } else if (has_hidden_items(value)) {
    add(value, {}, name);
  } else if (holds_state(py::type::handle_of(value))) {
    visit(own(PyObject_GenericGetDict(raw, nullptr)), name, search, depth + 1);
  }
}

/// Of a class, a function or a Python module, only the attributes that the code names.
void OuterState::visit_namespace(py::handle owner, const Search& search, int depth) {
  const bool is_class = PyType_Check(owner.ptr());
  if (is_class ? PyType_HasFeature(as_type(owner), Py_TPFLAGS_IMMUTABLETYPE) != 0
               : PyModule_Check(owner.ptr()) && is_library_module(owner))
    return;
  for (const py::handle name : search.facts.stored_attributes)
    add(is_class ? borrow(owner) : own(PyObject_GenericGetDict(owner.ptr(), nullptr)), name, name);
  for (const py::handle name : search.facts.attributes) {
    visit(is_class ? _PyType_Lookup(as_type(owner), name.ptr()) : own_attribute(owner, name), name,
          search, depth + 1);
  }
}

/// What only these places still hold was made by the call itself. Dropping one may free another.
void OuterState::drop_dead_places() {
  do {
    for (Variable& place : places_) {
      if (Py_REFCNT(place.owner.ptr()) > 1) continue;
      known_.erase({place.owner.ptr(), place.key.ptr()});
      place = {};
    }
  } while (std::erase_if(places_, [](const Variable& place) { return !place.owner; }) > 0);
}

std::optional<std::string> OuterState::settle() {
  drop_dead_places();
  visited_.clear();
  std::optional<std::string> change;
  for (Variable& place : places_) {
    if (Items now = place.read(); now != (is_rewound_ ? place.before : place.after)) {
      if (!change) change = py::str(place.name);
      const Items& old = place.before;
      if (now.size() < old.size() ||
          (!old.empty() && !old[0].key && std::ranges::mismatch(old, now).in1 != old.end()))
        longest_sequence_ = std::max(longest_sequence_, old.size());
      if (!is_settled_ && !place.is_models)
        place.after = without_fakes(std::move(now), place.before);
    }
    place.write(place.after);
  }
  for (const py::object& cache : std::exchange(caches_, {})) {
    if (holds_fake(cache)) cache.attr("cache_clear")();
  }
  if (random_states_) random_states_.attr("restore")();
  if (!is_settled_ && has_source()) random_states_ = hooks().RandomStates(sources_);
  is_settled_ = true;
  is_rewound_ = false;
  return change;
}

void OuterState::rewind() {
  for (const Variable& place : places_) place.write(place.before);
  is_rewound_ = true;
}

}  // namespace fxx
