#include "fxx/python/compile/effects/reconstructor.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "fxx/python/compile/guards/torch_function.h"
#include "fxx/python/compile/rules/support.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/cpython/generators.h"
#include "fxx/python/cpython/objects.h"

namespace fxx::compile {
namespace {

constexpr Py_ssize_t kWhole = 0;

[[noreturn]] void cannot_rebuild(py::handle object) {
  throw Refusal(Reason::CannotRebuild, describe_object(object));
}

std::vector<Py_ssize_t> offsets_of_members(py::handle object, Kind kind) {
  if (kind == Kind::Cell) return {offsetof(PyCellObject, ob_ref)};
  std::vector<Py_ssize_t> offsets;
  if (kind == Kind::Function) {
    std::ranges::copy(function_members(), std::back_inserter(offsets));
    return offsets;
  }
  if (kind == Kind::Exception) offsets.push_back(offsetof(PyBaseExceptionObject, args));
  for (const Member& member : members_of(Py_TYPE(object.ptr()))) {
    if (std::string_view(member.name) != "__dict__") offsets.push_back(member.offset);
  }
  return offsets;
}

Objects state_of(py::handle object, Kind kind, Py_ssize_t offset) {
  return offset == kWhole ? contents_of(object, kind) : Objects{borrow(member_at(object, offset))};
}

/// A group cannot be made empty and filled afterwards.
bool is_plain_exception(py::handle exception) {
  const auto* raw = reinterpret_cast<PyBaseExceptionObject*>(exception.ptr());
  return raw->traceback == nullptr && raw->cause == nullptr && raw->context == nullptr &&
         !is_instance(exception, PyExc_BaseExceptionGroup);
}

}  // namespace

void Reconstructor::write_to(Inside* inside) {
  if (inside != nullptr && shares_with_inside_)
    throw Refusal(Reason::OutOfOrder, "an object that was printed or stored");
  inside_ = inside;
}

Reg Reconstructor::emit(Action action, Operands operands) {
  const Reg result = heap_.guards().new_register();
  (inside_ != nullptr ? inside_->script : epilogue_).add(action, std::move(operands), result);
  return result;
}

Operand Reconstructor::function_state() {
  const py::int_ disabled(static_cast<int>(TorchFunctionTLS::get_disabled_state()));
  const Objects modes = heap_.modes();
  if (modes.empty()) return Operand::constant(py::make_tuple(disabled));
  return Operand::in(emit(actions::tuple, operands(modes, {Operand::constant(disabled)})));
}

Reg Reconstructor::emit_call(const Call& call, Action action, Operands first) {
  first.push_back(function_state());
  first.push_back(Operand::constant(call.keywords));
  first.push_back(call.is_helper ? Operand::constant(call.callee) : operand(call.callee));
  for (const py::object& value : call.arguments())
    first.push_back(inside_ != nullptr ? operand(value) : operand_as_it_is(value));
  catch_up();
  return emit(action, std::move(first));
}

Reg Reconstructor::emit_fixed(py::handle function, Operands arguments) {
  arguments.insert(arguments.begin(), {Operand::constant({}), Operand::constant(function)});
  return emit(actions::call, std::move(arguments));
}

Operands Reconstructor::operands(const Objects& objects, Operands first) {
  for (const py::object& object : objects) first.push_back(operand(object));
  return first;
}

Operand Reconstructor::operand(py::handle object) {
  if (!object) return Operand::constant(object);
  if (const auto found = built_.find(object.ptr()); found != built_.end()) {
    if (inside_ != nullptr && !found->second.inside)
      throw Refusal(Reason::OutOfOrder, describe_object(object));
    shares_with_inside_ |= inside_ == nullptr && found->second.inside;
    return Operand::in(found->second.reg);
  }
  if (Term* term = heap_.numbers().find(object)) return number_operand(*term);
  if (const auto found = stand_ins_.find(object.ptr()); found != stand_ins_.end() && !inside_) {
    used_stand_in_ = true;
    return Operand::in(emit_fixed(found->second.callee, operands(found->second.arguments)));
  }
  if (const py::object function = function_behind_callback(object)) return operand(function);
  if (const Deferred* text = heap_.find_deferred(object); text != nullptr && text->recipe) {
    const Call& call = *text->recipe;
    const Operand callee = call.is_helper ? Operand::constant(call.callee) : operand(call.callee);
    return Operand::in(emit(
        actions::call, operands(call.arguments(), {Operand::constant(call.keywords), callee})));
  }
  if (!addresses_.empty() && PyLong_CheckExact(object.ptr()) && addresses_.contains(object))
    throw Refusal(Reason::CannotRebuild, "the id of a new object");
  const Nesting nesting;
  // A tuple may hold such an address, or a stand-in.
  const bool is_tuple = PyTuple_Check(object.ptr());
  if (heap_.is_constant(object) && (!is_tuple || (addresses_.empty() && stand_ins_.empty()))) {
    if (is_tuple) heap_.numbers().untrack(object, Kind::Tuple);
    return Operand::constant(heap_.numbers().original(object));
  }
  const Kind kind = heap_.kind_of(object);
  if (kind == Kind::Tensor) return tensor_operand(object);
  if (kind == Kind::Type) return Operand::in(heap_.register_of(object));
  if (const Outer* outer = heap_.find(object)) return Operand::in(outer->reg);
  heap_.read(object, kind);
  return build(object, kind);
}

Operand Reconstructor::recomputed(py::handle number, py::handle source, Reg present) {
  if (number.is(source)) return Operand::in(present);
  if (!heap_.numbers().derives(number, source)) return operand(number);
  const Term& term = *heap_.numbers().find(number);
  Operands call;
  for (const py::object& argument : term.arguments)
    call.push_back(recomputed(argument, source, present));
  return Operand::in(emit_fixed(term.function, std::move(call)));
}

Operand Reconstructor::number_operand(Term& term) {
  if (term.source == Term::Source::Guard) return Operand::in(term.reg);
  Objects& values = inside_ != nullptr ? inside_->tensors : results_;
  values.push_back(term.value);
  if (inside_ == nullptr) recorder_.output(term.node);
  return Operand::tensor(values.size() - 1);
}

Operand Reconstructor::tensor_operand(py::handle tensor) {
  const Outer* outer = heap_.find(tensor);
  if (outer != nullptr && (inside_ == nullptr || !recorder_.knows(as_tensor(tensor))))
    return Operand::in(outer->reg);
  Operand where = Operand::tensor(inside_ != nullptr ? inside_->tensors.size() : results_.size());
  if (inside_ != nullptr) {
    inside_->tensors.push_back(borrow(tensor));
  } else if (const auto [known, is_new] = result_positions_.emplace(tensor.ptr(), results_.size());
             is_new) {
    recorder_.output(as_tensor(tensor));
    results_.push_back(borrow(tensor));
  } else {
    where = Operand::tensor(known->second);
  }
  if (outer != nullptr || heap_.is_new_wrapper(tensor)) return where;
  if (subclassed_.count(tensor.ptr()) > 0)
    emit(actions::set_class, {where, operand(py::type::handle_of(tensor))});
  follow_attributes(tensor, where);
  return where;
}

void Reconstructor::freeze_tensors_in(py::handle object, int depth) {
  constexpr int kMaxDepth = 4;
  const Kind kind = heap_.kind_of(object);
  if (kind == Kind::Tensor) recorder_.freeze(as_tensor(object));
  if (!is_container(kind) || depth == kMaxDepth) return;
  for (const py::object& part : contents_of(object, kind)) freeze_tensors_in(part, depth + 1);
}

Operand Reconstructor::operand_as_it_is(py::handle object) {
  if (!is_tensor(object) || !recorder_.knows(as_tensor(object)) ||
      stand_ins_.contains(object.ptr()) || subclassed_.count(object.ptr()) > 0) {
    freeze_tensors_in(object, 0);
    return operand(object);
  }
  results_.push_back(borrow(object));
  return Operand::tensor(recorder_.output_as_it_is(as_tensor(object)));
}

Reg Reconstructor::build_iterator(py::handle iterator) {
  if (PyGen_CheckExact(iterator.ptr())) {
    const Reg reg = emit(actions::generator, {Operand::constant(code_of_generator(iterator)),
                                              operand(py::object(iterator.attr("__name__"))),
                                              operand(py::object(iterator.attr("__qualname__")))});
    note_built(iterator, reg);
    fill_new(iterator, reg, Kind::Frame, kWhole);
    return reg;
  }
  const auto [function, arguments] = recipe_of_iterator(iterator);
  for (const py::handle argument : items_of(arguments)) heap_.note_if_fresh(argument);
  const Reg reg = emit_fixed(function, operands(contents_of(arguments, Kind::Tuple)));
  // Through a cycle, it would have been made before its source was filled.
  if (built_register(iterator)) cannot_rebuild(iterator);
  note_built(iterator, reg);
  return reg;
}

Operand Reconstructor::build(py::handle object, Kind kind) {
  // Python's own limit would not save the C stack.
  constexpr int kMaxDepth = 500;
  static thread_local int depth = 0;
  const auto leave = c10::make_scope_exit([] { --depth; });
  if (++depth > kMaxDepth) cannot_rebuild(object);
  if (kind == Kind::Opaque && allows_iterators_ && is_known_iterator(object))
    return Operand::in(build_iterator(object));
  if (kind == Kind::Opaque && is_profiler_range(object))
    return Operand::constant(hooks().ended_profiler_range());
  const bool is_immutable = kind == Kind::Tuple || kind == Kind::FrozenSet ||
                            kind == Kind::Holder || kind == Kind::Builtin || viewed_dict(object);
  const Reg reg = is_immutable ? build_immutable(object, kind) : allocate(object, kind);
  // A cycle through a mutable object may have led here already.
  if (const std::optional<Reg> earlier = built_register(object)) return Operand::in(*earlier);
  note_built(object, reg);
  if (!is_immutable) {
    for (const Py_ssize_t offset : offsets_of_members(object, kind))
      fill_new(object, reg, kind, offset);
  }
  if (is_mutable_container(kind)) fill_new(object, reg, kind, kWhole);
  follow_attributes(object, Operand::in(reg));
  return Operand::in(reg);
}

Reg Reconstructor::build_immutable(py::handle object, Kind kind) {
  if (is_type_expression(object)) return heap_.register_of(object);
  if (kind == Kind::Holder) return build_holder(object);
  if (const py::handle dict = viewed_dict(object)) {
    const char* method = PyDictKeys_Check(object.ptr())     ? "keys"
                         : PyDictValues_Check(object.ptr()) ? "values"
                                                            : "items";
    const py::object view = as_object(native_base(Py_TYPE(dict.ptr()))).attr(method);
    return emit_fixed(view, {operand(dict)});
  }
  if (kind == Kind::Builtin) {
    static const py::handle get_attribute = import_forever("builtins", "getattr");
    if (!PyCFunction_Check(object.ptr()) || !heap_.is_fresh(object)) {
      const bool holds_objects =
          std::string_view(Py_TYPE(object.ptr())->tp_name).starts_with("operator.");
      if (holds_objects && !heap_.is_constant(object.attr("__reduce__")()[py::int_(1)]))
        cannot_rebuild(object);
      return heap_.register_of(object);
    }
    return emit_fixed(get_attribute,
                      {operand(object.attr("__self__")), operand(object.attr("__name__"))});
  }
  const Reg items = emit(actions::tuple, operands(contents_of(object, kind)));
  if (PyTuple_CheckExact(object.ptr())) return items;
  return emit(actions::allocate, {operand(py::type::handle_of(object)), Operand::in(items)});
}

Reg Reconstructor::build_holder(py::handle object) {
  static const py::handle partial = import_forever("functools", "partial");
  const auto parts = [&](std::initializer_list<const char*> names) {
    Objects values;
    for (const char* part : names) values.push_back(object.attr(part));
    return values;
  };
  const py::handle type = py::type::handle_of(object);
  const std::string_view name = as_type(type)->tp_name;
  Objects arguments;
  py::object keywords;
  if (PyMethod_Check(object.ptr())) {
    arguments = parts({"__func__", "__self__"});
  } else if (PySlice_Check(object.ptr())) {
    arguments = parts({"start", "stop", "step"});
  } else if (const py::handle mapping = viewed_dict(object)) {
    arguments = {borrow(mapping)};
  } else if (type.is(partial)) {
    arguments = parts({"func"});
    for (const py::handle argument : object.attr("args")) arguments.push_back(borrow(argument));
    const py::dict named = object.attr("keywords");
    for (const auto [key, value] : named) arguments.push_back(borrow(value));
    if (!named.empty()) keywords = py::tuple(named);
  } else if (name == "string.templatelib.Interpolation") {
    arguments = parts({"value", "expression", "conversion", "format_spec"});
  } else if (name == "string.templatelib.Template") {
    for (const py::handle part : object) arguments.push_back(borrow(part));
  } else {
    cannot_rebuild(object);
  }
  return emit(actions::call, operands(arguments, {Operand::constant(keywords), operand(type)}));
}

Reg Reconstructor::allocate(py::handle object, Kind kind) {
  if (kind == Kind::Function) {
    return emit(actions::function, {operand(PyFunction_GET_CODE(object.ptr())),
                                    operand(PyFunction_GET_GLOBALS(object.ptr()))});
  }
  const bool is_plain = is_mutable_container(kind) || kind == Kind::Instance ||
                        kind == Kind::Cell ||
                        (kind == Kind::Exception && is_plain_exception(object));
  if (!is_plain) cannot_rebuild(object);
  const Reg reg = emit(actions::allocate, {operand(py::type::handle_of(object))});
  if (kind == Kind::Deque) {
    const py::handle base = as_object(native_base(Py_TYPE(object.ptr())));
    emit_fixed(base.attr("__init__"),
               {Operand::in(reg), Operand::constant(py::tuple()),
                Operand::constant(base.attr("maxlen").attr("__get__")(object))});
  }
  return reg;
}

void Reconstructor::follow_attributes(py::handle object, const Operand& where) {
  const Kind kind = heap_.kind_of(object);
  const py::handle dict = heap_.instance_dict(object, kind, /*make=*/kind != Kind::Tensor);
  if (!dict) return;
  const auto found = built_.find(dict.ptr());
  if (found != built_.end() && kind == Kind::Tensor) return;
  // The object would get a dict of its own, where the program shared one.
  if (found != built_.end() || heap_.find(dict) != nullptr) cannot_rebuild(object);
  const Reg reg = emit(actions::instance_dict, {where});
  note_built(dict, reg);
  fill_new(dict, reg, Kind::Dict, kWhole);
}

void Reconstructor::fill_new(py::handle object, Reg reg, Kind kind, Py_ssize_t offset) {
  catch_up_with(followed_.emplace_back(borrow(object), reg, kind, offset, inside_ != nullptr,
                                       offset == kWhole ? std::optional(Objects()) : std::nullopt));
}

void Reconstructor::follow(py::handle container, Kind kind, Reg reg, bool known) {
  followed_.push_back({borrow(container), reg, kind, kWhole, inside_ != nullptr,
                       known ? std::optional(contents_of(container, kind)) : std::nullopt});
}

void Reconstructor::catch_up_with(Followed& followed) {
  const Outer* outer = heap_.find(followed.object);
  const std::optional<Objects> latest =
      outer != nullptr && outer->writes ? outer->writes->latest : std::nullopt;
  const Objects now = latest ? *latest : state_of(followed.object, followed.kind, followed.offset);
  const auto same = [](const py::object& a, const py::object& b) { return a.is(b); };
  if (followed.contents && std::ranges::equal(now, *followed.contents, same)) return;
  followed.contents = now;
  ++changes_;
  const bool whole = followed.offset == kWhole;
  const py::int_ detail(whole ? static_cast<Py_ssize_t>(followed.kind) : followed.offset);
  emit(whole ? actions::refill : actions::set_member,
       operands(now, {Operand::in(followed.reg), Operand::constant(detail)}));
}

void Reconstructor::catch_up(bool all) {
  // NOLINTNEXTLINE(modernize-loop-convert): it grows on the way.
  for (size_t i = 0; i < followed_.size(); ++i) {
    Followed& followed = followed_[i];
    const bool needed =
        inside_ != nullptr ? followed.inside : all || !followed.inside || shares_with_inside_;
    if (needed && (followed.kind != Kind::Frame || allows_iterators_)) catch_up_with(followed);
  }
}

void Reconstructor::accept_changes() {
  for (Followed& followed : followed_) {
    if (followed.inside)
      followed.contents = state_of(followed.object, followed.kind, followed.offset);
  }
}

void Reconstructor::note_built(py::handle object, Reg reg) {
  built_.emplace(object.ptr(), Built{borrow(object), reg, inside_ != nullptr});
}

std::optional<Reg> Reconstructor::built_register(py::handle object) const {
  const auto found = built_.find(object.ptr());
  return found != built_.end() ? std::optional(found->second.reg) : std::nullopt;
}

void Reconstructor::note_stand_in(py::handle stand_in, py::handle callee, Objects arguments) {
  stand_ins_.emplace(stand_in.ptr(),
                     StandIn{borrow(stand_in), borrow(callee), std::move(arguments)});
}

void Reconstructor::untrack_numbers() const {
  if (!heap_.numbers().any()) return;
  for (const auto& [address, built] : built_)
    heap_.numbers().untrack(built.object, classify(Py_TYPE(built.object.ptr())));
}

void Reconstructor::fill(Registers& registers) const {
  for (const auto& [address, built] : built_) registers[built.reg] = built.object;
}

}  // namespace fxx::compile
