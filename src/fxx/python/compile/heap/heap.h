// Where each object that the program touches came from, and what it read of it.
//
// An object is *outer* if a path leads to it from the callee or its arguments as they were when the
// call began. It then has a register, and each read of it adds a guard about that first state. An
// object is *fresh* if it was born during the call, and needs no guards. Any other is refused.
#pragma once

#include <c10/util/FunctionRef.h>

#include <deque>
#include <functional>
#include <memory>

#include "fxx/python/compile/engine/call.h"
#include "fxx/python/compile/numbers/numbers.h"
#include "fxx/python/cpython/frames.h"

namespace fxx::compile {

/// Whose code is running.
enum class Phase : uint8_t {
  Program,
  Opaque,    ///< It will run again as a node of the graph, before `SideEffects` is applied.
  Repeated,  ///< It will run again outside the graph, so only its writes matter.
};

/// Parts of one object. A key is a dict's key, or the offset of a member.
struct Parts {
  py::set keys;
  bool all = false;

  /// A null key stands for the whole object.
  void add(py::handle key) { key ? void(keys.add(key)) : void(all = true); }
  bool overlap(py::handle key) const { return all || !key || keys.contains(key); }
};

struct Outer {
  struct Writes {
    Objects before;  ///< A container's first contents.
    Parts parts;
    bool only_appends = true;
    std::optional<Objects> latest;  ///< As the program left it, if other threads may change it.
  };

  /// Call this before the program writes to a place.
  void note_write(py::handle key);
  /// How many items a list has gained. Nothing if it has changed in another way too.
  std::optional<Py_ssize_t> growth() const;

  py::object object;
  Reg reg;
  Kind kind;
  bool whole = false;  ///< Whether all its contents, or all that a function needs, are guarded.
  bool sized = false;
  bool pinned = false;
  bool is_sealed = false;   ///< Whether its numbers must stay the objects that they are.
  py::object first_length;  ///< Of a list, as a tracked number.
  Outer* attributes = nullptr;
  std::unique_ptr<Writes> writes;
  /// A dict of the parts that the program knows, if other threads may change them.
  py::object seen;
};

/// A string, or a scalar of NumPy's, that is another on each call. See texts.h.
struct Deferred {
  /// The numbers and other such strings that it shows. None if the program can never read it.
  Objects parts;
  /// How to make it, unless it has been built already.
  std::optional<Call> recipe;
};

class Heap {
 public:
  Heap(Guards& guards, RealRecorder& recorder, Numbers& numbers, Profile& profile);

  Phase phase() const { return phase_; }
  /// Returns the phase that it leaves.
  Phase enter_phase(Phase phase);

  /// Guards the class when it first sees it.
  Kind kind_of(py::handle object) { return is_atom(object) ? Kind::Value : know_type(object); }
  /// Whether no read of it needs a guard, told at a glance.
  bool is_settled(py::handle object) const {
    return is_atom(object) && !is_deferred(object) && numbers_.find(object) == nullptr;
  }
  void defer(py::handle object, Deferred how) {
    deferred_.emplace(object.ptr(), std::pair(borrow(object), std::move(how)));
  }
  const Deferred* find_deferred(py::handle object) const {
    const auto found = deferred_.empty() ? deferred_.end() : deferred_.find(object.ptr());
    return found != deferred_.end() ? &found->second.second : nullptr;
  }
  bool is_deferred(py::handle object) const { return find_deferred(object) != nullptr; }
  /// Pins a number, or those that a string shows.
  void settle(py::handle object);
  /// A value, or a tuple of them.
  bool is_constant(py::handle object);
  Outer* find(py::handle object) const {
    const auto found = by_address_.find(object.ptr());
    return found != by_address_.end() ? found->second : nullptr;
  }
  /// Takes an object that `reg` will hold on later calls, or null, and guards what it is.
  Outer* adopt(py::handle object, Reg reg);
  /// Likewise, where the program can be given another object in its place. That has tracked
  /// numbers in place of those that vary.
  py::object take(py::handle object, Reg reg);
  /// Takes an object that never changes, and that later calls may share with this one.
  void adopt_constant(py::handle object);
  /// Takes a class or a function that guards already vouch for, by identity.
  Outer& adopt_known(py::handle object);
  /// A register that guards can fill with an outer object, a class, a constant or a tuple of them.
  Reg register_of(py::handle object);
  /// Fills in the outer objects of this call.
  void fill(Registers& registers) const;

  /// Takes note of an object that nothing else refers to, and of its parts that are like it.
  void note_if_fresh(py::handle object) {
    if (Py_REFCNT(object.ptr()) == 1 && !is_atom(object)) note_fresh(object);
  }
  void note_fresh(py::handle object);
  bool is_fresh(py::handle object) const { return allocations_.count(object.ptr()) > 0; }
  /// Whether a call's result may be of unknown origin, or impossible to make again.
  bool is_doubtful(py::handle object);
  /// Whether it was born in the opaque call that is running.
  bool is_local(py::handle object) const;

  /// Checks that a place may be read. Null if that needs no guard.
  Outer* read(py::handle object, Kind kind, py::handle key = {});
  /// Code that runs again on every call has changed this place, so no guard can foresee it.
  void taint(py::handle object, py::handle key = {});
  bool is_tainted(py::handle object, py::handle key) const;
  void note_class_write(py::handle type, py::handle name) {
    written_classes_.push_back(borrow(type));
    written_in_classes_.add(name);
  }
  bool has_writes() const;
  void for_each_written(c10::function_ref<void(Outer&)> f);

  /// A dict's value, or null. The key must be one that `is_simple_key` accepts.
  py::handle entry(py::handle dict, py::handle key);
  bool has_entry(py::handle dict, py::handle key);
  /// Whether an entry is a dict without entries. It guards no more than that.
  bool entry_is_empty(py::handle dict, py::handle key);
  bool is_simple_key(py::handle key);
  py::handle member(py::handle object, Py_ssize_t offset, py::handle name);
  void list_item(py::handle list, Py_ssize_t index);
  void contents(py::handle container, Kind kind);
  void length(py::handle container, Kind kind);
  /// That of a list as a tracked number, if it has changed between calls. Otherwise null.
  py::object varying_length(py::handle list);
  void truth(py::handle container, Kind kind);
  /// The result of a C getter, which must be free of effects.
  void probe(py::handle object, py::handle descriptor);
  /// The object that a `weakref.proxy` stands for.
  py::handle behind_proxy(py::handle proxy);
  /// The program looked at an object's address.
  void pin(py::handle object);

  /// What a class or its bases define, or null. With `after`, only the bases that follow it.
  py::handle class_attribute(py::handle type, py::handle name, py::handle after = {});
  py::handle class_dict(py::handle type);
  /// Null if there is none, and `make` is false.
  py::handle instance_dict(py::handle object, Kind kind, bool make);
  /// Guards what a call of a Python function depends on, before its first instruction.
  void enter_function(py::handle function);

  /// Whether C code looks at the number that this special method returns.
  bool is_conversion(py::handle function) const { return conversions_.count(function.ptr()) > 0; }

  /// Gives the user's objects their own numbers back.
  void untrack_numbers();

  // heap_overrides.cpp

  /// Guards the torch function modes under which the segment begins.
  void adopt_modes();
  /// Those that are on the stack now.
  Objects modes();
  /// Whether it is the `__torch_function__` of a class.
  bool is_override(py::handle function) const { return overrides_.count(function.ptr()) > 0; }
  /// Whether a subclass of `Tensor` with one has been seen.
  bool has_subclasses() const { return has_subclasses_; }
  /// Whether it is a tensor with a `__torch_dispatch__`, whose attributes the graph has made.
  bool is_new_wrapper(py::handle object) const;
  /// Guards the metadata of the outer ones that the graph takes.
  void guard_wrappers();

  // heap_drops.cpp: writes that drop an object, whose finalizer must run at that moment.

  /// A null value deletes.
  void drop_entry(py::handle dict, py::handle key, py::handle value);
  void drop_member(py::handle object, Py_ssize_t offset, py::handle name, py::handle value);
  /// Any of a container's items may go.
  void drop_items(py::handle container);
  /// A frame that a break has interrupted lets go of what it held there.
  void drop_variable(py::handle value);

  // Guards describe the objects as a segment found them. If another thread changes one during a
  // capture, the next read would pass for a constant, so that capture is given up.

  bool is_shared() const { return is_shared_; }
  /// The program has read a part, or is about to write it.
  void note_seen(Outer& outer, py::handle key, py::handle value) const;
  /// Tells the guards which of the places that they read are written to.
  void note_updates();

  Guards& guards() { return guards_; }
  Numbers& numbers() { return numbers_; }

 private:
  struct Slot {
    Reg reg;
    bool adopted;
  };
  using SlotKey = std::pair<const void*, const void*>;
  struct SlotHash {
    size_t operator()(const SlotKey& key) const {
      return (std::hash<const void*>()(key.first) * 31) + std::hash<const void*>()(key.second);
    }
  };

  Kind know_type(py::handle instance);
  Outer& add(py::handle object, Reg reg, Kind kind);
  void adopt_builtin(Outer& outer);
  void adopt_parts(Outer& outer);
  void adopt_tensor(const Outer& outer);
  /// Says whether guards can tell its metadata.
  bool adopt_wrapper(const Outer& outer);
  Reg load_contents(Outer& outer, size_t count);
  void adopt_contents(Outer& outer, const Objects& contents);
  void take_contents(Outer& outer);
  bool holds_varying(py::handle object, Path path);
  py::object take_tuple(py::handle tuple, Reg reg);
  Slot* entry_slot(py::handle dict, py::handle key);
  py::handle take_entry(py::handle dict, py::handle key);
  py::handle take_member(py::handle object, Py_ssize_t offset, py::handle name);
  Command load_of_entry(const Outer& dict, py::handle key);
  bool may_be_owned(py::handle part) const;
  /// Says whether the place still has its first value, which needs a guard.
  bool drop(py::handle owner, py::handle key, py::handle old);
  py::handle as_last_seen(py::handle object, py::handle key, py::handle value) const;
  static void require_as_left(const Outer& outer);

  Guards& guards_;
  RealRecorder& recorder_;
  Numbers& numbers_;
  Profile& profile_;
  Phase phase_ = Phase::Program;
  uint32_t opaque_calls_ = 0;

  std::deque<Outer> outers_;
  ska::flat_hash_map<const PyObject*, Outer*> by_address_;
  ska::flat_hash_map<const PyTypeObject*, Kind> kinds_;
  ska::flat_hash_map<SlotKey, Slot, SlotHash> slots_;
  /// The special methods of the classes seen so far, which C code may call.
  ska::flat_hash_set<const PyObject*> specials_;
  ska::flat_hash_set<const PyObject*> conversions_;
  ska::flat_hash_set<const PyObject*> overrides_;
  bool has_subclasses_ = false;
  std::vector<std::pair<const Outer*, py::object>> wrappers_;  ///< With their first metadata.
  /// With the opaque call that each was born in. Deaths need no watching: an older object that is
  /// still alive never gave its address away.
  ska::flat_hash_map<const PyObject*, uint32_t> allocations_;
  ska::flat_hash_map<const PyObject*, std::pair<py::object, Parts>> taints_;
  std::unordered_map<const PyObject*, std::pair<py::object, Deferred>> deferred_;
  py::set written_in_classes_;
  Objects written_classes_;
  bool is_shared_ = has_other_threads();
};

/// As in `a list` or `an object of class Box`, for refusals.
std::string describe_object(py::handle object);

}  // namespace fxx::compile
