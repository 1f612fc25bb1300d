#include "fxx/python/compile/effects/texts.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "fxx/python/compile/rules/support.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/cpython/objects.h"

namespace fxx::compile {
namespace {

/// What varies among the arguments of a call.
struct Shown {
  Objects parts;  ///< Numbers, and strings that show them.
  bool has_data = false;
  bool is_immutable = true;
};

/// Whether only C code and `Tensor` itself have a part in its text.
bool is_showable(RuleContext& context, py::handle value, Shown& shown) {
  if (context.heap.is_constant(value)) return true;
  const Kind kind = context.heap.kind_of(value);
  const Deferred* deferred = context.heap.find_deferred(value);
  if (kind == Kind::Tensor || (deferred != nullptr && deferred->parts.empty()))
    return shown.has_data = true;
  if (deferred != nullptr || context.numbers.find(value) != nullptr) {
    shown.parts.push_back(borrow(value));
    return true;
  }
  if ((kind != Kind::Tuple && kind != Kind::List && kind != Kind::Dict) ||
      is_python_class(Py_TYPE(value.ptr())) ||
      (kind != Kind::Tuple && context.heap.find(value) != nullptr) ||
      Py_ReprEnter(value.ptr()) != 0) {
    return false;
  }
  shown.is_immutable &= kind == Kind::Tuple;
  const bool showable = std::ranges::all_of(
      contents_of(value, kind), [&](py::handle part) { return is_showable(context, part, shown); });
  Py_ReprLeave(value.ptr());
  return showable;
}

/// Whether its text has the address of an object that another call may replace.
bool shows_address(RuleContext& context, py::handle value) {
  PyObject* raw = value.ptr();
  const PyTypeObject* type = Py_TYPE(raw);
  if (type == &PyBaseObject_Type) return true;
  if (context.heap.is_constant(value)) return false;
  // `join` shows the items of an iterable, and not the object.
  const bool has_default_text = type->tp_repr == PyBaseObject_Type.tp_repr &&
                                type->tp_str == PyBaseObject_Type.tp_str &&
                                type->tp_iter == nullptr;
  if (has_default_text || PyFunction_Check(raw) || PyWeakref_Check(raw))
    return context.heap.find(value) == nullptr;
  if (PyCFunction_Check(raw)) {
    const py::handle self = PyCFunction_GET_SELF(raw);
    return self && !PyModule_Check(self.ptr()) && !PyType_Check(self.ptr()) &&
           context.heap.find(value) == nullptr;
  }
  // C code may show any part of its object. A `__repr__` in Python is watched.
  const Kind kind = context.heap.kind_of(value);
  constexpr std::array kShowNoParts = {Kind::Type, Kind::Module, Kind::Tensor, Kind::Builtin};
  const bool is_pythons =
      is_python_class(Py_TYPE(raw)) && (kind == Kind::Instance || kind == Kind::Opaque);
  if (is_pythons || std::ranges::count(kShowNoParts, kind) > 0 || PyIter_Check(raw) != 0 ||
      Py_ReprEnter(raw) != 0)
    return false;
  const auto leave = c10::make_scope_exit([&] { Py_ReprLeave(raw); });
  const Nesting nesting;
  static const py::handle referents = import_forever("gc", "get_referents");
  const py::object parts = kind == Kind::Exception
                               ? borrow(reinterpret_cast<PyBaseExceptionObject*>(raw)->args)
                               : referents(value);
  return std::ranges::any_of(items_of(parts),
                             [&](py::handle part) { return shows_address(context, part); });
}

/// The function that does what an instruction does, or null.
py::handle equivalent_of(const Step& step) {
  const Instruction& instruction = step.instruction();
  if (instruction.touch == Touch::Join) return hooks().join;
  if (instruction.touch == Touch::Format) return items_of(hooks().FORMATS)[instruction.arg % 4];
  const bool is_binary =
      (instruction.touch == Touch::Operands || instruction.touch == Touch::InPlace) &&
      instruction.count == 2 && instruction.op != Op::Compare;
  return is_binary && PyUnicode_CheckExact(step.peek(1).ptr())
             ? PyDict_GetItem(hooks().TEXT_OPERATORS.ptr(), py::int_(instruction.arg).ptr())
             : nullptr;
}

}  // namespace

py::object defer_text(RuleContext& context, const Call& call) {
  if (context.heap.phase() != Phase::Program) return {};
  Shown shown;
  bool applies = false;
  context.attempt([&] {
    const auto showable = [&](py::handle value) { return is_showable(context, value, shown); };
    if (std::ranges::any_of(call.values, [&](py::handle v) { return shows_address(context, v); }))
      throw Refusal(Reason::UnknownCall, "the text of an object, which shows its address,");
    applies =
        std::ranges::all_of(call.values, showable) && (shown.has_data || !shown.parts.empty());
  });
  if (!applies) return {};
  py::object text = context.run_in(Phase::Repeated, RealRecorder::CallPolicy::Ignore, call);
  context.attempt([&] {
    if (!PyUnicode_CheckExact(text.ptr()) || PyUnicode_GET_LENGTH(text.ptr()) == 0) {
      if (shown.has_data) throw Refusal(Reason::ReadsData, "the text of a tensor");
      for (const py::object& part : shown.parts) context.heap.settle(part);
      return;
    }
    text = unshared_text(text);
    // Most are messages for errors that never arise, and so are not made unless they escape.
    if (!shown.has_data && shown.is_immutable) return context.heap.defer(text, {shown.parts, call});
    context.side_effects.flush();
    context.reconstructor.note_built(text, context.reconstructor.emit_call(call));
    context.heap.defer(text, {shown.has_data ? Objects() : shown.parts});
  });
  return text;
}

bool defer_instruction(RuleContext& context, Step& step) {
  const py::handle function = equivalent_of(step);
  if (!function) return false;
  const int count = step.instruction().count;
  Call call(function, {});
  call.is_helper = true;
  for (int depth = count - 1; depth >= 0; --depth) call.values.push_back(borrow(step.peek(depth)));
  py::object text = defer_text(context, call);
  if (!text) return false;
  // With these operands, each such instruction gives something harmless for the text to replace.
  for (int depth = 0; depth < count; ++depth)
    step.put(depth, py::str(depth == count - 1 ? "%s" : ""));
  context.replace_result(step, std::move(text));
  return true;
}

}  // namespace fxx::compile
