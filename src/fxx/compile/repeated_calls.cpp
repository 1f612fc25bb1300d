// Calls that the engine cannot fold, and that a cached call therefore makes again: a query among
// the guards, an opaque call inside the graph, and an effect after it.
#include <c10/util/ScopeExit.h>

#include <ranges>

#include "fxx/compile/boxes.h"
#include "fxx/compile/rules.h"
#include "fxx/compile/support.h"
#include "fxx/cpython/lru_cache.h"
#include "fxx/export/python_function.h"
#include "fxx/export/python_values.h"

namespace fxx::compile {
namespace {

Operands caller_operands(Engine& engine) {
  static const py::handle code_at = support("code_at");
  const std::vector<Frame> frames = engine.segmenter.frames();
  Operands operands = {Operand::constant(py::int_(frames.size()))};
  for (const Frame& frame : std::views::reverse(frames)) {
    operands.push_back(Operand::constant(code_at(frame.code, frame.line())));
    operands.push_back(engine.builder.operand(frame.globals()));
  }
  return operands;
}

py::object repeat_afterwards(Engine& engine, const Call& call, bool located) {
  const bool in_program = engine.heap.phase() == Phase::Program;
  engine.attempt([&] {
    if (!in_program) {
      if (engine.notes.has_effects) throw Refusal(Reason::OutOfOrder, "the output");
      return engine.tape.note_irreversible();
    }
    for (size_t i = call.count(); i < call.values.size(); ++i) {
      if (text_of(call.keyword_of(i)) == "exc_info" || text_of(call.keyword_of(i)) == "stack_info")
        throw Refusal(Reason::UnknownCall, "logging a traceback");
    }
    engine.notes.has_effects = true;
    engine.note_progress();
    engine.journal.flush();
    located ? engine.builder.emit_call(actions::call_from, call, caller_operands(engine))
            : engine.builder.emit_call(actions::call, call);
  });
  return engine.run_in(Phase::Repeated,
                       in_program ? Tape::Attention::Display : Tape::Attention::Ignore, call);
}

/// Guards can be given constants, but not what the graph computes.
void settle_deeply(Engine& engine, py::handle value) {
  engine.heap.settle(value);
  if (!PyTuple_Check(value.ptr())) return;
  const Nesting nesting;
  for (const py::handle item : items_of(value)) settle_deeply(engine, item);
}

Pattern pattern_of(Engine& engine, py::handle result, Stack& tensors) {
  using enum Pattern::Form;
  if (is_tensor(result)) return tensors.emplace_back(as_tensor(result)), Pattern{Tensor};
  // The function may have computed it from any size or number.
  if (is_plain_number(result) || (PyTuple_Check(result.ptr()) && engine.heap.is_constant(result))) {
    engine.numbers.pin_inputs();
    engine.numbers.pin(result);
  }
  if (engine.heap.is_constant(result)) return {Equal, Operand::constant(result)};
  if (engine.heap.find(result) != nullptr || engine.builder.built_register(result))
    return {Same, engine.builder.operand(result)};
  const Nesting nesting;
  const Kind kind = engine.heap.kind_of(result);
  const Reg reg = engine.heap.guards().new_register();
  engine.heap.note_fresh(result);
  const bool is_plain =
      kind == Kind::Tuple || PyList_CheckExact(result.ptr()) || PyDict_CheckExact(result.ptr());
  if (!is_plain) {
    engine.builder.note_built(result, reg);
    engine.heap.taint(result);
    return {.form = Any, .reg = reg};
  }
  Pattern pattern{Container, engine.builder.operand(py::type::handle_of(result)), kind};
  for (const py::object& part : contents_of(result, kind))
    pattern.parts.push_back(pattern_of(engine, part, tensors));
  if (kind != Kind::Tuple) {
    pattern.reg = reg;
    engine.builder.note_built(result, reg);
    engine.builder.follow(result, kind, reg, /*known=*/true);
  }
  return pattern;
}

/// Whether a node can name the function itself, so that a backend may look into it.
bool is_plain_call(Engine& engine, const Call& call, py::handle result) {
  const auto is_plain = [&](py::handle value) {
    return is_tensor(value) || engine.heap.is_settled(value);
  };
  const bool gives_tensors =
      is_tensor(result) ||
      (PyTuple_CheckExact(result.ptr()) && std::ranges::all_of(items_of(result), is_tensor));
  return is_allowed_in_graph(call.callee) && engine.heap.find(call.callee) != nullptr &&
         !call.keywords && std::ranges::all_of(call.values, is_plain) && gives_tensors;
}

void record_opaque(Engine& engine, const Call& call, py::handle result, Builder::Inside& inside,
                   Reg result_register) {
  static const py::handle run_python = support("run_python");
  const Sizing least = engine.numbers.any() ? Sizing::Varying : Sizing::Fixed;
  Stack arguments;
  if (is_plain_call(engine, call, result)) {
    engine.heap.pin(call.callee);
    for (const py::object& value : call.values) arguments.push_back(to_ivalue(value));
    return engine.tape.record_opaque(std::make_shared<PythonFunction>(call.callee), arguments,
                                     to_ivalue(result), least);
  }
  engine.builder.accept_changes();
  Stack tensors;
  Pattern pattern = pattern_of(engine, result, tensors);
  arguments.emplace_back(std::ssize(engine.entry.opaque_calls));
  const Boxing boxing(engine);
  for (const py::object& value : inside.tensors)
    is_tensor(value) ? arguments.emplace_back(as_tensor(value))
                     : arguments.emplace_back(boxing.scalar(value));
  engine.entry.opaque_calls.push_back({std::move(inside.script), result_register,
                                       std::move(pattern), engine.tape.footprint().irreversible});
  auto& target = engine.notes.run_python;
  if (!target) target = std::make_shared<PythonFunction>(borrow(run_python));
  engine.tape.record_opaque(target, arguments, c10::ivalue::Tuple::create(std::move(tensors)),
                            least);
}

}  // namespace

py::object query(Engine& engine, Call& call, const Rule& /*rule*/) {
  if (engine.heap.phase() != Phase::Program) return call.run();
  engine.attempt([&] {
    for (const py::object& value : call.values) {
      settle_deeply(engine, value);
    }
  });
  py::object result = engine.run_in(Phase::Repeated, Tape::Attention::Ignore, call);
  engine.attempt([&] {
    const Objects arguments = call.arguments();
    const Reg callee = engine.heap.register_of(call.callee);
    std::vector<Reg> registers;
    for (const py::object& value : arguments) registers.push_back(engine.heap.register_of(value));
    // Guards must not fill a cache, since the program may first change what the function reads.
    const bool is_cached = is_cached_function(call.callee);
    if (is_cached) {
      if (!peek_lru_cache(call.callee, pointers_to(arguments), call.keywords).is(result))
        throw Refusal(Reason::UnknownCall, describe_callee(call));
      Operands operands = {Operand::constant(call.keywords), Operand::in(callee)};
      std::ranges::transform(registers, std::back_inserter(operands), Operand::in);
      engine.builder.emit(actions::hit_cache, std::move(operands));
    }
    if (arguments.empty() && !engine.notes.asked.insert(call.callee.ptr()).second) return;
    engine.heap.adopt(result,
                      engine.heap.guards().load_call(callee, std::move(registers), call.keywords,
                                                     is_cached ? Command::Cached : Command::Call));
  });
  return result;
}

py::object opaque_change(Engine& engine, Call& call, const Rule& rule) {
  py::object result = opaque(engine, call, rule);
  if (call[0] && engine.heap.find(call[0]) != nullptr) engine.tape.note_irreversible();
  return result;
}

py::object effect(Engine& engine, Call& call, const Rule& /*rule*/) {
  return repeat_afterwards(engine, call, /*located=*/false);
}

py::object located_effect(Engine& engine, Call& call, const Rule& /*rule*/) {
  return repeat_afterwards(engine, call, /*located=*/true);
}

py::object opaque(Engine& engine, Call& call, const Rule& /*rule*/) {
  return engine.heap.phase() == Phase::Program ? repeat_in_graph(engine, call) : engine.run(call);
}

py::object repeat_in_graph(Engine& engine, const Call& call,
                           c10::function_ref<void(py::handle)> examine) {
  Builder::Inside inside;
  Reg result_register = 0;
  const auto done = c10::make_scope_exit([&] { engine.builder.write_to(nullptr); });
  engine.attempt([&] {
    engine.builder.write_to(&inside);
    result_register = engine.builder.emit_call(actions::call, call);
  });
  py::object result = engine.run_in(Phase::Opaque, Tape::Attention::Observe, call);
  engine.attempt([&] {
    if (examine) examine(result);
    record_opaque(engine, call, result, inside, result_register);
  });
  return result;
}

}  // namespace fxx::compile
