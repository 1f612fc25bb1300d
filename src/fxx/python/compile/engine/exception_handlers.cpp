// Whether the program would notice that an operator failed in a graph, and not in Python.
#include "fxx/python/compile/cache/cache.h"
#include "fxx/python/compile/engine/engine.h"
#include "fxx/python/compile/rules/support.h"
#include "fxx/python/convert/hooks.h"

namespace fxx::compile {
namespace {

/// An error in a graph restores grad mode and autocast too.
bool only_restores_mode(py::handle exit) {
  PyObject* function = PyMethod_Check(exit.ptr()) ? PyMethod_GET_FUNCTION(exit.ptr()) : exit.ptr();
  return std::ranges::count(items_of(hooks().MODE_EXITS), function) > 0;
}

/// `stack` gives the values of the frame, from the bottom.
bool has_handler(const Bytecode& code, int offset, c10::function_ref<py::handle(int)> stack) {
  for (const Instruction* handler = code.handler_at(offset); handler != nullptr;
       handler = code.handler_at(handler->offset)) {
    if (handler->op != Op::Catch) continue;  // It only cleans up the stack.
    const Instruction& first = *code.after(*handler);
    if (first.touch != Touch::Exit || !only_restores_mode(stack(first.depth - first.count)))
      return true;
  }
  return false;
}

}  // namespace

bool Engine::has_handlers(const Continuation& start) {
  for (const ResumePoint* at = start.place; at != nullptr; at = at->caller) {
    const auto stack = [&](int index) -> py::handle {
      return start.slots[at->first_of_stack + index];
    };
    if (!is_machinery(author_of(at->code->code())) &&
        has_handler(*at->code, at->instruction->offset, stack)) {
      return true;
    }
  }
  return false;
}

bool Engine::would_notice_failure() {
  // There can be no break, and the error would not be a silent one.
  if (options_.fullgraph && recorder.mutations().irreversible) return false;
  if (began_with_handlers_ || notes.has_effects || !side_effects.is_early()) return true;
  const py::gil_scoped_acquire gil;
  const Stepper::Switch off(false);
  return std::ranges::any_of(segmenter_.frames(), [&](const Frame& frame) {
    const auto* code = as_code(frame.code);
    const auto stack = [&](int index) { return frame.slot(code->co_nlocalsplus + index); };
    return PyBytes_GET_SIZE(code->co_exceptiontable) > 0 && !is_machinery(author_of(frame.code)) &&
           has_handler(cache_.places.decoded(frame.code), frame.offset, stack);
  });
}

}  // namespace fxx::compile
