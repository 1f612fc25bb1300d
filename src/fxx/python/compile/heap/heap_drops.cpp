// The engine and the registers keep objects alive until the segment ends. So an instruction that
// drops one whose death can be seen is a break, and a guard keeps such objects from the others.
#include "fxx/python/compile/heap/heap.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/cpython/collector.h"

namespace fxx::compile {

/// It allows for the references of the heap, `SideEffects` and a variable. A wrong yes costs a
/// break.
bool Heap::may_be_owned(py::handle part) const {
  return Py_REFCNT(part.ptr()) <= (find(part) != nullptr ? 4 : 2);
}

bool Heap::drop(py::handle owner, py::handle key, py::handle old) {
  const Outer* outer = find(owner);
  if (outer == nullptr || phase_ != Phase::Program) return false;
  const bool is_first = !outer->writes || !outer->writes->parts.overlap(key);
  // An outer object that the program has put there, bare or in a container, has another owner too.
  const auto has_other_owner = [&](py::handle part) { return !is_first && find(part) != nullptr; };
  const auto is_owned = [&](py::handle part) {
    return !has_other_owner(part) && may_be_owned(part);
  };
  if (!has_other_owner(old) && dies_visibly(old, is_owned))
    throw Refusal(Reason::Finalizer, describe_object(old));
  return is_first;
}

void Heap::drop_entry(py::handle dict, py::handle key, py::handle value) {
  if (find(dict) == nullptr) return;
  const py::handle old = PyDict_GetItem(dict.ptr(), key.ptr());
  if (old && old.is(value) && find(old) != nullptr) return;
  if (drop(dict, key, old))
    guards_.check({.code = Command::Droppable, .a = guards_.load(load_of_entry(*find(dict), key))});
}

void Heap::drop_member(py::handle object, Py_ssize_t offset, py::handle name, py::handle value) {
  const py::handle old = member_at(object, offset);
  if ((old && old.is(value) && find(old) != nullptr) || !drop(object, py::int_(offset), old))
    return;
  const Reg reg = guards_.load({.code = Command::Member,
                                .a = find(object)->reg,
                                .number = offset,
                                .constant = borrow(name)});
  guards_.check({.code = Command::Droppable, .a = reg});
}

void Heap::drop_items(py::handle container) {
  const Outer* outer = find(container);
  if (outer == nullptr || phase_ != Phase::Program) return;
  if (has_part_that_dies_visibly(container, [this](py::handle part) { return may_be_owned(part); }))
    throw Refusal(Reason::Finalizer, "an item of " + describe_object(container));
  if (!outer->writes || !outer->writes->parts.all)
    guards_.check({.code = Command::Droppable, .a = outer->reg, .number = 1});
}

void Heap::drop_variable(py::handle value) {
  // The frame and the continuation hold it, and the recorder holds a tensor that the heap knows.
  const int holders = 2 + (find(value) == nullptr ? 0 : is_tensor(value) ? 2 : 1);
  const bool is_last = Py_REFCNT(value.ptr()) <= holders;
  if (is_last && dies_visibly(value, [this](py::handle part) { return may_be_owned(part); }))
    throw Refusal(Reason::Finalizer, describe_object(value));
}

}  // namespace fxx::compile
