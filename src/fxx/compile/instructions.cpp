// What each instruction means for the capture.
#include <c10/util/ScopeExit.h>

#include "fxx/compile/engine.h"
#include "fxx/compile/rules.h"
#include "fxx/compile/support.h"
#include "fxx/compile/texts.h"

namespace fxx::compile {
namespace {

constexpr uint64_t kMaxSteps = 100'000'000;

PyCodeObject* code_of(const Step& step) {
  return reinterpret_cast<PyCodeObject*>(step.frame().code.ptr());
}

py::handle name_of(const Step& step) { return step.code().name(step.instruction().arg); }

py::object slice_of(const Step& step) {
  return own(PySlice_New(step.peek(1).ptr(), step.peek(0).ptr(), nullptr));
}

std::string describe_instruction(const Instruction& instruction) {
  return py::str(support("describe_opcode")(instruction.opcode));
}

}  // namespace

/// Once Dynamo has run in a process, it notes the birth and the death of each module in a table.
bool Engine::watches(py::handle code) {
  const auto* raw = reinterpret_cast<PyCodeObject*>(code.ptr());
  if (!PyUnicode_IS_ASCII(raw->co_qualname)) return true;
  const std::string_view name = text_of(raw->co_qualname);
  return (name != "GenerationTracker.tag" && !name.starts_with("ExactWeakKeyDictionary.")) ||
         author_of(code) != Author::Machinery;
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

void Engine::before(Step& step) {
  const Instruction& instruction = step.instruction();
  const Phase phase = heap.phase();
  if (is_muted(step.frame())) return;
  if (phase != Phase::Program && author_of(step.frame().code) == Author::Machinery) return;
  if (phase != Phase::Repeated) {
    for (int depth = std::min(step.height(), 2); depth-- > 0;) {
      if (const py::handle value = step.peek(depth)) heap.note_if_fresh(value);
    }
  }
  const bool is_idle = instruction.touch == Touch::Nothing && !instruction.starts;
  if (is_idle && active_ && !access.is_awaiting() && ++steps_ < kMaxSteps) return;
  const bool may_give_text =
      instruction.touch == Touch::Format || instruction.touch == Touch::Join ||
      instruction.touch == Touch::Operands || instruction.touch == Touch::InPlace;
  if (may_give_text && active_ && defer_instruction(*this, *stepper_, step)) return;
  attempt([&] {
    if (steps_ >= kMaxSteps) throw Refusal(Reason::TooLong, "a hundred million");
    if (phase == Phase::Repeated) return analyse_write(step);
    access.deliver(step.height() > 0 && step.peek() ? step.peek() : py::none());
    if (instruction.starts) start_frame(step);
    analyse(step);
  });
}

void Engine::start_frame(Step& step) {
  static const py::handle module_getattr = support("MODULE_GETATTR_CODE");
  const Frame& frame = step.frame();
  const py::handle function = frame.function();
  heap.enter_function(function);
  if (is_disabled(function))
    throw Refusal(Reason::Disabled, std::string(py::str(function.attr("__qualname__"))));
  if (frame.code.is(module_getattr) && PyUnicode_CheckExact(frame.local(1).ptr()) &&
      access.module_attribute(frame.local(0), frame.local(1))) {
    return stepper_->skip_frame(step);
  }

  // The call made these before its first instruction.
  const PyCodeObject* code = code_of(step);
  if ((code->co_flags & CO_VARKEYWORDS) != 0) {
    const int position =
        code->co_argcount + code->co_kwonlyargcount + ((code->co_flags & CO_VARARGS) != 0 ? 1 : 0);
    if (const py::handle keywords = frame.local(position)) heap.note_if_fresh(keywords);
  }
  for (int i = 0; code->co_ncellvars > 0 && i < code->co_nlocalsplus - code->co_nfreevars; ++i) {
    if (const py::handle cell = frame.slot(i)) heap.note_if_fresh(cell);
  }
}

void Engine::analyse(Step& step) {
  const Instruction& instruction = step.instruction();
  const Frame& frame = step.frame();
  switch (instruction.touch) {
    case Touch::Nothing: return;
    case Touch::LoadGlobal: return access.global(frame.globals(), frame.builtins(), name_of(step));
    case Touch::LoadCell:
      return access.cell(frame.slot(instruction.arg),
                         items_of(code_of(step)->co_localsplusnames)[instruction.arg]);
    case Touch::LoadAttr: return void(access.attribute(step.peek(), name_of(step)));
    case Touch::LoadSuperAttr:
      if (!step.peek(2).is(as_object(&PySuper_Type)))
        throw Refusal(Reason::UnknownCall, "this super");
      return access.super_attribute(step.peek(1), step.peek(0), name_of(step));
    case Touch::LoadItem: return access.item(step.peek(1), step.peek(0));
    case Touch::LoadSlice: return access.item(step.peek(2), slice_of(step));
    case Touch::Operands:
      // `%` formats.
      if (instruction.count == 2 && PyUnicode_Check(step.peek(1).ptr())) access.reveal(step.peek());
      for (int depth = 0; depth < instruction.count; ++depth) access.inspect(step.peek(depth));
      return;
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
    case Touch::Iterate: return access.iterate(step.peek());
    case Touch::Collect: return step.put(0, inspecting(*this, step.peek()));
    case Touch::Call:
    case Touch::CallSpread: return analyse_call(step);
    case Touch::Enter: {
      static const py::handle enter = interned("__enter__");
      heap.kind_of(step.peek());
      const py::handle method = _PyType_Lookup(Py_TYPE(step.peek().ptr()), enter.ptr());
      if (method && !PyFunction_Check(method.ptr()) &&
          !is_called_from(support("HARMLESS_CONTEXT_USERS")))
        throw Refusal(Reason::UnknownCall, "entering " + describe_object(step.peek()));
      return;
    }
    case Touch::Raise:
      // Raising stores a traceback in the exception.
      for (int depth = 0; depth < instruction.count; ++depth) {
        if (heap.kind_of(step.peek(depth)) == Kind::Exception)
          journal.change_unknown(step.peek(depth));
      }
      return;
    case Touch::Return:
      // C code may be the caller, and go through what `__iter__` or `keys` returns.
      if (PyIter_Check(step.peek().ptr()) || text_of(code_of(step)->co_name) == "keys")
        access.iterate(step.peek());
      return;
    case Touch::MatchClass:
    case Touch::MatchKeys: return analyse_match(step);
    case Touch::Import: return analyse_import(step);
    case Touch::ImportFrom: return void(access.attribute(step.peek(), name_of(step)));
    case Touch::Unknown:
      throw Refusal(Reason::UnknownInstruction, describe_instruction(instruction));
    default: return analyse_write(step);
  }
}

void Engine::analyse_write(Step& step) {
  const Instruction& instruction = step.instruction();
  const Frame& frame = step.frame();
  switch (instruction.touch) {
    case Touch::StoreGlobal: return journal.set_entry(frame.globals(), name_of(step), step.peek());
    case Touch::DeleteGlobal: return journal.set_entry(frame.globals(), name_of(step), {});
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

void Engine::analyse_call(Step& step) {
  const auto [function, self, values] = step.call();
  if (heap.phase() != Phase::Repeated) {
    if (step.instruction().touch == Touch::CallSpread) {
      for (const py::handle holder : values) access.iterate(holder);
    }
    if (PyFunction_Check(function.ptr()) && role_of(function) == Role::None &&
        !is_allowed_in_graph(function)) {
      return heap.enter_function(function);
    }
  } else if (PyFunction_Check(function.ptr())) {
    return;
  }
  step.set_callee(diverted(step.callee()));
}

void Engine::analyse_import(const Step& step) {
  const py::handle name = name_of(step);
  const py::handle globals = step.frame().globals();
  const py::handle modules = PyImport_GetModuleDict();
  py::object module;
  {
    const auto resume = c10::make_scope_exit(
        [this, before = tape.attend(Tape::Attention::Ignore)] { tape.attend(before); });
    module = py::reinterpret_steal<py::object>(PyImport_ImportModuleLevelObject(
        name.ptr(), globals.ptr(), nullptr, step.peek(0).ptr(), step.peek(1).cast<int>()));
  }
  if (!module && PyErr_ExceptionMatches(PyExc_ModuleNotFoundError) == 0)
    throw py::error_already_set();
  PyErr_Clear();
  muting_ = step.frame().raw;  // The instruction will now find the same, and change nothing.
  if (heap.find(modules) == nullptr)
    heap.adopt(modules,
               entry.guards.load({.code = Command::Constant, .constant = borrow(modules)}));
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
    return void(access.attribute(step.peek(1), get));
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
