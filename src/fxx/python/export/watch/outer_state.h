// What a model's code can change outside the model: globals, closures, default arguments, the
// attributes of classes, and the containers in them. Each function brings in what it names, just
// before it first runs. So the model can be called again from where it began, and leave no trace.
#pragma once

#include <c10/util/flat_hash_map.h>
#include <c10/util/hash.h>

#include <optional>
#include <set>
#include <string>

#include "fxx/python/cpython/frames.h"
#include "fxx/python/export/watch/code_facts.h"
#include "fxx/python/model/snapshot.h"

namespace fxx {

/// Whether a value gives other results on each use: a clock, a random generator, an iterator or a
/// channel, a method of one, or a module of them.
bool is_source(py::handle value);

class OuterState {
 public:
  OuterState() = default;
  OuterState(const OuterState&) = delete;
  OuterState& operator=(const OuterState&) = delete;

  /// `model` has what needs no second copy.
  void note_call(const Frame& frame, const CodeFacts& facts, const Snapshot& model);
  void note_opaque_objects(const Snapshot& model);
  void note_channel() { names_source_ = true; }
  /// Ends a recording, and names something that it has changed. The changes of the first one stay,
  /// except for fake tensors that it stored. Those of later ones are undone.
  std::optional<std::string> settle();
  /// Goes back to before the first recording, until `settle`.
  void rewind();

  /// Of the lists and deques in which a recording has done more than append.
  size_t longest_sequence() const { return longest_sequence_; }
  const py::list& sources() const { return sources_; }
  bool has_source() const { return names_source_ || !sources_.empty(); }

 private:
  using Items = std::vector<Item>;
  /// A container, or else one variable: a cell, or a key of a dict or a class.
  struct Variable {
    py::object owner;
    py::object key;
    py::object name;
    Items before;
    Items after;
    bool is_models = false;  ///< Then no change stays.

    Items read() const;
    void write(const Items& items) const;
  };
  struct Search {
    const CodeFacts& facts;
    const Snapshot& model;
  };

  void visit(py::handle value, py::handle name, const Search& search, int depth);
  void visit_namespace(py::handle owner, const Search& search, int depth);
  /// Says whether the place is new.
  bool add(py::handle owner, py::handle key, py::handle name);
  void drop_dead_places();

  std::vector<Variable> places_;
  std::set<std::pair<const PyObject*, const PyObject*>> known_;  ///< Owners and keys.
  /// Code, with its globals or with the class of its `self`.
  ska::flat_hash_set<std::pair<const PyObject*, const void*>,
                     c10::hash<std::pair<const PyObject*, const void*>>>
      visited_;
  std::vector<py::object> caches_;  ///< Those of `functools`.
  py::list sources_;
  py::object random_states_;
  size_t longest_sequence_ = 0;
  bool names_source_ = false;
  bool is_settled_ = false;
  bool is_rewound_ = false;
};

}  // namespace fxx
