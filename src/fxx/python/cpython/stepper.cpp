#include "fxx/python/cpython/stepper.h"

#include <algorithm>

#include "fxx/python/cpython/generators.h"
#include "fxx/python/cpython/internals.h"

namespace fxx {
namespace {

thread_local Stepper* current = nullptr;
thread_local bool switched_on = false;

}  // namespace

#if PY_VERSION_HEX < 0x030C0000

/// A thread has one trace function, so ours stands in front of a debugger's and passes events on.
class Connection {
 public:
  Connection() : nested_(thread()->c_tracefunc == on_event) { adopt(); }
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() {
    if (thread()->c_tracefunc == on_event)
      install(nested_ ? on_event : std::exchange(debugger, nullptr));
  }

  static bool has_debugger() {
    return (thread()->c_tracefunc == on_event ? debugger : thread()->c_tracefunc) != nullptr;
  }
  static void mute(const Frame& frame) { frame.raw->frame_obj->f_trace_opcodes = 0; }

  static void take_in(py::handle generator) {
    generator.attr("gi_frame").attr("f_trace_opcodes") = true;
  }

  /// `breakpoint()` calls `sys.settrace`, which would unseat us.
  static void keep_seat(Step& step) {
    static const py::handle settrace = import_forever("sys", "settrace");
    if (step.instruction().op != Op::Call || !step.call().function.is(settrace)) return;
    step.set_callee(py::cpp_function([](py::handle function) {
      settrace(function);
      adopt();
    }));
  }

 private:
  static PyThreadState* thread() { return PyThreadState_Get(); }
  static void install(Py_tracefunc function) {
    const py::object argument = borrow(thread()->c_traceobj);
    PyEval_SetTrace(function, argument.ptr());
  }

  /// Takes the place of whatever trace function has been set.
  static void adopt() {
    if (thread()->c_tracefunc != on_event) debugger = thread()->c_tracefunc;
    install(on_event);
  }

  static int on_event(PyObject* argument, PyFrameObject* frame, int event, PyObject* detail) {
    if (event != PyTrace_OPCODE && debugger != nullptr) {
      const int status = debugger(argument, frame, event, detail);
      if (thread()->c_tracefunc != on_event) adopt();
      if (status != 0) return status;
    }
    if ((event != PyTrace_OPCODE && event != PyTrace_CALL) || !Stepper::is_on()) return 0;
    try {
      _PyInterpreterFrame* raw = frame->f_frame;
      const Frame running = {raw, internals::code_of(raw), _PyInterpreterFrame_LASTI(raw) * 2};
      if (event == PyTrace_CALL) {
        const bool wanted =
            current->observer_.wants_new_frames() && current->decoded(running.code) != nullptr;
        frame->f_trace_opcodes = wanted ? 1 : 0;
      } else {
        current->show(running);
      }
      return 0;
    } catch (...) {
      as_python_error(std::current_exception()).restore();
      return -1;
    }
  }

  static inline thread_local Py_tracefunc debugger = nullptr;
  bool nested_;
};

#else

py::handle monitoring() {
  static const py::handle module = import_forever("sys", "monitoring");
  return module;
}

/// Events are the whole interpreter's, so threads share one tool of `sys.monitoring`.
class SharedTool {
 public:
  SharedTool() {
    if (users == 0) claim();
    ++users;
  }
  SharedTool(const SharedTool&) = delete;
  SharedTool& operator=(const SharedTool&) = delete;
  ~SharedTool() {
    if (--users > 0) return;
    try {
      monitoring().attr("set_events")(id, 0);
      monitoring().attr("free_tool_id")(id);
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable("ending fxx's use of sys.monitoring");
    }
  }

  static inline int id = 0;

 private:
  static void claim() {
    // The lowest ids are set aside for debuggers, coverage and profilers.
    for (id = 4; !monitoring().attr("get_tool")(id).is_none(); --id) {
      if (id == 0)
        throw std::runtime_error("fxx needs a tool id of sys.monitoring, and all are in use");
    }
    monitoring().attr("use_tool_id")(id, "fxx");
  }

  static inline int users = 0;
};

class Connection {
 public:
  /// Audit hooks run in here, and let other threads in. So none counts on another to have done it.
  Connection() {
    static PyMethodDef definition = {"fxx_step", function_cast<PyCFunction>(on_event),
                                     METH_FASTCALL, nullptr};
    static const py::handle callback = own(PyCFunction_New(&definition, nullptr)).release();
    const py::object event = monitoring().attr("events").attr("INSTRUCTION");
    monitoring().attr("register_callback")(SharedTool::id, event, callback);
    monitoring().attr("set_events")(SharedTool::id, event);
  }

  static bool has_debugger() {
    static const py::handle get_tool = py::object(monitoring().attr("get_tool")).release();
    return PyThreadState_Get()->c_tracefunc != nullptr || !get_tool(kDebuggerTool).is_none();
  }
  static void mute(const Frame& /*frame*/) {}
  static void keep_seat(Step& /*step*/) {}

  /// Code is prepared for events when it starts, or when its own events change.
  static void take_in(py::handle generator) {
    const py::object set = monitoring().attr("set_local_events");
    set(SharedTool::id, code_of_generator(generator),
        monitoring().attr("events").attr("INSTRUCTION"));
    set(SharedTool::id, code_of_generator(generator), 0);
  }

 private:
  static PyObject* on_event(PyObject* /*self*/, PyObject* const* args, Py_ssize_t /*count*/) {
    return guarded([&] {
      if (Stepper::is_on())
        current->show(
            {internals::innermost_frame(), args[0], static_cast<int>(PyLong_AsLong(args[1]))});
      return py::none();
    });
  }

  static constexpr int kDebuggerTool = 0;
  SharedTool tool_;
};

#endif

Stepper::Stepper(Observer& observer)
    : observer_(observer),
      outer_(current),
      tracing_depth_(std::exchange(PyThreadState_Get()->tracing, 0)) {
  connection_ = std::make_unique<Connection>();
  current = this;
}

Stepper::~Stepper() {
  current = outer_;
  PyThreadState_Get()->tracing = tracing_depth_;
}

void Stepper::skip_frame(const Step& step) {
  skipped_ = step.frame().raw;
  Connection::mute(step.frame());
}

void Stepper::take_in(py::handle generator) {
  if (is_on()) Connection::take_in(generator);
}

void Stepper::stop() { connection_.reset(); }

bool Stepper::under_debugger() { return Connection::has_debugger(); }

Stepper::Switch::Switch(bool on) : was_on_(std::exchange(switched_on, on)) {}

Stepper::Switch::~Switch() { switched_on = was_on_; }

bool Stepper::is_on() { return switched_on && current != nullptr && current->connection_; }

const Bytecode* Stepper::decoded(py::handle code) {
  if (position_.code != nullptr && position_.code->code().is(code)) return position_.code;
  auto known = codes_.find(code.ptr());
  if (known == codes_.end()) {
    auto bytecode = observer_.watches(code) ? std::make_unique<const Bytecode>(code) : nullptr;
    known = codes_.emplace(code.ptr(), std::pair(borrow(code), std::move(bytecode))).first;
  }
  return known->second.second.get();
}

void Stepper::after(const Step& step, std::function<void(Step&)> then) {
  pending_.push_back({step.frame().raw, step.code().after(step.instruction()), std::move(then)});
}

void Stepper::show(const Frame& frame) {
  const Bytecode* code = decoded(frame.code);
  if (code == nullptr) return;
  const Instruction& instruction = code->at(frame.offset);
  if (instruction.offset != frame.offset) return;  // It was shown at its prefix.
  if (frame.raw == skipped_ && !instruction.starts) return;
  skipped_ = nullptr;
  const Switch off(false);
  Step step(frame, *code, instruction);

  // Those after this frame's belong to callees that raised.
  const auto waiting = std::ranges::find(pending_, frame.raw, &Pending::frame);
  if (waiting != pending_.end()) {
    const Pending pending = std::move(*waiting);
    pending_.erase(waiting, pending_.end());
    if (pending.expected == &instruction) pending.then(step);
  }
  position_ = {frame.raw, code, &instruction};
  Connection::keep_seat(step);
  observer_.before(step);
}

}  // namespace fxx
