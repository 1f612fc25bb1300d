// The program's writes to outer objects, and its other effects. Each write is announced before it
// happens. Only an effect or the caller can observe one, so writes wait here until then, and their
// values are built as late as possible.
#pragma once

#include "fxx/python/compile/effects/reconstructor.h"
#include "fxx/python/cpython/frames.h"

namespace fxx::compile {

class SideEffects {
 public:
  SideEffects(Heap& heap, Reconstructor& reconstructor, RealRecorder& recorder)
      : heap_(heap), reconstructor_(reconstructor), recorder_(recorder) {}

  /// A null value deletes, here and below.
  void set_entry(py::handle dict, py::handle key, py::handle value);
  void set_class_attribute(py::handle type, py::handle name, py::handle value);
  void set_member(py::handle object, Py_ssize_t offset, py::handle name, py::handle value);
  /// A change that cannot fail and reads nothing, such as `append`. The first argument changes.
  void change(py::handle method, Objects arguments);
  /// Any other change of a container. It depends on all the contents.
  void rewrite(py::handle container, Kind kind);
  /// `method` has changed its first argument, and returned `result`.
  void changed(py::handle method, Objects arguments, py::handle result);
  /// The program may advance an outer generator from now on. That depends on all its state.
  void open_generator(py::handle generator);
  /// A change that only C code understands.
  void change_unknown(py::handle object);

  /// The program is about to assign the `grad` of an outer tensor.
  void set_gradient(py::handle tensor, py::handle value);
  /// The next node is a backward pass, which sets the `grad` of the `leaves`. Gives the tensors
  /// whose `grad` it must assign first.
  Objects hand_over_gradients(const Objects& leaves);
  /// Checks that a `grad` may be read. Says whether it is still the one that guards can see.
  bool has_first_gradient(py::handle tensor) const;

  /// How many writes are waiting.
  size_t size() const { return pending_.size(); }
  /// Writes the steps for all that has happened so far.
  void flush(bool all = false);
  /// Whether all the writes so far are early ones.
  bool is_early() const { return is_early_; }
  EarlyWrites& early_writes() { return early_writes_; }
  /// A frame has finished an instruction, and with it the writes that it announced.
  void after_instruction(const Frame& frame);
  /// Puts the outer objects back as they were.
  void roll_back();

 private:
  struct Pending {
    Action action;
    Objects values;
    py::object result;
    Action read = nullptr;  ///< For an update of a number, how to read the place.
    py::object old;
  };

  /// Null unless the write must be repeated.
  Outer* announce(py::handle object, Kind kind, py::handle key, py::handle value = {});
  void add(Pending write);
  void add_early(const Pending& write);
  bool needs_no_graph(py::handle value);

  Heap& heap_;
  Reconstructor& reconstructor_;
  RealRecorder& recorder_;
  std::vector<Pending> pending_;
  std::vector<Pending> undo_;
  ska::flat_hash_set<const PyObject*> rewritten_;
  std::vector<std::pair<Outer*, const _PyInterpreterFrame*>> under_way_;
  /// Whether each `grad` that the call has changed is still to be assigned.
  ska::flat_hash_map<const PyObject*, bool> changed_gradients_;
  Objects assigned_gradients_;           ///< The tensors of those that are.
  std::vector<size_t> early_gradients_;  ///< Their places among the early writes.
  bool has_run_backward_ = false;
  EarlyWrites early_writes_;
  bool is_early_ = true;
};

}  // namespace fxx::compile
