// What each instruction means for the capture.
#include "fxx/python/compile/effects/texts.h"
#include "fxx/python/compile/heap/identity.h"
#include "fxx/python/compile/numbers/arithmetic.h"
#include "fxx/python/compile/rules/overrides.h"
#include "fxx/python/compile/rules/rules.h"
#include "fxx/python/compile/rules/support.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/cpython/generators.h"
#include "fxx/python/cpython/patch.h"

namespace fxx::compile {
namespace {

constexpr uint64_t kMaxSteps = 100'000'000;

py::handle name_of(const Step& step) { return step.code().name(step.instruction().arg); }

py::object slice_of(const Step& step) {
  return own(PySlice_New(step.peek(1).ptr(), step.peek(0).ptr(), nullptr));
}

/// What the instruction before this one has made lies on top of the stack.
void note_fresh_results(Heap& heap, const Step& step) {
  for (int depth = std::min(step.height(), 2); depth-- > 0;) {
    if (const py::handle value = step.peek(depth); value && step.counts(depth))
      heap.note_if_fresh(value);
  }
}

/// Whether a loop begins over the numbers that a break has just given, as after `tolist()`. As an
/// outer iterator it needs a graph for each number, and otherwise one for each sequence of them.
bool loops_over_data(Heap& heap, const Step& step) {
  const py::handle list = step.peek();
  const Outer* outer = PyList_CheckExact(list.ptr()) ? heap.find(list) : nullptr;
  return outer != nullptr && heap.guards().path(outer->reg).root == Path::Root::Result &&
         step.code().after(step.instruction())->op == Op::Loop &&
         std::ranges::all_of(items_of(list), is_plain_number);
}

/// The engine's reference to an outer one would put off its `finally` blocks.
bool is_unfinished_generator(const Heap& heap, py::handle object) {
  return object && PyGen_CheckExact(object.ptr()) && heap.find(object) != nullptr &&
         !generator_state(object).empty();
}

/// C code makes the instance for an annotation such as `Callable[[T], Any]`.
void note_alias_class(Heap& heap, py::handle subject) {
  static const py::handle subscript = interned("__class_getitem__");
  if (!PyType_Check(subject.ptr())) return;
  const py::handle method = _PyType_Lookup(as_type(subject), subscript.ptr());
  if (!method || !Py_IS_TYPE(method.ptr(), &PyClassMethod_Type)) return;
  if (const py::object maker = method.attr("__func__"); PyType_Check(maker.ptr()))
    heap.adopt_known(maker);
}

/// Raising stores a traceback in the exception.
void note_raising(Engine& engine, const Step& step) {
  for (int depth = 0; depth < step.instruction().count; ++depth) {
    if (engine.heap.kind_of(step.peek(depth)) == Kind::Exception)
      engine.side_effects.change_unknown(step.peek(depth));
  }
}

std::string describe_instruction(const Instruction& instruction) {
  return py::str(hooks().describe_opcode(instruction.opcode));
}

}  // namespace

/// Once Dynamo has run in a process, it notes the birth and the death of each module in a table.
/// Only a box is ever a `SymInt` here, and guards answer for the default device.
bool Engine::watches(py::handle code) {
  const auto* raw = as_code(code);
  if (!PyUnicode_IS_ASCII(raw->co_qualname)) return true;
  const std::string_view name = text_of(raw->co_qualname);
  const bool is_bookkeeping =
      name.ends_with("GenerationTracker.tag") || name.starts_with("SymInt.") ||
      name.starts_with("SymFloat.") || name.starts_with("ExactWeakKeyDictionary.") ||
      name == "DeviceContext.__init__" || name == "DeviceContext.__torch_function__" ||
      name == "_device_constructors";
  return !is_bookkeeping || !is_machinery(author_of(code));
}

bool Engine::is_muted(const Frame& frame) {
  if (muting_ == nullptr) return false;
  for (Frame caller = frame.caller(); frame.raw != muting_ && caller.raw != nullptr;
       caller = caller.caller()) {
    if (caller.raw == muting_) return true;
  }
  muting_ = nullptr;
  return false;
}

void Engine::pass_over(const Step& step) {
  if (step.instruction().touch == Touch::Import) attempt([&] { import_unwatched(step); });
}

void Engine::before(Step& step) {
  const Instruction& instruction = step.instruction();
  const Phase phase = heap.phase();
  note_progress();
  segmenter_.forget_operands();
  if (!is_recording()) return carry_on(step);
  if (is_muted(step.frame())) return;
  if (phase != Phase::Program && is_machinery(author_of(step.frame().code))) return pass_over(step);
  if (phase != Phase::Repeated) note_fresh_results(heap, step);
  if (heap.is_shared()) side_effects.after_instruction(step.frame());
  if (instruction.op == Op::Catch) segmenter_.note_catch(step);
  if (access.is_awaiting() && phase != Phase::Repeated)
    attempt([&] { access.deliver(step.height() > 0 && step.peek() ? step.peek() : py::none()); });
  if (segmenter_.is_entered(step.frame())) attempt([&] { segmenter_.use_variables(step); });
  if (instruction.starts && phase != Phase::Repeated) start_frame(step);
  if ((!needs_analysis(step) && ++steps_ < kMaxSteps) || !is_recording()) return;

  if (phase == Phase::Program) break_if_known(step);
  can_break_ = true;
  is_substituted_ = notes.returns_to_program = false;
  if (!notes.choices.empty() && phase == Phase::Program)
    attempt([&] { resolve_choices(*this, step); });
  if (!defer_instruction(*this, step)) {
    attempt([&] {
      if (steps_ >= kMaxSteps) throw Refusal(Reason::TooLong, "a hundred million");
      if (phase == Phase::Repeated) return analyse_write(step);
      analyse(step);
    });
  }
  is_direct_ = can_break_ = can_break_ && is_substituted_;
}

bool Engine::needs_analysis(const Step& step) const {
  const Instruction& instruction = step.instruction();
  return instruction.touch != Touch::Nothing || !notes.choices.empty() ||
         (instruction.op == Op::Is && !is_identity_settled(step.peek(0), step.peek(1))) ||
         (instruction.op == Op::StoreOther && segmenter_.is_entered(step.frame()));
}

void Engine::start_frame(Step& step) {
  const Frame& frame = step.frame();
  const py::handle function = frame.function();
  attempt([&] {
    try {
      heap.enter_function(function);
      refuse_if_disabled(function);
    } catch (const Refusal&) {
      segmenter_.link(frame.caller(), {});  // The break belongs before the call.
      throw;
    }
    if (frame.code.is(hooks().MODULE_GETATTR_CODE) && PyUnicode_CheckExact(frame.local(1).ptr()) &&
        access.module_attribute(frame.local(0), frame.local(1))) {
      stepper_->skip_frame(step);
    }
  });

  if (heap.is_override(function)) start_override(frame);
  notes.returns_to_program = false;

  // The call made these before its first instruction.
  const PyCodeObject* code = as_code(step.frame().code);
  if ((code->co_flags & CO_VARKEYWORDS) != 0) {
    const int position =
        code->co_argcount + code->co_kwonlyargcount + ((code->co_flags & CO_VARARGS) != 0 ? 1 : 0);
    if (const py::handle keywords = frame.local(position)) heap.note_if_fresh(keywords);
  }
  for (int i = 0; code->co_ncellvars > 0 && i < code->co_nlocalsplus - code->co_nfreevars; ++i) {
    if (const py::handle cell = frame.slot(i); cell && frame.counts(i)) heap.note_if_fresh(cell);
  }
}

void Engine::start_override(const Frame& frame) {
  if (heap.phase() != Phase::Program) return;
  ++notes.override_calls;
  if (!notes.returns_to_program) converting_.push_back(frame.raw);
  // The dict of keywords was made for this call. A decorator gets it among its `*args`.
  const auto note_keywords = [&](py::handle value) {
    if (PyDict_CheckExact(value.ptr()) && heap.find(value) == nullptr) heap.note_fresh(value);
  };
  const PyCodeObject* code = as_code(frame.code);
  for (int i = 0; i < code->co_argcount + code->co_kwonlyargcount; ++i)
    note_keywords(frame.local(i));
  if ((code->co_flags & CO_VARARGS) != 0)
    std::ranges::for_each(items_of(frame.local(code->co_argcount + code->co_kwonlyargcount)),
                          note_keywords);
}

void Engine::analyse(Step& step) {
  const Instruction& instruction = step.instruction();
  const Frame& frame = step.frame();
  const bool in_program = heap.phase() == Phase::Program;
  if (in_program && delegate_instruction(*this, step)) return;
  if (segmenter_.is_entered(frame)) {
    analyse_drops(step);
    analyse_display(step);
  }
  switch (instruction.touch) {
    case Touch::Nothing:
      if (instruction.op != Op::Is) return;
      guard_identity(*this, step.peek(0), step.peek(1));
      for (const int depth : {0, 1}) step.put(depth, borrow(numbers.original(step.peek(depth))));
      return;
    case Touch::Append: return;
    case Touch::Advance: {
      const py::handle iterator = step.peek(instruction.count - 1);
      return heap.find(iterator) != nullptr ? access.iterate(iterator) : void();
    }
    case Touch::Drop:
      if (segmenter_.is_entered(frame) && is_unfinished_generator(heap, step.peek()))
        throw Refusal(Reason::OpaqueObject, "a generator that is left unfinished");
      return;
    case Touch::LoadGlobal: return access.global(frame.globals(), frame.builtins(), name_of(step));
    case Touch::LoadCell:
      return access.cell(frame.slot(instruction.arg),
                         items_of(as_code(step.frame().code)->co_localsplusnames)[instruction.arg]);
    case Touch::LoadAttr:
      if (in_program &&
          (delegate_array_attribute(*this, step) || delegate_wrapper_attribute(*this, step)))
        return;
      access.attribute(step.peek(), name_of(step));
      return;
    case Touch::LoadSuperAttr:
      if (!step.peek(2).is(as_object(&PySuper_Type)))
        throw Refusal(Reason::UnknownCall, "this super");
      return access.super_attribute(step.peek(1), step.peek(0), name_of(step));
    case Touch::LoadItem:
      note_alias_class(heap, step.peek(1));
      return access.item(step.peek(1), step.peek(0));
    case Touch::LoadSlice: return access.item(step.peek(2), slice_of(step));
    case Touch::Operands:
    case Touch::Hash: return analyse_operands(step);
    case Touch::Format: return access.reveal(step.peek(instruction.count - 1));
    case Touch::Join: return;
    case Touch::Keys:
      for (int pair = 0; pair < instruction.count; ++pair)
        access.inspect(step.peek((2 * pair) + 1));
      return;
    case Touch::Contains:
      access.contains(step.peek(0), step.peek(1));
      if (const PySequenceMethods* slots = Py_TYPE(step.peek().ptr())->tp_as_sequence;
          slots == nullptr || slots->sq_contains == nullptr) {
        step.put(0, inspecting(*this, step.peek()));
      }
      return;
    case Touch::Truth: return heap.is_settled(step.peek()) ? void() : access.truth(step.peek());
    case Touch::Length: return access.length(step.peek());
    case Touch::Iterate:
      if (loops_over_data(heap, step)) throw Refusal(Reason::ReadsData, "this loop");
      return access.iterate(step.peek());
    case Touch::Collect: return step.put(0, inspecting(*this, step.peek()));
    case Touch::Call:
    case Touch::CallSpread: return analyse_call(step);
    case Touch::LoadSpecial:
    case Touch::Enter:
    case Touch::Exit: return analyse_with(step);
    case Touch::Raise: return note_raising(*this, step);
    case Touch::Return: return analyse_return(step);
    case Touch::MatchClass:
    case Touch::MatchKeys: return analyse_match(step);
    case Touch::Import: return analyse_import(step);
    case Touch::ImportFrom: access.attribute(step.peek(), name_of(step)); return;
    case Touch::Unknown:
      throw Refusal(Reason::UnknownInstruction, describe_instruction(instruction));
    default: return analyse_write(step);
  }
}

void Engine::analyse_write(Step& step) {
  const Instruction& instruction = step.instruction();
  const Frame& frame = step.frame();
  switch (instruction.touch) {
    case Touch::StoreGlobal:
      return side_effects.set_entry(frame.globals(), name_of(step), step.peek());
    case Touch::DeleteGlobal: return side_effects.set_entry(frame.globals(), name_of(step), {});
    case Touch::StoreCell: return access.set_cell(frame.slot(instruction.arg), step.peek());
    case Touch::DeleteCell: return access.set_cell(frame.slot(instruction.arg), {});
    case Touch::StoreAttr: return access.set_attribute(step.peek(0), name_of(step), step.peek(1));
    case Touch::DeleteAttr: return access.set_attribute(step.peek(0), name_of(step), {});
    case Touch::StoreItem: return access.set_item(step.peek(1), step.peek(0), step.peek(2));
    case Touch::DeleteItem: return access.set_item(step.peek(1), step.peek(0), {});
    case Touch::StoreSlice: return access.set_item(step.peek(2), slice_of(step), step.peek(3));
    case Touch::InPlace: return access.update(step.peek(1), step.peek(0));
    case Touch::Call:
    case Touch::CallSpread: return analyse_call(step);
    default: return;
  }
}

void Engine::analyse_drops(const Step& step) {
  const Instruction& instruction = step.instruction();
  const Frame& frame = step.frame();
  const auto drop = [this](py::handle value) {
    if (value && !is_atom(value) && segmenter_.began_with(value)) heap.drop_variable(value);
  };
  if (instruction.touch == Touch::Drop) return drop(step.peek());
  if (instruction.op == Op::Return && !segmenter_.is_base(frame.caller())) {
    for (int i = 0; i < as_code(step.frame().code)->co_nlocalsplus; ++i) drop(frame.slot(i));
  }
  if (instruction.op != Op::StoreOther || instruction.touch != Touch::Nothing) return;
  for (const VariableUse use : variables_of(instruction)) {
    if (use.index >= 0) drop(frame.slot(use.index));
  }
}

/// A comprehension or a display that a break has interrupted adds to an outer container.
void Engine::analyse_display(const Step& step) {
  static const py::handle append = py::object(as_object(&PyList_Type).attr("append")).release();
  const int depth = depth_of_display(step.instruction());
  if (depth == 0 || heap.find(step.peek(depth)) == nullptr) return;
  const py::handle container = step.peek(depth);
  switch (step.instruction().touch) {
    case Touch::Append:
      return side_effects.change(append, {borrow(container), borrow(step.peek())});
    case Touch::Keys: return access.set_item(container, step.peek(1), step.peek(0));
    default: return side_effects.rewrite(container, heap.kind_of(container));
  }
}

void Engine::analyse_operands(Step& step) {
  const Instruction& instruction = step.instruction();
  // `%` formats.
  if (instruction.count == 2 && PyUnicode_Check(step.peek(1).ptr())) access.reveal(step.peek());
  for (int depth = 0; depth < instruction.count; ++depth) access.inspect(step.peek(depth));
  if (instruction.op != Op::Compare || !instruction.flag) return;
  // It takes the truth of a tensor, unless the other operand is none that a tensor compares with.
  for (const int depth : {0, 1}) {
    const py::handle other = step.peek(1 - depth);
    if (is_tensor(step.peek(depth)) && (is_tensor(other) || is_plain_number(other)))
      access.truth(step.peek(depth));
  }
}

void Engine::analyse_call(Step& step) {
  static const py::handle next = import_forever("builtins", "next");
  const bool in_repeated = heap.phase() == Phase::Repeated;
  // Otherwise the instruction itself runs code, and uses up an iterator, before the call.
  bool calls_at_once = true;
  if (step.instruction().touch == Touch::CallSpread && !in_repeated) {
    for (const py::handle holder : step.call().values) access.iterate(holder);
    const int depth = step.instruction().flag ? 1 : 0;
    if (PyList_CheckExact(step.peek(depth).ptr()) || is_shape(step.peek(depth)))
      step.put(depth,
               own(PyObject_CallOneArg(as_object(&PyTuple_Type).ptr(), step.peek(depth).ptr())));
    calls_at_once = PyTuple_CheckExact(step.peek(depth).ptr());
  }
  const auto [function, self, values] = step.call();
  const bool is_plain = PyFunction_Check(function.ptr()) &&
                        (in_repeated || (role_of(function) == Role::None &&
                                         !is_allowed_in_graph(function) && !is_disabled(function)));
  const bool resumes = function.is(next) && step.instruction().touch == Touch::Call &&
                       values.size() == 1 && PyGen_CheckExact(values[0]);
  segmenter_.link(step.frame(), resumes                     ? values[0]
                                : is_plain && calls_at_once ? function
                                                            : py::handle());
  notes.returns_to_program = is_plain;
  if (is_plain) return in_repeated ? void() : heap.enter_function(function);

  const auto [function_depth, self_depth] = step.call_depths();
  segmenter_.save_operand(step, function_depth);
  segmenter_.save_operand(step, self_depth);
  step.set_callee(diverted(step.callee()));
  is_substituted_ = calls_at_once;
}

void Engine::analyse_with(const Step& step) {
  static const py::handle enter = interned("__enter__");
  static const py::handle exit = interned("__exit__");
  const Instruction& instruction = step.instruction();
  // No call instruction shows the engine these calls.
  const auto require_python = [&](py::handle method, const char* what, py::handle object) {
    if (const py::handle original = Patch::displaced_by(method)) method = original;
    if (method && !PyFunction_Check(method.ptr()) &&
        !is_called_from(hooks().HARMLESS_CONTEXT_USERS))
      throw Refusal(Reason::UnknownCall, what + describe_object(object));
  };
  if (instruction.touch == Touch::Exit) {
    const py::handle method = step.peek(instruction.count - 1);
    if (PyCFunction_Check(method.ptr()) &&
        is_override_scope(heap, PyCFunction_GET_SELF(method.ptr())))
      return;
    return require_python(
        PyMethod_Check(method.ptr()) ? PyMethod_GET_FUNCTION(method.ptr()) : method,
        "leaving a `with` block through ", method);
  }
  const py::handle manager = step.peek();
  const py::handle type = py::type::handle_of(manager);
  heap.kind_of(manager);
  if (instruction.touch == Touch::LoadSpecial) {
    const py::handle name = special_name(instruction);
    if (const py::handle method = heap.class_attribute(type, name))
      access.get_through(method, manager, name);
    return;
  }
  heap.class_attribute(type, exit);  // It stays on the stack.
  if (is_override_scope(heap, manager)) return;
  require_python(_PyType_Lookup(as_type(type), enter.ptr()), "entering ", manager);
}

void Engine::analyse_return(const Step& step) {
  if (heap.is_conversion(step.frame().function()) || std::erase(converting_, step.frame().raw) > 0)
    heap.settle(step.peek());
  // C code may be the caller, and go through what `__iter__` or `keys` returns.
  if (PyIter_Check(step.peek().ptr()) || text_of(as_code(step.frame().code)->co_name) == "keys")
    access.iterate(step.peek());
}

py::object Engine::import_unwatched(const Step& step) {
  const RealRecorder::CallPolicyGuard unrecorded(recorder, RealRecorder::CallPolicy::Ignore);
  const FunctionStateGuard unseen(at::impl::ENABLED);
  auto module = py::reinterpret_steal<py::object>(
      PyImport_ImportModuleLevelObject(name_of(step).ptr(), step.frame().globals().ptr(), nullptr,
                                       step.peek(0).ptr(), step.peek(1).cast<int>()));
  if (!module && PyErr_ExceptionMatches(PyExc_ModuleNotFoundError) == 0)
    throw py::error_already_set();
  PyErr_Clear();
  muting_ = step.frame().raw;  // The instruction will now find the same, and change nothing.
  return module;
}

void Engine::analyse_import(const Step& step) {
  const py::handle name = name_of(step);
  const py::handle modules = PyImport_GetModuleDict();
  const py::object module = import_unwatched(step);
  if (heap.find(modules) == nullptr) heap.adopt(modules, entry_.guards.load_constant(modules));
  heap.entry(modules, name);
  if (module && !heap.entry(modules, module.attr("__name__")).is(module))
    throw Refusal(Reason::UnknownObject, "the module " + std::string(text_of(name)));
}

void Engine::analyse_match(const Step& step) {
  static const py::handle get = interned("get");
  static const py::handle match_args = interned("__match_args__");
  if (step.instruction().touch == Touch::MatchKeys) {
    access.inspect(step.peek(0));
    access.iterate(step.peek(1));
    access.attribute(step.peek(1), get);
    return;
  }
  const py::handle subject = step.peek(2);
  const py::handle type = step.peek(1);
  heap.kind_of(subject);
  if (!PyType_Check(type.ptr())) return;
  // A metaclass may claim any subject, and only running it would tell.
  if (!is_instance(subject, type) && Py_IS_TYPE(type.ptr(), &PyType_Type)) return;
  const py::handle names = heap.class_attribute(type, match_args);
  const auto positional = names && PyTuple_Check(names.ptr()) ? items_of(names) : Values();
  for (const py::handle name :
       positional.first(std::min<size_t>(positional.size(), step.instruction().arg))) {
    if (PyUnicode_Check(name.ptr())) access.attribute(subject, name);
  }
  for (const py::handle name : items_of(step.peek(0))) access.attribute(subject, name);
}

}  // namespace fxx::compile
