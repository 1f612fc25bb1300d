#include "fxx/python/cpython/generators.h"

#include <cstring>

#include "fxx/python/cpython/internals.h"

namespace fxx {
namespace {

using internals::as_generator;

constexpr size_t kFirstSlotInState = 4;

struct Position {
  int unit;
  int state;
};

std::span<const Slot> slots_in_use(_PyInterpreterFrame* frame) {
  return {internals::slots_of(frame), static_cast<size_t>(internals::slot_count(frame))};
}

}  // namespace

py::object blank_generator(py::handle code) {
  auto* raw = as_code(code);
  PyGenObject* generator = PyObject_GC_NewVar(
      PyGenObject, &PyGen_Type, raw->co_nlocalsplus + raw->co_stacksize + kSpareSlots);
  py::object object = own(reinterpret_cast<PyObject*>(generator));
  std::memset(object.ptr() + 1, 0, PyGen_Type.tp_basicsize - sizeof(PyObject));
  generator->gi_name = Py_NewRef(raw->co_name);
  generator->gi_qualname = Py_NewRef(raw->co_qualname);
  generator->gi_frame_state = FRAME_CLEARED;
  internals::set_generator_code(generator, Py_NewRef(code.ptr()));
  PyObject_GC_Track(generator);
  return object;
}

py::handle code_of_generator(py::handle generator) {
  return internals::generator_code(as_generator(generator.ptr()));
}

Frame frame_of_generator(py::handle generator) {
  _PyInterpreterFrame* raw = internals::frame_of(as_generator(generator.ptr()));
  return {raw, code_of_generator(generator), _PyInterpreterFrame_LASTI(raw) * 2};
}

void load_frame(py::handle generator, py::handle function, std::span<PyObject* const> slots) {
  PyGenObject* raw = as_generator(generator.ptr());
  _PyInterpreterFrame* frame = internals::frame_of(raw);
  std::vector<py::object> former;  // Their finalizers must find the frame whole.
  if (raw->gi_frame_state == FRAME_CLEARED) {
    PyObject* const code = code_of_generator(generator).ptr();
    std::memset(frame, 0, offsetof(_PyInterpreterFrame, localsplus));
    internals::set_code(frame, kSince312 ? code : Py_NewRef(code));
  } else {
    former.push_back(own(internals::function_of(frame)));
    for (const Slot& slot : slots_in_use(frame)) former.push_back(slot.take());
  }
  internals::set_function(frame, Py_NewRef(function.ptr()));
  frame->f_globals = PyFunction_GET_GLOBALS(function.ptr());
  frame->f_builtins = reinterpret_cast<PyFunctionObject*>(function.ptr())->func_builtins;
  frame->owner = FRAME_OWNED_BY_GENERATOR;
  internals::set_slot_count(frame, 0);
  for (PyObject* slot : slots) internals::push(frame, borrow(slot));
  internals::point_at(frame, 0);
  raw->gi_frame_state = FRAME_COMPLETED;
}

std::vector<py::object> generator_state(py::handle generator) {
  PyGenObject* raw = as_generator(generator.ptr());
  if (raw->gi_frame_state >= FRAME_EXECUTING) return {};
  _PyInterpreterFrame* frame = internals::frame_of(raw);
  const Position position = {_PyInterpreterFrame_LASTI(frame), raw->gi_frame_state};
  PyObject* handled = raw->gi_exc_state.exc_value;
  std::vector<py::object> state = {
      py::bytes(reinterpret_cast<const char*>(&position), sizeof position),
      borrow(code_of_generator(generator)), borrow(internals::function_of(frame)),
      borrow(handled != Py_None ? handled : nullptr)};
  for (const Slot& slot : slots_in_use(frame)) state.push_back(borrow(slot.get()));
  return state;
}

void set_generator_state(py::handle generator, std::span<PyObject* const> state) {
  PyGenObject* raw = as_generator(generator.ptr());
  if (state.empty()) {
    raw->gi_frame_state = std::max<int8_t>(raw->gi_frame_state, FRAME_COMPLETED);
    return;
  }
  Position position{};
  std::memcpy(&position, PyBytes_AS_STRING(state[0]), sizeof position);
  load_frame(generator, state[kFunctionInGeneratorState], state.subspan(kFirstSlotInState));
  internals::point_at(internals::frame_of(raw), position.unit);
  Py_XSETREF(raw->gi_exc_state.exc_value, Py_XNewRef(state[kFirstSlotInState - 1]));
  raw->gi_frame_state = static_cast<int8_t>(position.state);
}

}  // namespace fxx
