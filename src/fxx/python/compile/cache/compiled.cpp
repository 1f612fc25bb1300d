// What stands behind a compiled function or module.
//
// A call is a chain of segments. Each comes from the cache or is captured, and ends in the result
// or at a break. There its frames are resumed, run that one instruction for real, and are frozen
// again as the inputs of the next segment.
#include <pybind11/stl.h>

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include "fxx/passes/redundancy.h"
#include "fxx/python/compile/compile.h"
#include "fxx/python/compile/engine/engine.h"
#include "fxx/python/compile/rules/support.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/cpython/native_type.h"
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
  const FunctionStateGuard unseen(entry.disabled_functions);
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
void make_executable(CacheEntry& entry, Engine& engine, bool grad_mode,
                     Executable::Kernels kernels) {
  Guarded guarded{.grad_mode = grad_mode,
                  .last_fallible = entry.mutations.last_fallible,
                  .overridden = engine.recorder.overridden()};
  // Such a call may have left its inputs other than the guards find them.
  const bool unsure = entry.mutations.irreversible || !entry.opaque_calls.empty();
  for (size_t i = 0; i < entry.inputs.size(); ++i) {
    const at::Tensor& tensor = engine.recorder.inputs()[i].tensor;
    guarded.inputs.push_back(
        {.requires_grad = unsure || (tensor.defined() && tensor.requires_grad()),
         .varies = unsure || entry.varying_inputs[i].has_value()});
  }
  remove_redundant_calls(engine.recorder.graph(), guarded);
  Program program = Program::of(entry.graph);
  program.sized_by_data = engine.recorder.sized_by_data();
  program.overridden = engine.recorder.overridden();
  program.training = grad_mode && std::ranges::any_of(engine.recorder.inputs(), [](auto& input) {
                       return input.tensor.defined() && input.tensor.requires_grad();
                     });
  entry.executable.emplace(program, kernels);
}

/// Whether the same reads are sure to end in the same refusal.
bool is_lasting(Reason reason) {
  return reason != Reason::UnknownObject && reason != Reason::CaughtOperatorError &&
         reason != Reason::OutOfOrder;
}

struct Options {
  /// It takes an `fxx.Graph`, example inputs, and the dimensions that vary in each. It is None for
  /// fxx's own runtime.
  py::object backend;
  Executable::Kernels kernels = Executable::Kernels::Eager;
  bool fullgraph = false;
  std::optional<bool> dynamic;
  std::optional<size_t> capture_limit;
  std::string name;  ///< For the logs.
  bool is_subgraph = false;
};

/// What `torch.compiler.set_stance` has asked for.
bool has_stance(const char* name) {
  static const std::array kNames = {interned("torch._dynamo.eval_frame"), interned("_stance"),
                                    interned("stance")};
  const py::handle module = dict_entry(PyImport_GetModuleDict(), kNames[0]);
  const py::handle stance = module ? own_attribute(module, kNames[1]) : py::handle();
  const py::object text = stance ? py::object(stance.attr(kNames[2])) : py::object();
  return text && PyUnicode_CheckExact(text.ptr()) && text_of(text) == name;
}

/// One call of a compiled function.
class Run {
 public:
  Run(Call& call, const Options& options, std::shared_ptr<Cache> cache)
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
    if (has_stance("eager_on_recompile")) return Next::Eagerly;
    if (has_stance("fail_on_recompile")) {
      if (options_.is_subgraph)
        return Next::Eagerly;  // The user's warm-up may not have reached it.
      raise_refusal(Refusal(Reason::Stance, failed_guard(state).value_or("it is new")).what());
    }
    if (!cache_->has_room_for(at_.place)) {
      const Refusal full(Reason::CacheFull, std::to_string(cache_->capture_limit));
      if (!options_.fullgraph && cache_->note_eager_run(full.what()))
        hooks().warn_of_full_cache(call_.callee, full.what());
      return decline(full);
    }
    if (const std::optional<std::string> guard = failed_guard(state)) {
      cache_->note_recapture(*guard);
      hooks().log_recompile(options_.name, *guard);
    }
    return std::nullopt;
  }

  /// That of the entry which was used last.
  std::optional<std::string> failed_guard(const TorchState& state) {
    const auto& entries = cache_->site_at(at_.place).entries;
    const std::shared_ptr<const CacheEntry> latest = entries.empty() ? nullptr : entries.front();
    const auto miss =
        latest ? latest->check(positional(), keywords(), state, at_.slots) : std::nullopt;
    return miss ? std::optional(latest->describe(*miss, at_.slots)) : std::nullopt;
  }

  Next decline(const Refusal& refusal) {
    if (options_.fullgraph) raise_refusal(refusal.what());
    if (cache_->note_eager_run(refusal.what())) hooks().log_break(options_.name, refusal.what());
    return Next::Eagerly;
  }

  Next capture() {
    const py::handle abort = hooks().Abort;
    const auto entry =
        std::make_shared<CacheEntry>(positional(), borrow(keywords()), at_.slots.size());
    const bool has_backend = !options_.backend.is_none() && entry->state.suits_backends();
    const bool grad_mode = c10::GradMode::is_enabled();
    Undo undo;
    Registers registers;
    Engine engine(*entry, *cache_,
                  {.fullgraph = options_.fullgraph,
                   .undo = options_.fullgraph || has_backend ? &undo : nullptr,
                   .speculates_on_data = options_.fullgraph ||
                                         cache_->site_at(at_.place).captures < Site::kMaxGuesses,
                   .kernels = options_.kernels,
                   .is_subgraph = options_.is_subgraph});
    // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the call may change it.
    const TorchFunctionTLS overrides = TorchFunctionTLS::get_state();
    const auto restore_modes = [&] {
      TorchFunctionTLS::set_state(overrides);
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
    const bool is_passing = refusal && passes(refusal->reason());
    if (refusal && options_.fullgraph && !is_passing) {
      take_back();
      raise_refusal(refusal->what(), traceback);
    }
    try {
      if (entry->graph && has_backend) hand_to_backend(*entry, options_.backend, registers);
    } catch (const py::error_already_set&) {
      take_back();
      return raise_in_frames();
    }
    if (entry->graph && !has_backend) make_executable(*entry, engine, grad_mode, options_.kernels);
    if (entry->mutations.writes() || entry->uses_offsets)
      entry->aliasing = entry->find_aliasing(registers);
    if (!is_passing) keep(entry, engine);
    at_ = std::move(end);
    try {
      if (entry->break_cause) hooks().log_break(options_.name, *entry->break_cause);
      if (refusal && !is_passing) hooks().log_break(options_.name, refusal->what());
    } catch (const py::error_already_set&) {
      return raise_in_frames();
    }
    return at_.place == nullptr || engine.stands_at_break() ? after(*entry) : Next::Segment;
  }

  void keep(const std::shared_ptr<CacheEntry>& entry, const Engine& engine) {
    Site& site = cache_->site_at(at_.place);
    if (site.captures >= cache_->capture_limit) return;  // Another thread took the last place.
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
  const Options& options_;
  std::shared_ptr<Cache> cache_;
  /// Before the first segment, its slots are the callee and the arguments.
  Continuation at_;
  std::optional<py::error_already_set> error_;
  bool is_all_cached_ = true;
};

struct Compiled {
  py::object call(const py::args& args, const py::kwargs& kwargs) const;

  void reset() {
    // The destructors of entries may run Python code.
    const auto dropped =
        std::exchange(cache, std::make_shared<Cache>(options.dynamic, options.capture_limit));
  }

  template <class F>
  void references(const F& f) const {
    f(function);
    f(options.backend);
    if (cache) cache->for_each_compiled(f);
  }
  void clear() {
    reset();
    std::exchange(function, {});
    std::exchange(options.backend, py::none());
  }

  py::object function;
  Options options;
  std::shared_ptr<Cache> cache;  ///< A call keeps its own reference, since `reset` may come.
};

py::object Compiled::call(const py::args& args, const py::kwargs& kwargs) const {
  if (!function) throw py::type_error("this compiled function was never initialized");
  Call call(function, items_of(args), kwargs.empty() ? py::object() : py::tuple(kwargs));
  for (const auto [name, value] : kwargs) call.values.push_back(borrow(value));

  // A capture, a trace or an export that is under way takes the function in.
  if (RuleContext::current() != nullptr || Stepper::is_on() || Recorder::listening() != nullptr ||
      has_stance("force_eager"))
    return call.run();
  if (Stepper::under_debugger()) {
    hooks().warn_of_debugger();
    return call.run();
  }
  // Inside `torch.compile`, Dynamo would capture the frames that the engine runs.
  py::object callback;
  if (_PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) != _PyEval_EvalFrameDefault)
    callback = hooks().set_eval_frame(py::none());
  const auto resume = c10::make_scope_exit([&] {
    if (callback) Py_XDECREF(PyObject_CallOneArg(hooks().set_eval_frame.ptr(), callback.ptr()));
  });
  return Run(call, options, cache).finish();
}

}  // namespace

py::handle define_compiled() {
  using Type = NativeType<Compiled>;
  const py::handle type = Type::define("fxx._C.Compiled", "A function and its captured calls.");
  Members(type)
      .method(
          "__init__",
          [](py::handle self, py::object function, py::object backend, Executable::Kernels kernels,
             bool fullgraph, std::optional<bool> dynamic, std::optional<size_t> capture_limit,
             std::string name, bool is_subgraph) {
            Compiled& compiled = Type::of(self);
            compiled.function = std::move(function);
            compiled.options = {std::move(backend), kernels,         fullgraph,  dynamic,
                                capture_limit,      std::move(name), is_subgraph};
            compiled.reset();
          },
          py::arg("function"), py::arg("backend"), py::arg("kernels"), py::kw_only(),
          py::arg("fullgraph") = false, py::arg("dynamic") = py::none(),
          py::arg("capture_limit") = py::none(), py::arg("name"), py::arg("is_subgraph") = false)
      .method("__call__",
              [](py::handle self, const py::args& args, const py::kwargs& kwargs) {
                return Type::of(self).call(args, kwargs);
              })
      .method("_report",
              [](py::handle self) {
                const auto& cache = Type::of(self).cache;
                return cache ? cache->report() : Cache({}).report();
              })
      .method("_hits",
              [](py::handle self) { return Type::of(self).cache ? Type::of(self).cache->hits : 0; })
      .method("_reset", [](py::handle self) { Type::of(self).reset(); });
  return type;
}

}  // namespace fxx::compile
