#include "fxx/python/model/snapshot.h"

#include <algorithm>

#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/shape/fake_tensor.h"

namespace fxx {
namespace {

// Further out lie things that the model only refers to, such as a trainer or a data set.
constexpr int kMaxDistance = 2;

/// Most of a module's containers are tables of hooks that stay empty.
bool is_empty(py::handle container) {
  PyObject* raw = container.ptr();
  if (PyDict_Check(raw)) return PyDict_GET_SIZE(raw) == 0;
  return PySet_CheckExact(raw) && PySet_GET_SIZE(raw) == 0;
}

/// A step of a dotted path. The dicts in which a module sorts its attributes add none.
std::string step(py::handle key, size_t index) {
  if (!key || !(PyUnicode_Check(key.ptr()) || PyLong_Check(key.ptr())))
    return std::to_string(index);
  std::string text = py::str(key);
  if (text == "_modules" || text == "_parameters" || text == "_buffers") return {};
  std::ranges::replace(text, '.', '_');
  return text;
}

std::string dotted(const std::string& front, const std::string& back) {
  return front.empty() || back.empty() ? front + back : front + '.' + back;
}

bool is_number(py::handle value) {
  return value && (PyLong_CheckExact(value.ptr()) || PyFloat_CheckExact(value.ptr()));
}

/// The items of containers are changes of their own.
bool is_same_to_a_reader(py::handle a, py::handle b) {
  if (!a || !b || !Py_IS_TYPE(a.ptr(), Py_TYPE(b.ptr()))) return false;
  return is_container(a) || PyWeakref_Check(a.ptr()) || (is_atom(a) && a.equal(b));
}

}  // namespace

Snapshot::Snapshot(py::handle model, bool (*is_idle)(py::handle)) : is_idle_(is_idle) {
  discover(model, std::nullopt, 0);
  // The vector grows as it is walked.
  for (size_t c = 0; c < containers_.size(); ++c) {
    const size_t first = items_.size();
    read_items(containers_[c].object, items_);
    containers_[c].first_item = first;
    containers_[c].item_count = items_.size() - first;
    for (size_t i = first; i < items_.size(); ++i) {
      discover(items_[i].value, Position{c, i - first}, containers_[c].distance);
    }
  }
  twins_.resize(items_.size());
}

// NOLINTNEXTLINE(bugprone-exception-escape): only running out of memory escapes.
Snapshot::~Snapshot() {
  note_filled();
  for (const Container& container : containers_) {
    try {
      if (is_intact(container)) {
        swap_back(container);
      } else {
        write_items(container.object, items_of(container));
      }
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable("restoring a model after fxx.export");
    }
  }
}

void Snapshot::note_filled() {
  for (auto& [object, place] : empty_) {
    if (object && !is_empty(object)) containers_.push_back({std::move(object), place, 0});
  }
}

void Snapshot::swap_back(const Container& container) const {
  for (size_t i = container.first_item; i < container.first_item + container.item_count; ++i) {
    if (twins_[i])
      check(PyDict_SetItem(container.object.ptr(), items_[i].key.ptr(), items_[i].value.ptr()));
  }
}

/// A quick test that only `swap_tensors` has changed it. It may be false although that is so.
bool Snapshot::is_intact(const Container& container) const {
  PyObject* raw = container.object.ptr();
  if (PyTuple_Check(raw)) return true;
  if (!PyDict_CheckExact(raw) || std::cmp_not_equal(PyDict_GET_SIZE(raw), container.item_count))
    return false;
  Py_ssize_t position = 0;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (size_t i = container.first_item; PyDict_Next(raw, &position, &key, &value) != 0; ++i) {
    if (key != items_[i].key.ptr() ||
        value != (twins_[i] ? twins_[i].ptr() : items_[i].value.ptr()))
      return false;
  }
  return true;
}

std::span<const Item> Snapshot::items_of(const Container& container) const {
  return std::span(items_).subspan(container.first_item, container.item_count);
}

void Snapshot::discover(py::handle value, std::optional<Position> place, int distance) {
  static const py::handle module_type = import_forever("torch.nn", "Module");
  if (is_atom(value)) return;
  if (is_empty(value)) {
    empty_.emplace_back(borrow(value), place);
  } else if (is_container(value)) {
    if (index_.emplace(value.ptr(), containers_.size()).second)
      containers_.push_back({borrow(value), place, distance});
  } else if (place && is_tensor(value)) {
    tensors_[value.ptr()].places.push_back(*place);
    if (has_python_dispatch(as_tensor(value)))
      discover(own(PyObject_GenericGetDict(value.ptr(), nullptr)), place, distance);
  } else if (is_instance(value, module_type)) {
    if (place && is_idle_ != nullptr && is_idle_(value)) return;
    discover(own(PyObject_GenericGetDict(value.ptr(), nullptr)), place, 0);
  } else if (distance < kMaxDistance && is_helper(value)) {
    discover(own(PyObject_GenericGetDict(value.ptr(), nullptr)), place, distance + 1);
  } else {
    opaque_objects_.push_back(value);
  }
}

bool Snapshot::is_helper(py::handle object) {
  const auto [entry, is_new] = helper_types_.emplace(Py_TYPE(object.ptr()), false);
  if (is_new) entry->second = hooks().holds_model_state(py::type::handle_of(object)).cast<bool>();
  return entry->second;
}

void Snapshot::swap_tensors(c10::function_ref<py::object(py::handle)> twin_of) {
  for (auto& [tensor, held] : tensors_) {
    held.twin = twin_of(tensor);
    if (!held.twin) continue;
    for (const Position& place : held.places) {
      const Container& container = containers_[place.container];
      PyObject* raw = container.object.ptr();
      if (PyDict_Check(raw)) {
        check(PyDict_SetItem(raw, items_of(container)[place.item].key.ptr(), held.twin.ptr()));
        twins_[container.first_item + place.item] = held.twin;
      } else if (PyList_Check(raw)) {
        check(PyList_SetItem(raw, static_cast<Py_ssize_t>(place.item), held.twin.inc_ref().ptr()));
      }
    }
  }
}

py::handle Snapshot::swapped(py::handle value) const {
  const auto held = tensors_.find(value.ptr());
  return held != tensors_.end() && held->second.twin ? py::handle(held->second.twin) : value;
}

std::optional<std::string> Snapshot::path_of(py::handle tensor) const {
  const auto held = tensors_.find(tensor.ptr());
  return held != tensors_.end() ? std::optional(path_at(held->second.places.front()))
                                : std::nullopt;
}

size_t Snapshot::holders(py::handle tensor) const {
  const auto held = tensors_.find(tensor.ptr());
  return held != tensors_.end() ? held->second.places.size() : 0;
}

std::string Snapshot::path_at(std::optional<Position> place) const {
  std::string path;
  for (; place; place = containers_[place->container].place) {
    path =
        dotted(step(items_of(containers_[place->container])[place->item].key, place->item), path);
  }
  return path;
}

/// The container that `value` is, or that holds its attributes. Null if there is none.
py::object Snapshot::contents_of(py::handle value) {
  if (!value || is_tensor(value)) return {};
  if (is_container(value)) return borrow(value);
  return is_helper(value) ? own(PyObject_GenericGetDict(value.ptr(), nullptr)) : py::object();
}

/// Reports the step, the old value and the new one for each item that differs.
void Snapshot::compare(
    std::span<const Item> then, py::handle container,
    c10::function_ref<void(const std::string&, py::handle, py::handle)> report) const {
  std::vector<Item> now;
  read_items(container, now);
  const auto visit = [&](const Item& item, size_t index, py::handle before, py::handle after) {
    if (after.is(before) || (before && after.is(swapped(before)))) return;
    report(step(item.key, index), before, after);
  };
  const auto same_key = [](const Item& a, const Item& b) { return a.key.is(b.key); };
  const bool keyed = PyDict_Check(container.ptr()) && (then.empty() || then.front().key);
  if (!keyed || std::ranges::equal(then, now, same_key)) {
    for (size_t i = 0; i < std::max(then.size(), now.size()); ++i) {
      visit(i < now.size() ? now[i] : then[i], i, i < then.size() ? then[i].value : py::object(),
            i < now.size() ? now[i].value : py::object());
    }
    return;
  }
  py::set old_keys;
  for (size_t i = 0; i < then.size(); ++i) {
    old_keys.add(then[i].key);
    visit(then[i], i, then[i].value, PyDict_GetItem(container.ptr(), then[i].key.ptr()));
  }
  for (size_t i = 0; i < now.size(); ++i) {
    if (!old_keys.contains(now[i].key)) visit(now[i], i, {}, now[i].value);
  }
}

std::vector<Snapshot::Change> Snapshot::changes() {
  note_filled();
  std::vector<Change> changes;
  // A path is as long as its container is deep, and most containers have not changed.
  const auto add_changes = [&](c10::function_ref<std::string()> path, std::span<const Item> then,
                               py::handle now) {
    compare(then, now, [&](auto& name, py::handle before, py::handle after) {
      const bool has_moved = before && (!after || !PyDict_Check(now.ptr()));
      changes.push_back(
          {dotted(path(), name), borrow(before), borrow(after), has_moved ? then.size() : 0});
    });
  };
  for (const Container& container : containers_) {
    if (!is_intact(container))
      add_changes([&] { return path_at(container.place); }, items_of(container), container.object);
  }
  ska::flat_hash_set<const PyObject*> opened;
  // NOLINTNEXTLINE(modernize-loop-convert): the vector grows as it is walked.
  for (size_t i = 0; i < changes.size(); ++i) {
    const Change change = changes[i];  // NOLINT(performance-unnecessary-copy-initialization)
    const py::object contents = contents_of(change.after);
    const auto old = index_.find(contents_of(change.before).ptr());
    const bool replaces = old != index_.end();
    if (!contents || (!replaces && !is_container(change.after)) ||
        !opened.insert(contents.ptr()).second)
      continue;
    add_changes([&] { return change.path; },
                replaces ? items_of(containers_[old->second]) : std::span<const Item>(), contents);
  }
  return changes;
}

StateChanges::StateChanges(Snapshot& snapshot) {
  struct Tally {
    size_t assignment;
    size_t agreeing = 0;
  };
  ska::flat_hash_map<const PyObject*, Tally> tallies;
  for (const auto& [path, before, after, sequence_length] : snapshot.changes()) {
    longest_sequence = std::max(longest_sequence, sequence_length);
    const bool was_tensor = before && is_tensor(before);
    const bool is_tensor_now = after && is_tensor(after);
    if (was_tensor && is_tensor_now) {
      const auto [entry, is_new] = tallies.emplace(before.ptr(), Tally{assignments.size()});
      if (is_new) assignments.push_back({path, before, after});
      auto& [index, agreeing] = entry->second;
      agreeing += assignments[index].after.is(after) ? 1 : 0;
      assignments[index].everywhere = agreeing == snapshot.holders(before);
    } else if (was_tensor || is_tensor_now ||
               (is_number(before) && is_number(after) && !before.equal(after))) {
      dropped.push_back(path);
      noticeable.push_back(path);
    } else if (!is_same_to_a_reader(before, after)) {
      noticeable.push_back(path);
    }
  }
}

}  // namespace fxx
