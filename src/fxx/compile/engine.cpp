#include "fxx/compile/engine.h"

#include <c10/util/ScopeExit.h>

#include "fxx/compile/support.h"
#include "fxx/export/python_values.h"

namespace fxx::compile {
namespace {

thread_local Engine* running = nullptr;

/// An opaque call runs again each time, so it may do what the engine cannot follow.
bool matters_in_opaque_call(Reason reason) {
  return reason == Reason::OutOfOrder || reason == Reason::CannotUndo || reason == Reason::TooLong;
}

}  // namespace

Engine::Engine(Entry& entry, Options options)
    : entry(entry),
      tape(*graph, *this, options.undo),
      heap(entry.guards, tape),
      builder(heap, tape),
      journal(heap, builder, tape),
      access(heap, journal, tape),
      options_(options),
      outer_(std::exchange(running, this)) {}

Engine::~Engine() { running = outer_; }

Engine* Engine::current() { return running != nullptr && running->active_ ? running : nullptr; }

py::object Engine::capture(const Call& call, Registers& registers) {
  // Finalizers of unrelated garbage would pass for part of the program.
  pause_.emplace();
  py::object result;
  {
    Stepper stepper(*this);
    const Stepper::Switch off(false);
    stepper_ = &stepper;
    const auto done = c10::make_scope_exit([this] {
      stepper_ = nullptr;
      tape.close();
    });
    attempt([&] { adopt_arguments(call); });
    result = perform(call);
  }
  if (!refusal_) attempt([&] { finish(result, registers); });
  stop();
  return result;
}

void Engine::adopt_arguments(const Call& call) {
  static const py::handle name_arguments = support("name_arguments");
  const py::object keywords = call.keywords ? call.keywords : py::tuple();
  const py::tuple names = name_arguments(call.callee, call.count(), keywords);
  for (Reg reg = 0; reg <= call.values.size(); ++reg) entry.guards.label(reg, names[reg]);
  heap.adopt(call.callee, 0);
  for (Reg i = 0; i < call.values.size(); ++i) heap.adopt(call.values[i], i + 1);
}

void Engine::finish(py::object& result, Registers& registers) {
  const TorchState state;
  const std::string_view changed = entry.state.difference(state, /*modes=*/false);
  if (!changed.empty() || notes.autocast_nesting != 0)
    throw Refusal(Reason::GlobalState, changed.empty() ? "autocast" : changed);
  journal.flush(/*all=*/true);
  const size_t first_step_for_result = builder.epilogue().size();
  entry.result = builder.operand(result);
  tape.finish();

  entry.footprint = tape.footprint();
  if (entry.footprint.changes_modes || state.modes() != entry.state.modes())
    entry.final_modes = state.modes();
  for (const auto& [tensor, source] : tape.inputs())
    entry.inputs.push_back(source ? Operand::in(*source) : Operand::constant(to_python(tensor)));
  if (graph->node_count() > 1) entry.graph = graph;
  entry.epilogue = std::move(builder.epilogue());
  heap.fill(registers);
  builder.fill(registers);
  const auto is_write = [](const Footprint::Change& change) { return change.index() == 0; };
  if (std::ranges::any_of(entry.footprint.changes, is_write))
    entry.aliasing = entry.find_aliasing(registers);
  if (builder.used_stand_in()) {
    entry.epilogue.run(registers, builder.results(), first_step_for_result);
    result = borrow(entry.result.get(registers, builder.results()));
  }
}

bool Engine::attempt(c10::function_ref<void()> analysis) {
  if (!active_) return end_if_refused(), false;
  try {
    analysis();
    return true;
  } catch (const Refusal& refusal) {
    refuse(refusal.reason(), refusal.subject());
  } catch (...) {
    const py::error_already_set error = as_python_error(std::current_exception());
    if (!error.matches(PyExc_Exception)) throw error;
    refuse(Reason::UnknownInstruction, c10::str("this, because of ", as_type(error.type())->tp_name,
                                                ": ", std::string(py::str(error.value()))));
  }
  return false;
}

void Engine::refuse(Reason reason, std::string_view subject) {
  if (heap.phase() == Phase::Program || matters_in_opaque_call(reason)) give_up(reason, subject);
  end_if_refused();
}

void Engine::give_up(Reason reason, std::string_view subject) {
  const py::gil_scoped_acquire gil;
  const Stepper::Switch off(false);
  if (!active_) return;
  if (!refusal_) {
    Origin origin;
    for (const Frame& frame : frames()) {
      auto code = describe_code(borrow(frame.code), author_of(frame.code) == Author::User);
      origin.site =
          std::make_shared<CallSite>(CallSite{origin.site, std::move(code), frame.offset});
    }
    refusal_.emplace(reason, subject, origin);
  }
  // If nothing catches the operator's error, the user should get that, and not this refusal.
  if (options_.fullgraph && reason == Reason::CaughtOperatorError) return;
  tape.stop();
  active_ = false;
  must_end_ = options_.fullgraph;
  if (!must_end_) stop();
}

void Engine::stop() {
  active_ = false;
  pause_.reset();
  if (stepper_ != nullptr) stepper_->stop();
}

void Engine::end_if_refused() {
  static const py::handle abort = support("Abort");
  if (!std::exchange(must_end_, false)) return;
  stop();
  PyErr_SetNone(abort.ptr());
  throw py::error_already_set();
}

py::object Engine::run(const Call& call) {
  py::object result;
  {
    const Stepper::Switch on(true);
    result = call.run();
  }
  attempt([&] {
    if (heap.phase() == Phase::Repeated) return;
    access.deliver(result);
    heap.note_if_fresh(result);
  });
  return result;
}

py::object Engine::run_in(Phase phase, Tape::Attention attention, const Call& call) {
  try {
    const auto resume = c10::make_scope_exit(
        [this, outer = heap.enter_phase(phase), before = tape.attend(attention)] {
          heap.enter_phase(outer);
          tape.attend(before);
        });
    return run(call);
  } catch (const py::error_already_set&) {
    if (heap.phase() == Phase::Program)
      give_up(Reason::CaughtOperatorError, std::string(py::str(support("describe")(call.callee))));
    throw;
  }
}

void Engine::run_operator(bool foreign, c10::function_ref<void()> run) {
  // ATen's own operators run Python only for the hooks of saved tensors.
  const Stepper::Switch watching(foreign && Stepper::is_on());
  const Phase inside = foreign && heap.phase() == Phase::Program ? Phase::Opaque : heap.phase();
  const auto resume =
      c10::make_scope_exit([this, outer = heap.enter_phase(inside)] { heap.enter_phase(outer); });
  run();
}

std::vector<Frame> Engine::frames() const {
  std::vector<Frame> frames;
  frames_below(base_, frames);
  return frames;
}

bool Engine::is_called_from(py::handle codes) const {
  const Frame caller = Frame::current();
  return caller.raw != base_.raw && std::ranges::count(items_of(codes), caller.code.ptr()) > 0;
}

Engine::Author Engine::author_of(py::handle code) {
  static const py::handle author = support("author_of");
  const auto [known, is_new] = authors_.emplace(code.ptr(), Author::User);
  if (is_new) known->second = static_cast<Author>(author(code).cast<int>());
  return known->second;
}

}  // namespace fxx::compile
