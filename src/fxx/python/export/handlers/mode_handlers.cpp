// Handlers for grad mode, autocast and random generators.
#include <c10/util/ScopeExit.h>

#include "fxx/python/convert/values.h"
#include "fxx/python/export/handlers/handlers.h"

namespace fxx::handlers {
namespace {

/// PyTorch builds its context managers from one another. Only the outermost is the program's.
thread_local bool changing_mode = false;

template <class Then>
py::object change_mode(Recorder& recorder, const Intercepted& call, const Then& then) {
  if (changing_mode) return call.proceed();
  recorder.modes().sync();
  const Sensitivity sensitivity = recorder.sensitivity();  // They look at the state to save it.
  changing_mode = true;
  const auto done = c10::make_scope_exit([] { changing_mode = false; });
  py::object result = call.proceed();
  recorder.sensitivity() = sensitivity;
  then(call.argument(0, "self"));
  return result;
}

}  // namespace

py::object enter_grad_mode(Recorder& recorder, const Intercepted& call) {
  return change_mode(recorder, call, [&](py::handle block) {
    recorder.modes().entered(block.ptr(), Mode::grad());
  });
}

py::object enter_autocast(Recorder& recorder, const Intercepted& call) {
  return change_mode(recorder, call, [&](py::handle block) {
    recorder.modes().entered(block.ptr(), Mode::autocast(py::str(block.attr("device"))));
  });
}

py::object exit_mode(Recorder& recorder, const Intercepted& call) {
  return change_mode(recorder, call,
                     [&](py::handle block) { recorder.modes().exited(block.ptr()); });
}

py::object new_generator(Recorder& recorder, const Intercepted& call) {
  py::object generator = call.proceed();
  recorder.note_new_generator(to_ivalue(generator).toGenerator());
  return generator;
}

py::object seed(Recorder& /*recorder*/, const Intercepted& call) {
  const py::handle value = call.argument(0, "");
  if (!PyLong_Check(value.ptr())) return call.proceed();
  const auto bits = static_cast<int64_t>(PyLong_AsUnsignedLongLongMask(value.ptr()));
  dispatch("fxx::manual_seed", {to_ivalue(call.self), bits});
  return borrow(call.self);
}

py::object get_rng_state(Recorder& /*recorder*/, const Intercepted& call) {
  return dispatch("fxx::get_rng_state", {to_ivalue(call.self)});
}

py::object set_rng_state(Recorder& /*recorder*/, const Intercepted& call) {
  const py::handle state = call.argument(0, "");
  if (!is_tensor(state)) return call.proceed();
  dispatch("fxx::set_rng_state", {to_ivalue(call.self), as_tensor(state)});
  return borrow(call.self);
}

}  // namespace fxx::handlers
