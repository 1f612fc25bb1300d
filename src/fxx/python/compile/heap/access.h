// What Python's operations read and write in C. Each function is called before CPython performs the
// operation, and tells the heap and the side_effects. Whatever the operation does in Python, such
// as a property or an overridden `__getitem__`, is watched as it runs and needs nothing here.
#pragma once

#include "fxx/python/compile/effects/side_effects.h"

namespace fxx::compile {

class Access {
 public:
  Access(Heap& heap, SideEffects& side_effects, RealRecorder& recorder)
      : heap_(heap), side_effects_(side_effects), recorder_(recorder) {}

  // attributes.cpp

  /// Returns the value, if it is stored as it is and no descriptor has a say.
  py::handle attribute(py::handle object, py::handle name);
  /// As the `__getattribute__` of the object's C base.
  py::handle native_attribute(py::handle object, py::handle name);
  void super_attribute(py::handle start, py::handle self, py::handle name);
  /// A null value deletes.
  void set_attribute(py::handle object, py::handle name, py::handle value);
  void set_native_attribute(py::handle object, py::handle name, py::handle value);
  /// `descriptor.__get__(object)`, where the object may be null.
  void get_through(py::handle descriptor, py::handle object, py::handle name);
  void set_through(py::handle descriptor, py::handle object, py::handle name, py::handle value);
  /// What `nn.Module.__getattr__` finds, or null.
  py::handle module_attribute(py::handle module, py::handle name);
  void global(py::handle globals, py::handle builtins, py::handle name);
  void cell(py::handle cell, py::handle name);
  void set_cell(py::handle cell, py::handle value);

  // containers.cpp

  /// Reads all that `==`, `hash` or arithmetic may reach.
  void inspect(py::handle object);
  /// Likewise, but a tracked number is left alone, also among the items of a tuple or a list.
  void inspect_but_numbers(py::handle object);
  /// As `inspect`, and the addresses that `repr` or `hash` would reveal.
  void reveal(py::handle object);
  void iterate(py::handle iterable);
  void length(py::handle object);
  void truth(py::handle object);
  void contains(py::handle container, py::handle item);
  void item(py::handle container, py::handle key);
  void native_item(py::handle container, py::handle key);
  /// As `dict.get`.
  void entry(py::handle dict, py::handle key);
  void set_item(py::handle container, py::handle key, py::handle value);
  void set_native_item(py::handle container, py::handle key, py::handle value);
  /// `target += operand` and its like.
  void update(py::handle target, py::handle operand);
  /// Refuses a tensor that operators cannot be recorded for. If its sizes are needed, it fixes
  /// them, or refuses those that the data decides.
  void require_tensor(py::handle tensor, std::string_view needs_size_for = {});

  /// Whether one of these wants the result of the running frame's operation, which may run other
  /// frames first.
  bool is_awaiting() const { return awaiting_ && Frame::current().raw == awaited_in_; }
  void deliver(py::handle result) {
    if (is_awaiting()) std::exchange(awaiting_, nullptr)(result);
  }

 private:
  py::handle generic_attribute(py::handle object, Kind kind, py::handle name);
  void type_attribute(py::handle type, py::handle name);
  void fallback_attribute(py::handle object, py::handle name);
  void getter(py::handle descriptor, py::handle object, py::handle name);
  void track_shape(py::handle tensor, py::handle result);
  bool can_assign_gradient(py::handle tensor, py::handle value);
  void tensor_getter(py::handle descriptor, py::handle tensor, py::handle name);
  void read_history(py::handle descriptor, py::handle tensor, py::handle name);

  void inspect(py::handle object, bool addresses, ska::flat_hash_set<const PyObject*>& seen);
  void tensor_index(py::handle tensor, py::handle index, int depth);
  void missing_entry(py::handle dict);
  /// The kind of an object whose state C code is about to read.
  Kind readable_kind(py::handle object);

  void await_result(std::function<void(py::handle)> then) {
    awaiting_ = std::move(then);
    awaited_in_ = Frame::current().raw;
  }

  Heap& heap_;
  SideEffects& side_effects_;
  RealRecorder& recorder_;
  std::function<void(py::handle)> awaiting_;
  const _PyInterpreterFrame* awaited_in_ = nullptr;
};

/// The special method of an object, if a Python class has replaced that of its C base.
py::handle overridden(py::handle object, py::handle name);

}  // namespace fxx::compile
