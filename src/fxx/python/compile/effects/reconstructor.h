// Writes the steps that make a fresh object again, once it escapes the call.
//
// An object is built as it is at that moment. From then on it is followed: each `catch_up` compares
// it with what was built, and repeats the difference. So the engine never has to watch a write to a
// fresh object, and sharing and cycles are kept.
#pragma once

#include <unordered_map>

#include "fxx/python/compile/effects/python_steps.h"
#include "fxx/python/compile/engine/call.h"
#include "fxx/python/compile/heap/heap.h"

namespace fxx::compile {

class Reconstructor {
 public:
  /// Steps for a script that runs inside the graph, and the tensors and numbers that it takes
  /// from there.
  struct Inside {
    PythonSteps script;
    Objects tensors;
  };

  Reconstructor(Heap& heap, RealRecorder& recorder) : heap_(heap), recorder_(recorder) {}

  /// Steps go to `inside` until this is called with null, and then to the epilogue again.
  void write_to(Inside* inside);
  PythonSteps& epilogue() { return epilogue_; }
  /// The graph's results as the capture saw them.
  const Objects& results() const { return results_; }

  /// It grows with anything that a failure would leave half done.
  size_t size() const { return built_.size() + changes_; }
  /// An iterator cannot be followed, so it can be built only once the program has stopped and all
  /// that it iterates over is final.
  void allow_iterators() { allows_iterators_ = true; }

  Operand operand(py::handle object);
  /// Computes `number` again, with what `present` holds in the place of `source`.
  Operand recomputed(py::handle number, py::handle source, Reg present);
  Reg emit(Action action, Operands operands);
  /// Emits a call with its arguments and the torch function modes as they are now. `first` goes
  /// before them.
  Reg emit_call(const Call& call, Action action = actions::call_under_modes, Operands first = {});
  /// The present state, as a tuple for `set_function_state`.
  Operand function_state();

  /// Repeats changes to what was built, as far as the current script needs them or in all.
  void catch_up(bool all = false);
  /// Follows a container that a register holds already. `known` says whether it is right as it is.
  void follow(py::handle container, Kind kind, Reg reg, bool known);
  /// A step has put `object` into `reg`.
  void note_built(py::handle object, Reg reg);
  std::optional<Reg> built_register(py::handle object) const;
  /// Accepts what an opaque call did to the objects that were built for it.
  void accept_changes();
  /// Fills in the built objects of this call.
  void fill(Registers& registers) const;
  /// Takes the tracked numbers out of them.
  void untrack_numbers() const;

  /// `stand_in` takes the place of what `callee(*arguments)` gives, and must not escape itself.
  void note_stand_in(py::handle stand_in, py::handle callee, Objects arguments);
  bool used_stand_in() const { return used_stand_in_; }
  /// The graph has a plain tensor in its place.
  void note_subclassed(py::handle tensor) { subclassed_.emplace(tensor.ptr()); }
  /// The address of a fresh object, which will be another on each call.
  void note_address(py::handle number) { addresses_.add(number); }

 private:
  struct Built {
    py::object object;
    Reg reg;
    bool inside;
  };
  /// A container, or with an offset one member of an object.
  struct Followed {
    py::object object;
    Reg reg;
    Kind kind;
    Py_ssize_t offset;
    bool inside;
    std::optional<Objects> contents;
  };
  struct StandIn {
    py::object object;
    py::object callee;
    Objects arguments;
  };

  /// A tensor keeps the values that it has now, even if the graph goes on to write to it.
  Operand operand_as_it_is(py::handle object);
  void freeze_tensors_in(py::handle object, int depth);
  Operand tensor_operand(py::handle tensor);
  Operand number_operand(Term& term);
  Reg build_iterator(py::handle iterator);
  Operand build(py::handle object, Kind kind);
  Reg build_immutable(py::handle object, Kind kind);
  Reg build_holder(py::handle object);
  Reg allocate(py::handle object, Kind kind);
  void follow_attributes(py::handle object, const Operand& where);
  /// Follows a part of an object that a step has just made empty, and fills it.
  void fill_new(py::handle object, Reg reg, Kind kind, Py_ssize_t offset);
  void catch_up_with(Followed& followed);
  /// Emits a call of a function that is the same on every call.
  Reg emit_fixed(py::handle function, Operands arguments);
  Operands operands(const Objects& objects, Operands first = {});

  Heap& heap_;
  RealRecorder& recorder_;
  PythonSteps epilogue_;
  Inside* inside_ = nullptr;
  Objects results_;
  std::unordered_map<const PyObject*, size_t> result_positions_;
  std::unordered_map<const PyObject*, Built> built_;
  std::deque<Followed> followed_;
  /// Whether the epilogue has used something that was built inside the graph.
  bool shares_with_inside_ = false;
  bool allows_iterators_ = false;
  size_t changes_ = 0;
  std::unordered_map<const PyObject*, StandIn> stand_ins_;
  bool used_stand_in_ = false;
  py::set addresses_;
  /// A dead one's address may be another tensor's by now, which then gets the class that it has.
  ska::flat_hash_set<const PyObject*> subclassed_;
};

}  // namespace fxx::compile
