// Calls that the engine cannot fold, and that a cached call therefore makes again: a query among
// the guards, an opaque call inside the graph, and an effect after it.
#include <c10/util/ScopeExit.h>

#include <ranges>

#include "fxx/python/compile/guards/torch_function.h"
#include "fxx/python/compile/numbers/boxes.h"
#include "fxx/python/compile/rules/rules.h"
#include "fxx/python/compile/rules/support.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/cpython/objects.h"
#include "fxx/record/listener.h"
#include "fxx/shape/infer.h"

namespace fxx::compile {
namespace {

Operands caller_operands(RuleContext& context) {
  const std::vector<Frame> frames = context.frames();
  Operands operands = {Operand::constant(py::int_(frames.size()))};
  for (const Frame& frame : std::views::reverse(frames)) {
    operands.push_back(Operand::constant(hooks().code_at(frame.code, frame.line())));
    operands.push_back(context.reconstructor.operand(frame.globals()));
  }
  return operands;
}

py::object repeat_afterwards(RuleContext& context, const Call& call, bool located) {
  const bool in_program = context.heap.phase() == Phase::Program;
  context.attempt([&] {
    if (!in_program) {
      if (context.notes.has_effects) throw Refusal(Reason::OutOfOrder, "the output");
      return context.recorder.note_irreversible();
    }
    for (size_t i = call.count(); i < call.values.size(); ++i) {
      if (text_of(call.keyword_of(i)) == "exc_info" || text_of(call.keyword_of(i)) == "stack_info")
        throw Refusal(Reason::UnknownCall, "logging a traceback");
    }
    context.notes.has_effects = true;
    context.note_progress();
    context.side_effects.flush();
    if (located) {
      context.reconstructor.emit_call(call, actions::call_from, caller_operands(context));
    } else {
      context.reconstructor.emit_call(call);
    }
  });
  return context.run_in(
      Phase::Repeated,
      in_program ? RealRecorder::CallPolicy::Display : RealRecorder::CallPolicy::Ignore, call);
}

/// Guards can be given constants, but not what the graph computes.
void settle_deeply(RuleContext& context, py::handle value) {
  context.heap.settle(value);
  if (!PyTuple_Check(value.ptr())) return;
  const Nesting nesting;
  for (const py::handle item : items_of(value)) settle_deeply(context, item);
}

/// Whether its class is written in Python, but all its state is that of an immutable C base.
bool is_bare_value(RuleContext& context, py::handle object) {
  if (!is_python_class(Py_TYPE(object.ptr())) || context.heap.kind_of(object) != Kind::Value)
    return false;
  PyObject* const* attributes = _PyObject_GetDictPtr(object.ptr());
  return attributes == nullptr || *attributes == nullptr || PyDict_GET_SIZE(*attributes) == 0;
}

Pattern pattern_of(RuleContext& context, py::handle result, Stack& tensors) {
  using enum Pattern::Form;
  if (is_tensor(result)) {
    tensors.emplace_back(as_tensor(result));
    return {Tensor, context.reconstructor.operand(py::type::handle_of(result))};
  }
  // The function may have computed it from any size or number.
  if (is_plain_number(result) ||
      (PyTuple_Check(result.ptr()) && context.heap.is_constant(result))) {
    context.numbers.pin_inputs();
    context.numbers.pin(result);
  }
  if (context.heap.is_constant(result)) return {Equal, Operand::constant(result)};
  if (is_bare_value(context, result)) {
    context.heap.adopt_constant(result);
    return {Equal, Operand::constant(result)};
  }
  if (context.heap.find(result) != nullptr || context.reconstructor.built_register(result))
    return {Same, context.reconstructor.operand(result)};
  const Nesting nesting;
  const Kind kind = context.heap.kind_of(result);
  const Reg reg = context.heap.guards().new_register();
  context.heap.note_fresh(result);
  const bool is_plain =
      kind == Kind::Tuple || PyList_CheckExact(result.ptr()) || PyDict_CheckExact(result.ptr());
  if (!is_plain) {
    context.reconstructor.note_built(result, reg);
    context.heap.taint(result);
    return {.form = Any, .reg = reg};
  }
  Pattern pattern{Container, context.reconstructor.operand(py::type::handle_of(result)), kind};
  for (const py::object& part : contents_of(result, kind))
    pattern.parts.push_back(pattern_of(context, part, tensors));
  if (kind != Kind::Tuple) {
    pattern.reg = reg;
    context.reconstructor.note_built(result, reg);
    context.reconstructor.follow(result, kind, reg, /*known=*/true);
  }
  return pattern;
}

/// Whether a node can name the function itself, so that a backend may look into it.
bool is_plain_call(RuleContext& context, const Call& call, py::handle result) {
  const auto is_plain = [&](py::handle value) {
    return is_tensor(value) || context.heap.is_settled(value);
  };
  const bool gives_tensors =
      is_tensor(result) ||
      (PyTuple_CheckExact(result.ptr()) && std::ranges::all_of(items_of(result), is_tensor));
  return is_allowed_in_graph(call.callee) && context.heap.find(call.callee) != nullptr &&
         !call.keywords && std::ranges::all_of(call.values, is_plain) && gives_tensors &&
         !context.heap.has_subclasses() && TorchFunctionTLS::stack_len() == 0;
}

void record_opaque(RuleContext& context, const Call& call, py::handle result,
                   Reconstructor::Inside& inside, Reg result_register) {
  const Sizing least = context.numbers.any() ? Sizing::Varying : Sizing::Fixed;
  Stack arguments;
  if (is_plain_call(context, call, result)) {
    context.heap.pin(call.callee);
    for (const py::object& value : call.values) arguments.push_back(to_ivalue(value));
    return context.recorder.record_opaque(std::make_shared<PythonFunction>(call.callee), arguments,
                                          to_ivalue(result), least);
  }
  context.reconstructor.accept_changes();
  Stack tensors;
  Pattern pattern = pattern_of(context, result, tensors);
  arguments.emplace_back(std::ssize(context.notes.opaque_calls));
  const Boxing boxing(context);
  for (const py::object& value : inside.tensors)
    arguments.push_back(is_tensor(value) ? c10::IValue(as_tensor(value)) : boxing.scalar(value));
  context.notes.opaque_calls.push_back({std::move(inside.script), result_register,
                                        std::move(pattern),
                                        context.recorder.mutations().irreversible});
  auto& target = context.notes.run_python;
  if (!target) target = std::make_shared<PythonFunction>(borrow(hooks().run_python));
  context.recorder.record_opaque(target, arguments, c10::ivalue::Tuple::create(std::move(tensors)),
                                 least);
}

/// Refuses a call unless its arguments are tensors, constants, and functions that read no state.
void require_self_contained(RuleContext& context, const Call& call) {
  const std::function<bool(py::handle)> is_self_contained = [&](py::handle value) {
    const Nesting nesting;
    if (PyTuple_CheckExact(value.ptr()))
      return std::ranges::all_of(items_of(value), is_self_contained);
    if (!PyFunction_Check(value.ptr()))
      return is_tensor(value) || is_atom(value) || is_instance(value, hooks().Subgraph);
    context.heap.enter_function(value);
    return hooks().reads_only_arguments(value).cast<bool>();
  };
  if (!std::ranges::all_of(call.values, is_self_contained))
    throw Refusal(Reason::UnknownCall, describe_callee(call));
}

/// C code reads its arguments unseen, and a cached call makes its writes only after the graph.
void require_unwritten(const Heap& heap, py::handle value) {
  const Kind kind = classify(Py_TYPE(value.ptr()));
  if (!is_container(kind)) return;
  if (const Outer* outer = heap.find(value); outer != nullptr && outer->writes)
    throw Refusal(Reason::OutOfOrder, describe_object(value));
  const Nesting nesting;
  for (const py::object& part : contents_of(value, kind)) require_unwritten(heap, part);
}

}  // namespace

py::object query(RuleContext& context, Call& call, const Rule& /*rule*/) {
  if (context.heap.phase() != Phase::Program) return call.run();
  context.attempt([&] {
    for (const py::object& value : call.values) {
      settle_deeply(context, value);
    }
  });
  py::object result = context.run_in(Phase::Repeated, RealRecorder::CallPolicy::Ignore, call);
  context.attempt([&] {
    const Objects arguments = call.arguments();
    const Reg callee = context.heap.register_of(call.callee);
    std::vector<Reg> registers;
    for (const py::object& value : arguments) registers.push_back(context.heap.register_of(value));
    // Guards must not fill a cache, since the program may first change what the function reads.
    const bool is_cached = is_cached_function(call.callee);
    if (is_cached) {
      if (!peek_lru_cache(call.callee, pointers_to(arguments), call.keywords).is(result))
        throw Refusal(Reason::UnknownCall, describe_callee(call));
      Operands operands = {Operand::constant(call.keywords), Operand::in(callee)};
      std::ranges::transform(registers, std::back_inserter(operands), Operand::in);
      context.reconstructor.emit(actions::hit_cache, std::move(operands));
    }
    if (arguments.empty() && !context.notes.asked.insert(call.callee.ptr()).second) return;
    context.heap.adopt(
        result, context.heap.guards().load_call(callee, std::move(registers), call.keywords,
                                                is_cached ? Command::Cached : Command::Call));
  });
  return result;
}

/// See compiler/_cached.py.
py::object call_cached(RuleContext& context, Call& call, const Rule& rule) {
  const auto varies = [&](py::handle value) { return holds_tracked(context, value); };
  const py::object function = py::getattr(call.callee, "__wrapped__", py::none());
  bool calculates = false;
  context.attempt([&] {
    calculates = context.heap.phase() == Phase::Program &&
                 std::ranges::any_of(call.values, varies) &&
                 hooks().only_calculates(function).cast<bool>();
    if (calculates) context.heap.pin(call.callee);
  });
  if (!calculates) return query(context, call, rule);

  const auto count_writes = [&] {
    return context.side_effects.size() + context.recorder.mutations().changes.size();
  };
  const size_t writes = count_writes();
  Call direct = call;
  direct.values.erase(direct.values.begin());
  context.note_progress();
  py::object result = context.perform_with(function, direct);
  if (writes != count_writes()) context.refuse(Reason::UnknownCall, describe_callee(call));
  Call check = call.to(hooks().cache_agrees);
  check.has_bound_self = false;
  check.prepend(result);
  if (!check.run().cast<bool>()) return query(context, call, rule);
  context.attempt([&] {
    context.heap.adopt_known(hooks().confirm_cache);
    context.reconstructor.emit_call(check.to(hooks().confirm_cache));
  });
  return result;
}

py::object unwatched(RuleContext& context, Call& call, const Rule& rule) {
  // Operators of higher order know no dispatch key of ours.
  static const py::handle call_unwatched =
      py::cpp_function([](py::handle function, const py::args& args, const py::kwargs& kwargs) {
        const c10::impl::ExcludeDispatchKeyGuard unrecorded(Listener::current() != nullptr
                                                                ? c10::DispatchKeySet(kRecordKey)
                                                                : c10::DispatchKeySet());
        const Stepper::Switch off(false);
        return call_python(function, args, kwargs);
      }).release();
  if (context.heap.phase() != Phase::Program) return unknown(context, call, rule);
  context.attempt([&] {
    // What it reads goes unseen, and a cached call makes its writes only after the graph.
    if (context.heap.has_writes()) require_self_contained(context, call);
    context.heap.adopt_known(call_unwatched);
    Stack tensors;
    for (const py::object& value : call.values) {
      if (is_tensor(value)) tensors.emplace_back(as_tensor(value));
    }
    context.recorder.note_draw(tensors);
    context.recorder.note_fallible(describe_callee(call));  // Its results may have other sizes.
  });
  Call outer = call.to(call_unwatched);
  outer.prepend(call.callee);
  return repeat_in_graph(context, outer);
}

py::object constant_result(RuleContext& context, Call& call, const Rule& /*rule*/) {
  if (context.heap.phase() != Phase::Program) return context.run(call);
  context.attempt([&] {
    context.heap.pin(call.callee);
    for (const py::object& value : call.values) {
      if (!is_tensor(value)) context.heap.settle(value);
    }
  });
  context.note_progress();
  py::object result;
  {
    const RealRecorder::CallPolicyGuard unrecorded(context.recorder,
                                                   RealRecorder::CallPolicy::Ignore);
    result = call.run();
  }
  context.attempt([&] { context.heap.adopt(result, context.heap.guards().load_constant(result)); });
  return result;
}

py::object draw(RuleContext& context, Call& call, const Rule& rule) {
  static const py::handle generator = import_forever("random", "Random");
  const auto fits_tensor = [](py::handle bound) {
    constexpr size_t kMostBits = 62;
    return PyFloat_CheckExact(bound.ptr()) ||
           (PyLong_CheckExact(bound.ptr()) &&
            bound.attr("bit_length")().cast<size_t>() <= kMostBits);
  };
  if (context.may_break() || context.heap.phase() != Phase::Program || !call[0] ||
      !py::type::handle_of(call[0]).is(generator) ||
      !std::ranges::all_of(std::span(call.values).subspan(1), fits_tensor))
    return unknown(context, call, rule);
  const py::object method = generator.attr(call.callee.attr("__name__"));
  context.attempt([&] { context.heap.adopt_known(method); });
  Call with_method = call;
  with_method.prepend(method);
  return context.perform_with(hooks().draw, with_method);
}

py::object opaque_change(RuleContext& context, Call& call, const Rule& rule) {
  py::object result = opaque(context, call, rule);
  if (call[0] && context.heap.find(call[0]) != nullptr) context.recorder.note_irreversible();
  return result;
}

py::object effect(RuleContext& context, Call& call, const Rule& /*rule*/) {
  return repeat_afterwards(context, call, /*located=*/false);
}

py::object located_effect(RuleContext& context, Call& call, const Rule& /*rule*/) {
  return repeat_afterwards(context, call, /*located=*/true);
}

py::object opaque(RuleContext& context, Call& call, const Rule& /*rule*/) {
  return context.heap.phase() == Phase::Program ? repeat_in_graph(context, call)
                                                : context.run(call);
}

py::object repeat_in_graph(RuleContext& context, const Call& call,
                           c10::function_ref<void(py::handle)> examine) {
  Reconstructor::Inside inside;
  Reg result_register = 0;
  const auto done = c10::make_scope_exit([&] { context.reconstructor.write_to(nullptr); });
  context.attempt([&] {
    if (context.heap.has_writes()) {
      for (const py::object& value : call.values) require_unwritten(context.heap, value);
    }
    context.reconstructor.write_to(&inside);
    result_register = context.reconstructor.emit_call(call);
  });
  py::object result = context.run_in(Phase::Opaque, RealRecorder::CallPolicy::Observe, call);
  context.attempt([&] {
    if (!std::exchange(context.notes.tokens, {}).empty()) context.recorder.note_irreversible();
    if (examine) examine(result);
    record_opaque(context, call, result, inside, result_register);
  });
  return result;
}

}  // namespace fxx::compile
