#include "fxx/python/compile/cache/compiled.h"

#include <pybind11/stl.h>

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include "fxx/passes/redundancy.h"
#include "fxx/python/compile/engine/engine.h"
#include "fxx/python/compile/rules/support.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/cpython/resumed_frames.h"
#include "fxx/record/recorder.h"

namespace fxx::compile {
namespace {

bool addresses_memory(const Node& node) {
  const Operator* op = operator_of(node);
  return op != nullptr && op->path().starts_with("aten.as_strided");
}

/// A backend may run the graph on its example inputs, which are the user's own tensors.
void hand_to_backend(CacheEntry& entry, py::handle backend, Registers& registers) {
  const py::object graph = graph_object(*entry.graph);
  entry.settings.emplace();
  for (const Node& node : entry.graph->nodes()) entry.uses_offsets |= addresses_memory(node);
  // After such a call its inputs may no longer be examples of themselves.
  if (entry.mutations.irreversible) {
    entry.compiled = hooks().on_first_call(backend, graph, entry.varying_inputs);
    return;
  }
  Undo undo;
  entry.save(undo, registers, entry.mutations.changes.size());
  const TorchState state;
  const auto restore = c10::make_scope_exit([&] {
    undo.restore();
    state.restore_modes();
  });
  entry.state.restore_modes();
  const CacheEntry::Running running(entry, registers);
  entry.compiled = backend(graph, entry.graph_inputs(registers), entry.varying_inputs);
}

/// Nodes keep their ids, by which a failed run is taken back.
void make_executable(CacheEntry& entry, Engine& engine, bool grad_mode) {
  Guarded guarded{.grad_mode = grad_mode, .last_fallible = entry.mutations.last_fallible};
  // Such a call may have left its inputs other than the guards find them.
  const bool unsure = entry.mutations.irreversible || !entry.opaque_calls.empty();
  for (size_t i = 0; i < entry.inputs.size(); ++i) {
    const at::Tensor& tensor = engine.recorder.inputs()[i].tensor;
    guarded.inputs.push_back(
        {.requires_grad = unsure || (tensor.defined() && tensor.requires_grad()),
         .varies = unsure || entry.varying_inputs[i].has_value()});
  }
  remove_redundant_calls(engine.recorder.graph(), guarded);
  entry.executable.emplace(Program::of(entry.graph));
}

/// Whether the same reads are sure to end in the same refusal.
bool is_lasting(Reason reason) {
  return reason != Reason::UnknownObject && reason != Reason::CaughtOperatorError &&
         reason != Reason::OutOfOrder;
}

/// Inside `torch.compile`, Dynamo would capture the frames that the engine runs.
class DynamoPause {
 public:
  DynamoPause() {
    if (_PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) == _PyEval_EvalFrameDefault)
      return;
    const py::handle set_callback = hooks().set_eval_frame;
    set_callback_ = set_callback;
    callback_ = set_callback(py::none());
  }
  DynamoPause(const DynamoPause&) = delete;
  DynamoPause& operator=(const DynamoPause&) = delete;
  ~DynamoPause() {
    if (callback_) Py_XDECREF(PyObject_CallOneArg(set_callback_.ptr(), callback_.ptr()));
  }

 private:
  py::handle set_callback_;
  py::object callback_;
};

/// One call of a compiled function.
class Run {
 public:
  Run(Call& call, const Compiled::Options& options, std::shared_ptr<Cache> cache)
      : call_(call), options_(options), cache_(std::move(cache)) {}

  py::object finish() {
    at_.slots.push_back(call_.callee);
    at_.slots.append(call_.values.begin(), call_.values.end());
    Next next = run_segment();
    if (next == Next::Eagerly && at_.place == nullptr) {
      at_.slots.clear();
      return call_.run();
    }
    while (next != Next::Return && run_frames(next)) next = run_segment();
    if (is_all_cached_) ++cache_->hits;
    return std::move(at_.slots.front());
  }

 private:
  /// What is to be done with the frames. After `Return`, the only slot has the result.
  enum class Next : uint8_t { Return, Break, Abandon, Segment, Eagerly, Raise };

  Next after(const CacheEntry& entry) const {
    return at_.place == nullptr ? Next::Return : entry.abandons_frame ? Next::Abandon : Next::Break;
  }

  /// Takes the frames to where a segment can begin, and says whether any are left.
  bool run_frames(Next next) {
    ResumedFrames frames(cache_->places, at_);
    at_.slots.clear();
    if (next == Next::Break) frames.step();
    if (next == Next::Eagerly || next == Next::Abandon) frames.finish_frame();
    if (const auto error = std::exchange(error_, {})) frames.raise(*error);
    frames.settle();
    if (!is_all_cached_) TorchState::drop_stray_key();
    at_ = frames.is_done() ? Continuation{nullptr, {frames.take_result()}} : frames.freeze();
    return at_.place != nullptr;
  }

  Next run_segment() {
    const size_t given = at_.slots.size();
    std::optional<Next> next;
    try {
      next = run_from_cache();
    } catch (...) {
      next = raise_in_frames();
    }
    if (next == Next::Return || next == Next::Break || next == Next::Abandon) return *next;
    is_all_cached_ = false;
    at_.slots.resize(given);
    return next ? *next : capture();
  }

  /// The program's frames must hear of an error of ours, if only for their `finally` blocks.
  Next raise_in_frames() {
    if (at_.place == nullptr) throw;
    error_ = as_python_error(std::current_exception());
    return Next::Raise;
  }

  size_t positional() const { return at_.place == nullptr ? call_.count() : 0; }
  py::handle keywords() const { return at_.place == nullptr ? call_.keywords : py::handle(); }

  /// Nothing if the segment should be captured.
  std::optional<Next> run_from_cache() {
    if (const std::string_view observer = TorchState::observer(); !observer.empty())
      return decline(Refusal(Reason::ActiveMode, observer));
    const TorchState state;
    auto& entries = cache_->site_at(at_.place).entries;
    bool fills_cache = false;
    for (size_t i = 0; i < entries.size(); ++i) {
      const std::shared_ptr<const CacheEntry> entry = entries[i];
      if (const auto miss = entry->check(positional(), keywords(), state, at_.slots)) {
        fills_cache |= miss->guard && entry->guards.is_cache_miss(*miss->guard);
        continue;
      }
      const CacheEntry::Outcome outcome = entry->run(at_);
      if (outcome == CacheEntry::Outcome::FailedSpeculation) continue;
      if (i > 0 && i < entries.size()) std::swap(entries[0], entries[i]);
      if (entry->misjudged != nullptr) cache_->profile.sized_by_data.insert(entry->misjudged);
      if (outcome == CacheEntry::Outcome::Eagerly) return Next::Eagerly;
      return after(*entry);
    }

    if (fills_cache) return Next::Eagerly;  // The entry will serve again after that.
    if (Stepper::under_debugger()) {
      hooks().warn_of_debugger();
      return Next::Eagerly;
    }
    if (!cache_->has_room_for(at_.place)) {
      const Refusal full(Reason::CacheFull, std::to_string(Site::kMaxCaptures));
      if (!options_.fullgraph && cache_->note_eager_run(full.what()))
        hooks().warn_of_full_cache(call_.callee, full.what());
      return decline(full);
    }
    if (const std::shared_ptr<const CacheEntry> latest =
            entries.empty() ? nullptr : entries.front()) {
      if (const auto miss = latest->check(positional(), keywords(), state, at_.slots))
        cache_->note_recapture(latest->describe(*miss, at_.slots));
    }
    return std::nullopt;
  }

  Next decline(const Refusal& refusal) {
    if (options_.fullgraph) raise_refusal(refusal.what());
    cache_->note_eager_run(refusal.what());
    return Next::Eagerly;
  }

  Next capture() {
    const py::handle abort = hooks().Abort;
    const auto entry =
        std::make_shared<CacheEntry>(positional(), borrow(keywords()), at_.slots.size());
    // Backends drop tangents.
    const bool has_backend = !options_.backend.is_none() && !TorchState::has_dual_level();
    const bool grad_mode = c10::GradMode::is_enabled();
    Undo undo;
    Registers registers;
    Engine engine(*entry, *cache_,
                  {.fullgraph = options_.fullgraph,
                   .undo = options_.fullgraph || has_backend ? &undo : nullptr,
                   .speculates_on_data = options_.fullgraph ||
                                         cache_->site_at(at_.place).captures < Site::kMaxGuesses});
    const auto restore_modes = [&] {
      entry->state.restore_modes();
      TorchState::nest_autocast(-engine.notes.autocast_nesting);
    };
    // An error of fxx's own leaves everything as it was before the segment.
    const auto take_back = [&] {
      engine.side_effects.roll_back();
      undo.restore();
      restore_modes();
    };

    Continuation end;
    py::object traceback;
    try {
      end =
          at_.place == nullptr ? engine.capture(call_, registers) : engine.capture(at_, registers);
    } catch (const py::error_already_set& error) {
      if (engine.has_dropped_frames()) {
        restore_modes();
        return raise_in_frames();
      }
      if (!options_.fullgraph || !error.matches(abort)) throw;
      traceback = error.trace();
    }
    const std::optional<Refusal>& refusal = engine.refusal();
    const bool is_contended = refusal && refusal->reason() == Reason::Contended;
    if (refusal && options_.fullgraph && !is_contended) {
      take_back();
      raise_refusal(refusal->what(), traceback);
    }
    try {
      if (entry->graph && has_backend) hand_to_backend(*entry, options_.backend, registers);
    } catch (const py::error_already_set&) {
      take_back();
      return raise_in_frames();
    }
    if (entry->graph && !has_backend) make_executable(*entry, engine, grad_mode);
    if (entry->mutations.writes() || entry->uses_offsets)
      entry->aliasing = entry->find_aliasing(registers);
    if (!is_contended) keep(entry, engine);
    at_ = std::move(end);
    return at_.place == nullptr || engine.stands_at_break() ? after(*entry) : Next::Segment;
  }

  void keep(const std::shared_ptr<CacheEntry>& entry, const Engine& engine) {
    Site& site = cache_->site_at(at_.place);
    if (site.captures >= Site::kMaxCaptures) return;  // Another thread took the last place.
    ++site.captures;
    const std::optional<Refusal>& refusal = engine.refusal();
    if (!refusal) return cache_->add(at_.place, entry);
    bool will_differ = false;
    for (const ResumePoint* place : engine.late_breaks())
      will_differ |= cache_->add(LateBreak{place, *refusal});
    if (will_differ) return;
    entry->refusal = refusal->what();
    if (is_lasting(refusal->reason())) {
      cache_->add(at_.place, entry);
    } else {
      cache_->note_eager_run(refusal->what());
    }
  }

  Call& call_;
  const Compiled::Options& options_;
  std::shared_ptr<Cache> cache_;
  /// Before the first segment, its slots are the callee and the arguments.
  Continuation at_;
  std::optional<py::error_already_set> error_;
  bool is_all_cached_ = true;
};

}  // namespace

void Compiled::initialize(py::object function, Options options) {
  function_ = std::move(function);
  options_ = std::move(options);
  reset();
}

py::object Compiled::call(const py::args& args, const py::kwargs& kwargs) {
  if (!function_) throw py::type_error("this compiled function was never initialized");
  Call call(function_, items_of(args), kwargs.empty() ? py::object() : py::tuple(kwargs));
  for (const auto [name, value] : kwargs) call.values.push_back(borrow(value));

  // A capture, a trace or an export that is under way takes the function in.
  if (RuleContext::current() != nullptr || Stepper::is_on() || Recorder::listening() != nullptr)
    return call.run();
  if (Stepper::under_debugger()) {
    hooks().warn_of_debugger();
    return call.run();
  }
  const DynamoPause pause;
  return Run(call, options_, cache_).finish();
}

py::tuple Compiled::report() const { return cache_ ? cache_->report() : Cache({}).report(); }

size_t Compiled::hits() const { return cache_ ? cache_->hits : 0; }

void Compiled::reset() {
  // The destructors of entries may run Python code.
  const auto dropped = std::exchange(cache_, std::make_shared<Cache>(options_.dynamic));
}

void Compiled::clear() {
  reset();
  std::exchange(function_, {});
  std::exchange(options_.backend, py::none());
}

void Compiled::for_each_compiled(const std::function<void(py::handle)>& f) const {
  if (cache_) cache_->for_each_compiled(f);
}

py::tuple call_opaque(size_t index, const py::tuple& values) {
  return CacheEntry::Running::call_opaque(index, values);
}

}  // namespace fxx::compile
