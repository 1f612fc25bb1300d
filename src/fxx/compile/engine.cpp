#include "fxx/compile/engine.h"

#include <c10/util/ScopeExit.h>

#include "fxx/compile/boxes.h"
#include "fxx/compile/support.h"
#include "fxx/compile/turn.h"
#include "fxx/cpython/thawed.h"
#include "fxx/export/python_values.h"

namespace fxx::compile {
namespace {

thread_local Engine* current_engine = nullptr;

}  // namespace

Engine::Engine(Entry& entry, Cache& cache, Options options)
    : entry(entry),
      tape(*graph, *this, options.undo),
      numbers(entry.guards, tape),
      heap(entry.guards, tape, numbers, cache.profile),
      builder(heap, tape),
      journal(heap, builder, tape),
      access(heap, journal, tape),
      segmenter(cache.places, heap, journal),
      cache_(cache),
      options_(options),
      outer_(std::exchange(current_engine, this)) {}

Engine::~Engine() { current_engine = outer_; }

Engine* Engine::current() {
  return current_engine != nullptr && current_engine->is_recording() ? current_engine : nullptr;
}

Continuation Engine::capture(Call call, Registers& registers) {
  return watch(registers, [&] {
    attempt([&] { adopt_arguments(call); });
    is_direct_ = true;
    return perform(std::move(call));
  });
}

Continuation Engine::capture(const Continuation& start, Registers& registers) {
  return watch(registers, [&] {
    Thawed frames(cache_.places, start);
    segmenter.begin_at(start);
    attempt([&] { began_with_handlers_ = has_handlers(start); });
    for (; !frames.is_done(); segmenter.leave()) {
      attempt([&] { segmenter.enter(frames.innermost()); });
      const Stepper::Switch on(true);
      frames.finish_frame();
      if (stage_ == Stage::Unwinding) return py::object();
    }
    return frames.take_result();
  });
}

Continuation Engine::watch(Registers& registers, c10::function_ref<py::object()> program) {
  // Finalizers of unrelated garbage would pass for part of the program.
  pause_.emplace();
  const Turn turn;
  const auto untrack = c10::make_scope_exit([this] {
    heap.untrack_numbers();
    builder.untrack_numbers();
  });
  Continuation end;
  try {
    Stepper stepper(*this);
    const Stepper::Switch off(false);
    stepper_ = &stepper;
    const auto done = c10::make_scope_exit([this] {
      stepper_ = nullptr;
      tape.close();
    });
    end.slots.push_back(program());
  } catch (const py::error_already_set&) {
    if (stage_ != Stage::Unwinding) throw;
  }
  has_dropped_frames_ = stage_ == Stage::Unwinding;
  segmenter.forget_operands();
  if (has_dropped_frames_) end = std::move(rest_);
  if (!refusal_) {
    stage_ = Stage::Recording;
    if (!attempt([&] { finish(end, registers); })) {
      for (const auto& [object, place] : doubtful_) {
        if (Py_REFCNT(object.ptr()) > 1) late_breaks_.push_back(place);
      }
    }
  }
  stop();
  entry.guards.seal();
  for (py::object& slot : end.slots) slot = borrow(numbers.original(slot));
  return end;
}

void Engine::adopt_arguments(Call& call) {
  static const py::handle name_arguments = support("name_arguments");
  const py::object keywords = call.keywords ? call.keywords : py::tuple();
  const py::tuple names = name_arguments(call.callee, call.count(), keywords);
  for (Reg reg = 0; reg <= call.values.size(); ++reg) {
    const Path path = Path().child(py::hash(names[reg]));
    entry.guards.name(reg, {path.hash, reg == 0 ? Path::Root::State : Path::Root::Argument},
                      names[reg]);
  }
  heap.adopt(call.callee, 0);
  for (Reg i = 0; i < call.values.size(); ++i) call.values[i] = heap.take(call.values[i], i + 1);
}

void Engine::finish(Continuation& end, Registers& registers) {
  const TorchState state;
  if (const std::string_view changed = entry.state.difference(state, /*modes=*/false);
      !changed.empty()) {
    throw Refusal(Reason::GlobalState, changed);
  }
  journal.flush(/*all=*/true);
  const size_t first_step_for_result = builder.epilogue().size();
  if (end.place != nullptr) builder.allow_iterators();
  for (Reg slot = 0; slot < end.slots.size(); ++slot) {
    const bool is_handed_on = end.place != nullptr && segmenter.is_handed_on(slot);
    entry.results.push_back(is_handed_on ? Operand::in(slot) : builder.operand(end.slots[slot]));
  }
  const size_t end_of_result = builder.epilogue().size();
  builder.allow_iterators();
  builder.catch_up(/*all=*/true);
  tape.finish();

  entry.exit = end.place;
  entry.footprint = tape.footprint();
  if (entry.footprint.changes_modes || !entry.state.difference(state).empty())
    entry.final_state = state;
  for (const auto& [tensor, source] : tape.inputs()) {
    entry.inputs.push_back(source ? Operand::in(*source) : Operand::constant(to_python(tensor)));
    entry.varying_inputs.push_back(tensor.defined() ? numbers.varying_sizes(tensor) : 0);
  }
  if (graph->node_count() > 1) entry.graph = graph;
  entry.epilogue = std::move(builder.epilogue());
  entry.early_writes = std::move(journal.early_writes());
  heap.note_updates();
  heap.fill(registers);
  numbers.fill(registers);
  builder.fill(registers);
  if (builder.used_stand_in() && end.place == nullptr) {
    entry.epilogue.run(registers, builder.results(), first_step_for_result, end_of_result);
    end.slots[0] = borrow(entry.results[0].get(registers, builder.results()));
  }
}

py::object Engine::run(const Call& call) {
  note_progress();
  py::object result;
  {
    const auto done = c10::make_scope_exit([this] { note_progress(); });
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
    const auto resume =
        c10::make_scope_exit([this, outer = heap.enter_phase(phase)] { heap.enter_phase(outer); });
    const Tape::Attending attending(tape, attention);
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

std::optional<Tape::Number> Engine::unbox(const c10::IValue& value) {
  Term* term = term_in_box(value);
  if (term == nullptr) return std::nullopt;
  const py::gil_scoped_acquire gil;
  Tape::Number number{nullptr, to_ivalue(term->value).toScalar(),
                      term->source == Term::Source::Data};
  attempt_within_call([&] { number.node = numbers.node_of(*term); });
  return number;
}

bool Engine::is_sized_by_data(const Operator& op) const {
  const py::gil_scoped_acquire gil;
  return cache_.profile.sized_by_data.count(&op) > 0;
}

void Engine::fix_sizes() {
  const py::gil_scoped_acquire gil;
  numbers.pin_inputs();
}

void Engine::substitute(Step& step, int depth, py::object deputy) {
  segmenter.save_operand(step, depth);
  step.put(depth, std::move(deputy));
  is_substituted_ = true;
}

void Engine::replace_result(const Step& step, py::object result) {
  stepper_->after(step, [result = std::move(result)](Step& next) { next.put(0, result); });
}

bool Engine::is_called_from(py::handle codes) const {
  const Frame caller = Frame::current();
  return !segmenter.is_base(caller) && std::ranges::count(items_of(codes), caller.code.ptr()) > 0;
}

bool Engine::is_called_by_user() {
  const Frame caller = Frame::current();
  return caller.raw == nullptr || author_of(caller.code) == Author::User;
}

Author Engine::author_of(py::handle code) {
  if (const auto known = authors_.find(code.ptr()); known != authors_.end()) return known->second;
  return authors_[code.ptr()] = find_author(code);
}

}  // namespace fxx::compile
