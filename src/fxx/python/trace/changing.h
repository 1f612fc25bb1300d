// Values that will be others on the next call: random numbers, times, counters, and what the
// program stores for that call.
//
// The program gets the real value, in an object of its own that is followed by its address, as is
// all that is computed from it. A trace is refused only if one of them reaches the graph, as an
// argument or through a decision, and its source outlives the trace. A statement that only keeps
// books makes no such decision, unless other code reads an attribute that it changes.
#pragma once

#include <c10/util/hash.h>

#include <list>
#include <optional>
#include <unordered_map>

#include "fxx/python/cpython/bookkeeping.h"
#include "fxx/python/cpython/stepper.h"

namespace fxx {

class ChangingValues {
 public:
  struct Source {
    std::string reason;  ///< In `fxx._tracing.errors`.
    py::object subject;
    py::object line;   ///< None if the change is none of the program's.
    py::object owner;  ///< What keeps its state, or None if the process does.
    py::object kept;   ///< What the owner has gained on first use, and would still hold.
    bool reaches_graph = false;
    std::vector<py::object> decides;  ///< The attributes that bookkeeping changes according to it.
    bool has_moved = true;            ///< A counter may end where it began.
  };

  /// `varies(value, old)` says whether a value that takes the place of another follows the calls.
  explicit ChangingValues(py::object varies) : varies_(std::move(varies)) {}

  /// Returns what the program should get in the place of `value`.
  py::object add_source(py::handle value, std::string reason, py::handle owner);
  bool is_changing(py::handle value) const;
  /// Null unless the instruction belongs to a statement that only keeps books.
  const Bookkeeping* bookkeeping_at(const Step& step);
  void before(Step& step, Stepper& stepper);
  /// A value, or containers with values in them, become part of the graph.
  void note_use(py::handle value);
  /// A tensor is written to. It `accumulates` if its new contents depend on the old.
  void note_write(py::handle tensor, bool accumulates);
  /// Ends the watch, while the model is still as the program left it.
  void finish();
  /// A source that the graph depends on, if one is left once the model has been restored.
  std::optional<Source> lasting_source();

 private:
  using Sources = c10::SmallVector<Source*, 2>;
  /// An attribute, an item or global, or a cell.
  struct Location {
    py::handle owner;
    py::handle key;
    bool is_item = false;
  };
  struct Variable {
    py::object owner;
    py::object key;
    bool is_item = false;
    py::object first;  ///< Null if the program wrote to it before it read it.
    bool was_missing = false;
    int reads = 0;  ///< Outside bookkeeping.
    const Instruction* read_at = nullptr;
    bool was_counted = false;  ///< Whether that latest read is among `reads`.
    std::vector<py::object> decides;
    bool is_used = false;
    py::object compared_with;
    Source* source = nullptr;
  };
  /// A list, a deque or a set that the program has found in a variable.
  struct History {
    py::object container;
    py::object name;
    bool is_read = false;
    std::vector<py::object> decides;
    bool is_reset = false;  ///< Whether the program has emptied it before it read it.
    py::object first;       ///< Its contents before the first change.
    Source* source = nullptr;
  };
  using Address = std::pair<const PyObject*, Py_hash_t>;

  // variables.cpp
  void follow_variables(Step& step, Stepper& stepper);
  void follow_call(Step& step, Stepper& stepper);
  /// `fallback` is what the program takes a missing value for.
  void before_read(Step& step, Stepper& stepper, Location location, py::handle fallback = {});
  void before_store(Step& step, Location location, int depth);
  /// Null unless the write changes state.
  Source* before_write(const Step& step, Location location, py::handle value);
  bool is_new_state(const Step& step, Variable& variable, py::handle value);
  /// For `+=` on something that may be an array, or on its items.
  void update_array(py::handle array);
  void note_operands(const Step& step);
  Variable* variable_behind(py::handle number);
  void finish_variables();

  // histories.cpp
  void add_history(py::handle container, py::handle name);
  void follow_histories(Step& step);
  void follow_iterators(const Step& step, Stepper& stepper);
  void follow_method(const Step& step, History& history, std::string_view name);
  History* history_of(py::handle container);
  void read_history(const Step& step, py::handle container);
  void change_history(History& history);
  void finish_histories();

  // changing.cpp
  /// With `is_instruction`, the innermost frame is the one that makes the change.
  Source& new_source(std::string reason, py::handle key, py::handle owner,
                     bool is_instruction = true);
  void collect(py::handle value, Sources& sources, int depth) const;
  Sources sources_on_stack(const Step& step, int first, int count, int depth) const;
  /// The instruction decides something according to `sources`.
  void decide(const Step& step, const Sources& sources);
  void note_attribute(const Step& step);
  py::object mark(py::handle value, const Sources& sources);
  void mark_result(const Step& step, Stepper& stepper, Sources sources);
  void propagate(Step& step, Stepper& stepper);
  void propagate_call(Step& step, Stepper& stepper);
  /// Says whether any that the graph depends on is left.
  bool drop_dead_sources();

  py::object varies_;
  std::list<Source> sources_;
  std::unordered_map<const PyObject*, std::pair<py::object, Sources>> marks_;
  std::unordered_map<Address, Variable, c10::hash<Address>> variables_;
  ska::flat_hash_map<const PyObject*, Variable*> read_from_;  ///< By the number that was read.
  std::vector<std::pair<py::object, Variable*>> filled_;      ///< Tensors stored on first use.
  std::unordered_map<const PyObject*, History> histories_;
  const Instruction* last_update_ = nullptr;  ///< The latest augmented assignment.
  Sources passed_up_;  ///< Those of the values that generators and callbacks have given.
  std::unordered_map<const Instruction*, std::optional<Bookkeeping>> statements_;
  py::set used_attributes_;  ///< The names that are read outside bookkeeping.
  /// An attribute that bookkeeping reads, and one that it changes.
  std::vector<std::pair<py::object, py::object>> flows_;
};

}  // namespace fxx
