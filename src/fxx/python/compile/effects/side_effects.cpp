#include "fxx/python/compile/effects/side_effects.h"

#include <ranges>

#include "fxx/ir/words.h"
#include "fxx/python/compile/rules/support.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/cpython/generators.h"

namespace fxx::compile {
namespace {

bool may_drop_items(py::handle method, py::handle container, Kind kind) {
  return (kind == Kind::Deque && !container.attr("maxlen").is_none()) ||
         Words("clear discard").contains(text_of(py::object(method.attr("__name__"))));
}

Objects as_call(py::handle method, Objects arguments) {
  arguments.insert(arguments.begin(), {py::object(), borrow(method)});
  return arguments;
}

}  // namespace

Outer* SideEffects::announce(py::handle object, Kind kind, py::handle key, py::handle value) {
  Outer* outer = heap_.find(object);
  if (heap_.phase() == Phase::Repeated) {
    heap_.taint(object, key);
    return nullptr;
  }
  if (heap_.phase() == Phase::Opaque) {
    if (heap_.is_local(object)) return nullptr;
    heap_.read(object, kind, key);  // `SideEffects`'s writes would come after this one.
    if (outer != nullptr) recorder_.note_irreversible();
    heap_.taint(object, key);
    return nullptr;
  }
  if (outer == nullptr) {
    heap_.read(object, kind, key);
    return nullptr;
  }
  outer->note_write(key);
  if (key) heap_.note_seen(*outer, key, value);
  if (rewritten_.count(object.ptr()) == 0) return outer;
  if (outer->writes->latest) {
    heap_.read(object, kind);
    outer->writes->latest.reset();
    under_way_.emplace_back(outer, Frame::current().raw);
  }
  return nullptr;
}

bool SideEffects::needs_no_graph(py::handle value) {
  if (!value || heap_.find(value) != nullptr || heap_.is_constant(value)) return true;
  const Term* term = heap_.numbers().find(value);
  return term != nullptr && term->source == Term::Source::Guard;
}

void SideEffects::add_early(const Pending& write) {
  // A call begins with its keywords and its method.
  const std::span<const py::object> values = write.values;
  const size_t fixed = write.action == actions::call ? 2 : 0;
  is_early_ = is_early_ && std::ranges::all_of(values.subspan(fixed), [this](py::handle value) {
                return needs_no_graph(value);
              });
  if (is_early_) {
    Operands operands;
    for (size_t i = 0; i < values.size(); ++i)
      operands.push_back(i < fixed ? Operand::constant(values[i])
                                   : reconstructor_.operand(values[i]));
    early_writes_.script.add(write.action, std::move(operands), heap_.guards().new_register());
    early_writes_.next_nodes.push_back(recorder_.next_id());
  }
}

void SideEffects::add(Pending write) {
  add_early(write);
  if (heap_.numbers().find(write.old) == nullptr) write.old = {};
  pending_.push_back(std::move(write));
}

void SideEffects::after_instruction(const Frame& frame) {
  std::erase_if(under_way_, [&](const auto& write) {
    const auto [outer, writer] = write;
    if (writer == frame.raw) outer->writes->latest = contents_of(outer->object, outer->kind);
    return writer == frame.raw;
  });
}

void SideEffects::set_entry(py::handle dict, py::handle key, py::handle value) {
  if (heap_.phase() == Phase::Repeated) {
    return heap_.taint(dict, PyUnicode_CheckExact(key.ptr()) ? key : py::handle());
  }
  if (!heap_.is_simple_key(key)) return rewrite(dict, Kind::Dict);
  if (!value && !heap_.has_entry(dict, key)) return;
  heap_.drop_entry(dict, key, value);
  if (announce(dict, Kind::Dict, key, value) == nullptr) return;
  add({.action = actions::set_entry,
       .values = {borrow(dict), borrow(key), borrow(value)},
       .read = actions::get_entry,
       .old = borrow(PyDict_GetItem(dict.ptr(), key.ptr()))});
}

void SideEffects::set_class_attribute(py::handle type, py::handle name, py::handle value) {
  const py::handle dict =
      heap_.phase() == Phase::Repeated ? as_type(type)->tp_dict : heap_.class_dict(type);
  if (!value && heap_.phase() != Phase::Repeated && !heap_.has_entry(dict, name)) return;
  heap_.drop_entry(dict, name, value);
  heap_.note_class_write(type, name);
  if (announce(dict, Kind::Dict, name, value) == nullptr) return;
  const py::handle old = PyDict_GetItem(dict.ptr(), name.ptr());
  undo_.push_back({actions::set_class_attribute, {borrow(type), borrow(name), borrow(old)}});
  add({.action = actions::set_class_attribute,
       .values = {borrow(type), borrow(name), borrow(value)},
       .read = actions::get_class_attribute,
       .old = borrow(old)});
}

void SideEffects::set_member(py::handle object, Py_ssize_t offset, py::handle name,
                             py::handle value) {
  const py::int_ key(offset);
  if (heap_.phase() == Phase::Repeated) return heap_.taint(object, key);
  if (!value && !heap_.member(object, offset, name)) return;
  const Kind kind = heap_.kind_of(object);
  heap_.drop_member(object, offset, name, value);
  if (announce(object, kind, key, value) == nullptr &&
      (heap_.phase() != Phase::Program || !heap_.find(object)))
    return;
  undo_.push_back({actions::set_member, {borrow(object), key, borrow(member_at(object, offset))}});
  add({.action = actions::set_member,
       .values = {borrow(object), key, borrow(value)},
       .read = actions::get_member,
       .old = borrow(member_at(object, offset))});
}

void SideEffects::change(py::handle method, Objects arguments) {
  if (heap_.phase() == Phase::Repeated) return heap_.taint(arguments[0]);
  const py::handle object = arguments[0];
  const Kind kind = heap_.kind_of(object);
  if (heap_.find(object) != nullptr && may_drop_items(method, object, kind))
    heap_.drop_items(object);
  const Outer* outer = announce(object, kind, {});
  if (outer == nullptr) return;
  outer->writes->only_appends &= !may_drop_items(method, object, kind);
  add({actions::call, as_call(method, std::move(arguments))});
}

void SideEffects::changed(py::handle method, Objects arguments, py::handle result) {
  const size_t before = pending_.size();
  change(method, std::move(arguments));
  if (pending_.size() > before && !result.is_none()) pending_.back().result = borrow(result);
}

void SideEffects::rewrite(py::handle container, Kind kind) {
  if (heap_.phase() == Phase::Program) heap_.contents(container, kind);
  if (kind != Kind::Frame && rewritten_.count(container.ptr()) == 0) heap_.drop_items(container);
  if (Outer* outer = announce(container, kind, {})) {
    is_early_ = outer->writes->only_appends = false;
    if (heap_.is_shared() && kind != Kind::Frame)
      under_way_.emplace_back(outer, Frame::current().raw);
    rewritten_.insert(container.ptr());
    reconstructor_.follow(container, kind, outer->reg, /*known=*/true);
  }
}

void SideEffects::open_generator(py::handle generator) {
  Outer* outer = heap_.find(generator);
  if (outer->kind == Kind::Frame) return;
  outer->kind = Kind::Frame;
  rewrite(generator, Kind::Frame);
  if (const Objects state = generator_state(generator); !state.empty())
    heap_.enter_function(state[kFunctionInGeneratorState]);
}

void SideEffects::change_unknown(py::handle object) {
  if (heap_.phase() == Phase::Repeated) return heap_.taint(object);
  const bool is_kept = heap_.find(object) != nullptr || reconstructor_.built_register(object);
  if (heap_.phase() == Phase::Program && is_kept)
    throw Refusal(Reason::OpaqueObject, describe_object(object));
  announce(object, heap_.kind_of(object), {});
}

void SideEffects::set_gradient(py::handle tensor, py::handle value) {
  undo_.push_back({actions::set_gradient, {borrow(tensor), gradient_of(tensor)}});
  add_early({actions::set_gradient, {borrow(tensor), borrow(value)}});
  if (is_early_) early_gradients_.push_back(early_writes_.next_nodes.size() - 1);
  if (!std::exchange(changed_gradients_[tensor.ptr()], true))
    assigned_gradients_.push_back(borrow(tensor));
}

Objects SideEffects::hand_over_gradients(const Objects& leaves) {
  has_run_backward_ = true;
  for (const size_t i : std::exchange(early_gradients_, {}))
    early_writes_.next_nodes[i] = std::numeric_limits<uint32_t>::max();
  for (auto& [tensor, is_waiting] : changed_gradients_) is_waiting = false;
  for (const py::object& leaf : leaves) {
    changed_gradients_.emplace(leaf.ptr(), false);
    undo_.push_back({actions::set_gradient, {leaf, gradient_of(leaf)}});
  }
  return std::exchange(assigned_gradients_, {});
}

bool SideEffects::has_first_gradient(py::handle tensor) const {
  const auto found = changed_gradients_.find(tensor.ptr());
  if (has_run_backward_ && heap_.find(tensor) == nullptr && heap_.phase() == Phase::Program)
    throw Refusal(Reason::Backward, "the call reads the gradient of a tensor that it has made");
  if (found != changed_gradients_.end() && found->second && heap_.phase() == Phase::Opaque)
    throw Refusal(Reason::OutOfOrder, "a gradient");
  return found == changed_gradients_.end();
}

void SideEffects::flush(bool all) {
  // They wait longer than other writes, since a backward pass may still take them over.
  for (const py::object& tensor : all ? std::exchange(assigned_gradients_, {}) : Objects())
    pending_.push_back({actions::set_gradient, {tensor, gradient_of(tensor)}});
  for (const auto& [action, values, result, read, old] : std::exchange(pending_, {})) {
    // `n += 1` starts from what the place holds by then, which another thread may have changed.
    const bool is_update = old && heap_.numbers().derives(values.back(), old);
    Operands operands;
    for (const py::object& value : std::span(values).first(values.size() - (is_update ? 1 : 0)))
      operands.push_back(reconstructor_.operand(value));
    if (is_update)
      operands.push_back(
          reconstructor_.recomputed(values.back(), old, reconstructor_.emit(read, operands)));
    const Reg reg = reconstructor_.emit(action, std::move(operands));
    if (result) reconstructor_.note_built(result, reg);
  }
  reconstructor_.catch_up(all);
}

void SideEffects::roll_back() {
  // A class must hear of the change, which a write to its dict would not tell it.
  for (const Pending& undo : std::views::reverse(undo_)) undo.action(pointers_to(undo.values));
  heap_.for_each_written([](const Outer& outer) {
    if (!can_refill(outer.kind)) return;
    const Values before = pointers_to(outer.writes->before);
    if (!std::ranges::equal(pointers_to(contents_of(outer.object, outer.kind)), before))
      refill(outer.object, outer.kind, before);
  });
  heap_.untrack_numbers();
}

}  // namespace fxx::compile
