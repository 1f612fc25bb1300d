#include "fxx/compile/texts.h"

#include <algorithm>

#include "fxx/compile/support.h"

namespace fxx::compile {
namespace {

/// Whether only C code and `Tensor` itself have a part in its text.
bool is_showable(Engine& engine, py::handle value, bool& has_tensor) {
  if (engine.heap.is_constant(value)) return true;
  const Kind kind = engine.heap.kind_of(value);
  if (kind == Kind::Tensor || engine.heap.is_deferred(value)) return has_tensor = true;
  if ((kind != Kind::Tuple && kind != Kind::List && kind != Kind::Dict) ||
      is_python_class(Py_TYPE(value.ptr())) || engine.heap.find(value) != nullptr ||
      Py_ReprEnter(value.ptr()) != 0) {
    return false;
  }
  const bool showable = std::ranges::all_of(contents_of(value, kind), [&](py::handle part) {
    return is_showable(engine, part, has_tensor);
  });
  Py_ReprLeave(value.ptr());
  return showable;
}

/// Python shares its shortest strings, and this one is followed by its address.
py::object unshared(py::handle text) {
  const Py_ssize_t length = PyUnicode_GET_LENGTH(text.ptr());
  py::object copy = own(PyUnicode_New(length, PyUnicode_MAX_CHAR_VALUE(text.ptr())));
  check(static_cast<int>(PyUnicode_CopyCharacters(copy.ptr(), 0, text.ptr(), 0, length)));
  return copy;
}

/// The function that does what an instruction does, or null.
py::handle equivalent_of(const Step& step) {
  static const py::handle formats = support("FORMATS");
  static const py::handle operators = support("TEXT_OPERATORS");
  static const py::handle join = support("join");
  const Instruction& instruction = step.instruction();
  if (instruction.touch == Touch::Join) return join;
  if (instruction.touch == Touch::Format) return items_of(formats)[instruction.arg % 4];
  const bool is_binary = instruction.count == 2 && instruction.op != Op::Compare;
  return is_binary && PyUnicode_CheckExact(step.peek(1).ptr())
             ? PyDict_GetItem(operators.ptr(), py::int_(instruction.arg).ptr())
             : nullptr;
}

}  // namespace

bool would_show_tensors(Engine& engine, std::span<const py::object> values) {
  bool has_tensor = false;
  const auto showable = [&](py::handle value) { return is_showable(engine, value, has_tensor); };
  return engine.heap.phase() == Phase::Program && std::ranges::all_of(values, showable) &&
         has_tensor;
}

py::object defer_text(Engine& engine, const Call& call) {
  py::object text = engine.run_in(Phase::Repeated, Tape::Attention::Ignore, call);
  engine.attempt([&] {
    if (!PyUnicode_CheckExact(text.ptr()) || PyUnicode_GET_LENGTH(text.ptr()) == 0)
      throw Refusal(Reason::ReadsData, "the text of a tensor");
    text = unshared(text);
    engine.journal.flush();
    engine.builder.note_built(text, engine.builder.emit_call(actions::call, call));
    engine.heap.defer(text);
  });
  return text;
}

bool defer_instruction(Engine& engine, Stepper& stepper, Step& step) {
  const py::handle function = equivalent_of(step);
  if (!function) return false;
  const int count = step.instruction().count;
  Call call(function, {});
  call.is_helper = true;
  for (int depth = count - 1; depth >= 0; --depth) call.values.push_back(borrow(step.peek(depth)));
  bool applies = false;
  engine.attempt([&] { applies = would_show_tensors(engine, call.values); });
  if (!applies) return false;
  py::object text = defer_text(engine, call);
  // With these operands, each such instruction gives something harmless for the text to replace.
  for (int depth = 0; depth < count; ++depth)
    step.put(depth, py::str(depth == count - 1 ? "%s" : ""));
  stepper.after(step, [text = std::move(text)](Step& next) { next.put(0, text); });
  return true;
}

}  // namespace fxx::compile
