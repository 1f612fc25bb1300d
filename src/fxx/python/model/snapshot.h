// Everything mutable that a model holds, so that a recording can put fake tensors into it and the
// model's own code can change it, and afterwards it is as it was.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fxx/python/model/contents.h"

namespace fxx {

class Snapshot {
 public:
  /// A dict entry or list item that is no longer what the recording started with.
  struct Change {
    std::string path;
    py::object before;           ///< The model's own object. Null if there was none.
    py::object after;            ///< Null if it is gone.
    size_t sequence_length = 0;  ///< Of its container, if that has moved or lost it.
  };

  /// Covers submodules, containers, and helper objects up to two steps from a module.
  /// It leaves out the submodules for which `is_idle` holds.
  explicit Snapshot(py::handle model, bool (*is_idle)(py::handle) = nullptr);
  Snapshot(const Snapshot&) = delete;
  Snapshot& operator=(const Snapshot&) = delete;
  /// Restores all of it.
  ~Snapshot();

  /// Replaces each tensor by `twin_of` it, which is asked once for each and may return null.
  void swap_tensors(c10::function_ref<py::object(py::handle)> twin_of);

  /// The dotted path of a tensor, such as `encoder.tables.0`, if the model holds it.
  std::optional<std::string> path_of(py::handle tensor) const;
  /// In how many places the model holds a tensor.
  size_t holders(py::handle tensor) const;

  bool covers(py::handle container) const { return index_.count(container.ptr()) > 0; }
  /// What the model holds and this does not look into, such as functions and iterators.
  std::span<const py::handle> opaque_objects() const { return opaque_objects_; }

  /// Where a container or a helper object was replaced, the new one is compared with the old.
  std::vector<Change> changes();

 private:
  struct Position {
    size_t container;
    size_t item;
  };
  struct Container {
    py::object object;
    std::optional<Position> place;
    int distance;  ///< In helper objects, from the nearest module.
    size_t first_item = 0;
    size_t item_count = 0;
  };
  struct Held {
    c10::SmallVector<Position, 1> places;
    py::object twin;
  };

  std::span<const Item> items_of(const Container& container) const;
  void discover(py::handle value, std::optional<Position> place, int distance);
  void note_filled();
  bool is_intact(const Container& container) const;
  void swap_back(const Container& container) const;
  bool is_helper(py::handle object);
  py::object contents_of(py::handle value);
  void compare(std::span<const Item> then, py::handle container,
               c10::function_ref<void(const std::string&, py::handle, py::handle)> report) const;
  py::handle swapped(py::handle value) const;
  std::string path_at(std::optional<Position> place) const;

  bool (*is_idle_)(py::handle);
  std::vector<Container> containers_;
  /// These join `containers_` once they hold something.
  std::vector<std::pair<py::object, std::optional<Position>>> empty_;
  std::vector<Item> items_;
  std::vector<py::handle> twins_;  ///< What was swapped in for each item of a dict.
  std::vector<py::handle> opaque_objects_;
  ska::flat_hash_map<const PyObject*, size_t> index_;  ///< Into `containers_`.
  ska::flat_hash_map<const PyTypeObject*, bool> helper_types_;
  ska::flat_hash_map<PyObject*, Held> tensors_;
};

/// Sorts what a model changed in itself into what a program can repeat and what it cannot.
struct StateChanges {
  /// One tensor took the place of another, as in `self.total = self.total + x`.
  struct Assignment {
    std::string path;
    py::object before;
    py::object after;
    bool everywhere;  ///< False if the model still holds `before`, or replaced it in two ways.
  };

  explicit StateChanges(Snapshot& snapshot);

  std::vector<Assignment> assignments;  ///< One for each replaced tensor.
  std::vector<std::string> dropped;  ///< The paths of counters, and of tensors that came or went.
  std::vector<std::string> noticeable;  ///< Those, and any others that a later call could read.
  size_t longest_sequence = 0;
};

}  // namespace fxx
