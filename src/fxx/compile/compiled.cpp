#include "fxx/compile/compiled.h"

#include <pybind11/stl.h>

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "fxx/compile/engine.h"
#include "fxx/compile/support.h"
#include "fxx/objects/graph_object.h"
#include "fxx/record/recorder.h"

namespace fxx::compile {
namespace {

[[noreturn]] void raise_refusal(const std::string& text, py::handle traceback = {}) {
  static const py::handle error_type = support("CompileError");
  const py::object error = error_type(text);
  if (traceback) check(PyException_SetTraceback(error.ptr(), traceback.ptr()));
  PyErr_SetObject(error_type.ptr(), error.ptr());
  throw py::error_already_set();
}

py::object to_python(const Graph& graph) {
  py::object copy = new_graph();
  GraphObject::of(copy).copy_all(graph, nullptr);
  return copy;
}

py::list to_list(const Objects& objects) {
  py::list list;
  for (const py::object& object : objects) list.append(object);
  return list;
}

/// A backend may run the graph on its example inputs, which are the user's own tensors.
void hand_to_backend(Entry& entry, py::handle backend, Registers& registers) {
  // After such a call its inputs may no longer be examples of themselves.
  if (entry.footprint.irreversible) {
    entry.compiled = support("on_first_call")(backend, to_python(*entry.graph));
    return;
  }
  Undo undo;
  entry.save(undo, registers, entry.footprint.changes.size());
  const ModeStates modes;
  const auto restore = c10::make_scope_exit([&] {
    undo.restore();
    modes.restore();
  });
  entry.state.modes().restore();
  const Entry::Running running(entry, registers);
  entry.compiled = backend(to_python(*entry.graph), to_list(entry.graph_inputs(registers)));
}

/// Whether the same reads are sure to end in the same refusal.
bool is_lasting(Reason reason) {
  return reason != Reason::UnknownObject && reason != Reason::CaughtOperatorError &&
         reason != Reason::OutOfOrder;
}

}  // namespace

void Compiled::initialize(py::object function, py::object backend, bool fullgraph) {
  function_ = std::move(function);
  backend_ = std::move(backend);
  fullgraph_ = fullgraph;
  reset();
}

py::object Compiled::call(const py::args& args, const py::kwargs& kwargs) {
  if (!function_) throw py::type_error("this compiled function was never initialized");
  Call call(function_, items_of(args), kwargs.empty() ? py::object() : py::tuple(kwargs));
  for (const auto [name, value] : kwargs) call.values.push_back(borrow(value));

  // A capture, a trace or an export that is under way takes the function in.
  if (Engine::current() != nullptr || Stepper::is_on() || Recorder::listening() != nullptr)
    return call.run();
  if (Stepper::under_debugger()) return support("warn_of_debugger")(), call.run();
  if (const std::string_view observer = TorchState::observer(); !observer.empty())
    return decline(call, Refusal(Reason::ActiveMode, observer).what());

  const TorchState state;
  Registers registers = {function_};
  registers.append(call.values.begin(), call.values.end());
  for (size_t i = 0; i < entries_.size(); ++i) {
    const std::shared_ptr<const Entry> entry = entries_[i];
    if (entry->check(call.count(), call.keywords, state, registers)) continue;
    if (i > 0 && i < entries_.size()) std::swap(entries_[0], entries_[i]);
    py::object result = entry->run(registers);
    if (!result) return registers.clear(), call.run();
    ++hits_;
    return result;
  }

  if (!has_room()) {
    const std::string refusal = Refusal(Reason::CacheFull, std::to_string(kMaxCaptures)).what();
    if (!fullgraph_ && std::ranges::count(other_refusals_, refusal) == 0)
      support("warn_of_full_cache")(function_, refusal);
    return decline(call, refusal);
  }
  if (const std::shared_ptr<const Entry> latest = entries_.empty() ? nullptr : entries_.front()) {
    const std::optional<Entry::Miss> miss =
        latest->check(call.count(), call.keywords, state, registers);
    if (miss && recompiles_.size() < kMaxCaptures)
      recompiles_.push_back(latest->describe(*miss, registers));
  }
  registers.clear();
  return capture(call);
}

py::object Compiled::decline(const Call& call, const std::string& refusal) {
  if (fullgraph_) raise_refusal(refusal);
  if (std::ranges::count(other_refusals_, refusal) == 0) other_refusals_.push_back(refusal);
  return call.run();
}

bool Compiled::has_room() {
  if (captures_ >= kMaxCaptures)
    captures_ -= std::erase_if(entries_, [](const auto& entry) { return entry->guards.is_dead(); });
  return captures_ < kMaxCaptures;
}

py::object Compiled::capture(const Call& call) {
  static const py::handle abort = support("Abort");
  const auto entry = std::make_shared<Entry>(call.count(), call.keywords, call.values.size() + 1);
  const bool has_backend = !backend_.is_none();
  Undo undo;
  Registers registers;
  Engine engine(*entry, {fullgraph_, fullgraph_ || has_backend ? &undo : nullptr});
  // An error of fxx's own leaves everything as it was before the call.
  const auto take_back = [&] {
    engine.journal.roll_back();
    undo.restore();
    entry->state.modes().restore();
  };

  py::object result;
  py::object traceback;
  try {
    result = engine.capture(call, registers);
  } catch (const py::error_already_set& error) {
    if (!error.matches(abort)) throw;
    traceback = error.trace();
  }
  const std::optional<Refusal>& refusal = engine.refusal();
  if (refusal) {
    if (fullgraph_) take_back(), raise_refusal(refusal->what(), traceback);
    entry->refusal = refusal->what();
  } else if (entry->graph && has_backend) {
    try {
      hand_to_backend(*entry, backend_, registers);
    } catch (const py::error_already_set&) {
      take_back();
      throw;
    }
  } else if (entry->graph) {
    entry->executor.emplace(entry->graph);
  }

  if (captures_ >= kMaxCaptures) return result;  // Another thread took the last place.
  entry->number = ++captures_;
  if (!refusal || is_lasting(refusal->reason())) {
    entries_.insert(entries_.begin(), entry);
  } else if (std::ranges::count(other_refusals_, refusal->what()) == 0) {
    other_refusals_.emplace_back(refusal->what());
  }
  return result;
}

py::tuple Compiled::report() const {
  std::vector<std::shared_ptr<const Entry>> entries = entries_;
  std::ranges::sort(entries, {}, &Entry::number);
  py::list rows;
  for (const auto& entry : entries) {
    rows.append(py::make_tuple(entry->graph ? to_python(*entry->graph) : py::none(),
                               entry->guards.describe_all(), entry->refusal));
  }
  return py::make_tuple(rows, other_refusals_, recompiles_);
}

void Compiled::reset() {
  const auto dropped = std::exchange(entries_, {});  // Their destructors may run Python code.
  captures_ = 0;
  hits_ = 0;
  recompiles_.clear();
  other_refusals_.clear();
}

void Compiled::clear() {
  reset();
  std::exchange(function_, {});
  std::exchange(backend_, {});
}

void Compiled::for_each_compiled(const std::function<void(py::handle)>& f) const {
  for (const auto& entry : entries_) f(entry->compiled);
}

py::tuple call_opaque(size_t index, const py::tuple& tensors) {
  return Entry::Running::call_opaque(index, tensors);
}

}  // namespace fxx::compile
