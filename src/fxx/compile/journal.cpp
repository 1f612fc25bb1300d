#include "fxx/compile/journal.h"

#include <ranges>

#include "fxx/cpython/generators.h"

namespace fxx::compile {
namespace {

Objects as_call(py::handle method, Objects arguments) {
  arguments.insert(arguments.begin(), {py::object(), borrow(method)});
  return arguments;
}

}  // namespace

Outer* Journal::announce(py::handle object, Kind kind, py::handle key) {
  Outer* outer = heap_.find(object);
  if (heap_.phase() == Phase::Repeated) return heap_.taint(object, key), nullptr;
  if (heap_.phase() == Phase::Opaque) {
    if (heap_.is_local(object)) return nullptr;
    heap_.read(object, kind, key);  // The journal's writes would come after this one.
    if (outer != nullptr) tape_.note_irreversible();
    return heap_.taint(object, key), nullptr;
  }
  if (outer == nullptr) return heap_.read(object, kind, key), nullptr;
  outer->note_write(key);
  return rewritten_.count(object.ptr()) == 0 ? outer : nullptr;
}

void Journal::set_entry(py::handle dict, py::handle key, py::handle value) {
  if (heap_.phase() == Phase::Repeated) {
    return heap_.taint(dict, PyUnicode_CheckExact(key.ptr()) ? key : py::handle());
  }
  if (!heap_.is_simple_key(key)) return rewrite(dict, Kind::Dict);
  if (!value && !heap_.has_entry(dict, key)) return;
  if (announce(dict, Kind::Dict, key) != nullptr)
    pending_.push_back({actions::set_entry, {borrow(dict), borrow(key), borrow(value)}});
}

void Journal::set_class_attribute(py::handle type, py::handle name, py::handle value) {
  const py::handle dict =
      heap_.phase() == Phase::Repeated ? as_type(type)->tp_dict : heap_.class_dict(type);
  if (!value && heap_.phase() != Phase::Repeated && !heap_.has_entry(dict, name)) return;
  heap_.note_class_write(name);
  if (announce(dict, Kind::Dict, name) == nullptr) return;
  const py::handle old = PyDict_GetItem(dict.ptr(), name.ptr());
  undo_.push_back({actions::set_class_attribute, {borrow(type), borrow(name), borrow(old)}});
  pending_.push_back({actions::set_class_attribute, {borrow(type), borrow(name), borrow(value)}});
}

void Journal::set_member(py::handle object, Py_ssize_t offset, py::handle name, py::handle value) {
  const py::int_ key(offset);
  if (heap_.phase() == Phase::Repeated) return heap_.taint(object, key);
  if (!value && !heap_.member(object, offset, name)) return;
  const Kind kind = heap_.kind_of(object);
  if (announce(object, kind, key) == nullptr &&
      (heap_.phase() != Phase::Program || !heap_.find(object)))
    return;
  undo_.push_back({actions::set_member, {borrow(object), key, borrow(member_at(object, offset))}});
  pending_.push_back({actions::set_member, {borrow(object), key, borrow(value)}});
}

void Journal::change(py::handle method, Objects arguments) {
  if (heap_.phase() == Phase::Repeated) return heap_.taint(arguments[0]);
  if (announce(arguments[0], heap_.kind_of(arguments[0]), {}) != nullptr)
    pending_.push_back({actions::call, as_call(method, std::move(arguments))});
}

void Journal::changed(py::handle method, Objects arguments, py::handle result) {
  const size_t before = pending_.size();
  change(method, std::move(arguments));
  if (pending_.size() > before && !result.is_none()) pending_.back().result = borrow(result);
}

void Journal::rewrite(py::handle container, Kind kind) {
  if (heap_.phase() == Phase::Program) heap_.contents(container, kind);
  if (const Outer* outer = announce(container, kind, {})) {
    rewritten_.insert(container.ptr());
    builder_.follow(container, kind, outer->reg, /*known=*/true);
  }
}

void Journal::open_generator(py::handle generator) {
  Outer* outer = heap_.find(generator);
  if (outer->kind == Kind::Frame) return;
  outer->kind = Kind::Frame;
  rewrite(generator, Kind::Frame);
  if (const Objects state = generator_state(generator); !state.empty())
    heap_.enter_function(state[kFunctionInGeneratorState]);
}

void Journal::change_unknown(py::handle object) {
  if (heap_.phase() == Phase::Repeated) return heap_.taint(object);
  const bool is_kept = heap_.find(object) != nullptr || builder_.built_register(object);
  if (heap_.phase() == Phase::Program && is_kept)
    throw Refusal(Reason::OpaqueObject, describe_object(object));
  announce(object, heap_.kind_of(object), {});
}

void Journal::flush(bool all) {
  for (const auto& [action, values, result] : std::exchange(pending_, {})) {
    Operands operands;
    for (const py::object& value : values) operands.push_back(builder_.operand(value));
    const Reg reg = builder_.emit(action, std::move(operands));
    if (result) builder_.note_built(result, reg);
  }
  builder_.catch_up(all);
}

void Journal::roll_back() {
  // A class must hear of the change, which a write to its dict would not tell it.
  for (const Pending& undo : std::views::reverse(undo_)) undo.action(pointers_to(undo.values));
  heap_.for_each_written([](const Outer& outer) {
    if (!can_refill(outer.kind)) return;
    const Values before = pointers_to(outer.writes->before);
    if (!std::ranges::equal(pointers_to(contents_of(outer.object, outer.kind)), before))
      refill(outer.object, outer.kind, before);
  });
}

}  // namespace fxx::compile
