#include "fxx/python/cpython/call_watch.h"

#include "fxx/python/cpython/internals.h"
#include "fxx/python/cpython/stepper.h"

namespace fxx {
namespace {

thread_local CallObserver* call_observer = nullptr;
/// Null unless ours is among the evaluators. Other tools put theirs in front, and call ours.
_PyFrameEvalFunction next_evaluator = nullptr;

PyObject* evaluate_watched(PyThreadState* thread, _PyInterpreterFrame* raw, int throws) {
  const _PyFrameEvalFunction next = next_evaluator ? next_evaluator : _PyEval_EvalFrameDefault;
  if (call_observer == nullptr || throws != 0) return next(thread, raw, throws);
  CallObserver* const observer = std::exchange(call_observer, nullptr);
  PyObject* const code = internals::code_of(raw);
  if ((reinterpret_cast<PyCodeObject*>(code)->co_flags & CO_OPTIMIZED) == 0) {
    const Stepper::Switch off(false);
    PyObject* const result = next(thread, raw, 0);
    call_observer = observer;
    return result;
  }
  try {
    observer->begin({raw, code});
  } catch (...) {
    as_python_error(std::current_exception()).restore();
    throws = 1;
  }
  call_observer = observer;
  PyObject* const result = next(thread, raw, throws);
  observer->end(raw);
  return result;
}

}  // namespace

CallWatch::CallWatch(CallObserver& observer) {
  PyInterpreterState* const interpreter = PyInterpreterState_Get();
  const _PyFrameEvalFunction first = _PyInterpreterState_GetEvalFrameFunc(interpreter);
  if (first != evaluate_watched &&
      (next_evaluator == nullptr || first == _PyEval_EvalFrameDefault)) {
    next_evaluator = first;
    _PyInterpreterState_SetEvalFrameFunc(interpreter, evaluate_watched);
  }
  call_observer = &observer;
}

CallWatch::~CallWatch() {
  call_observer = nullptr;
  PyInterpreterState* const interpreter = PyInterpreterState_Get();
  if (_PyInterpreterState_GetEvalFrameFunc(interpreter) == evaluate_watched)
    _PyInterpreterState_SetEvalFrameFunc(interpreter, std::exchange(next_evaluator, nullptr));
}

}  // namespace fxx
