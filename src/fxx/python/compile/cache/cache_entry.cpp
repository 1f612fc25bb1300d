#include "fxx/python/compile/cache/cache_entry.h"

#include <ATen/SavedTensorHooks.h>
#include <c10/util/overloaded.h>
#include <torch/csrc/Exceptions.h>

#include "fxx/ir/refusal.h"
#include "fxx/python/compile/compile.h"
#include "fxx/python/compile/rules/support.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/cpython/frames.h"
#include "fxx/record/operators.h"
#include "fxx/runtime/region_plans.h"

namespace fxx::compile {
namespace {

constexpr std::string_view kSignature = "the number or the names of the arguments";
constexpr std::string_view kAliasing = "which inputs share their memory";
constexpr std::string_view kSpeculation = "the outcome of a decision on a size";
constexpr std::string_view kResultSize = "the size of a custom operator's result";

thread_local CacheEntry::Running* running = nullptr;

/// The custom operator whose result a node checks, if it does.
const Operator* operator_checked_by(const Graph& graph, uint32_t node_id) {
  static const Operator& check = Operator::named("aten::_assert_tensor_metadata");
  for (const Node& node : graph.nodes()) {
    if (node.id() != node_id || operator_of(node) != &check) continue;
    const Node* source = node.args()[0].node();
    while (builtin_of(*source) == Builtin::GetItem) source = source->args()[0].node();
    const Operator* op = operator_of(*source);
    return op != nullptr && !op->path().starts_with("aten.") ? op : nullptr;
  }
  return nullptr;
}

/// An interrupt must not start the call again. Nor must the exception by which checkpointing ends
/// its recomputation, or any other from a hook that has already seen some of the tensors.
bool may_run_again(const py::error_already_set& error) {
  const bool from_hook = at::SavedTensorDefaultHooks::get_hooks().has_value() &&
                         is_python_class(as_type(error.type())) &&
                         !error.matches(PyExc_RuntimeError);
  return error.matches(PyExc_Exception) && !from_hook;
}

void run_with_gil(c10::function_ref<void()> work) {
  torch::PyWarningHandler warnings;
  try {
    work();
  } catch (...) {
    warnings.set_in_exception();
    throw;
  }
}

/// A backend that traces takes the base of views that overlap, and makes them again from it.
void add_base(const at::Tensor& tensor, std::vector<int64_t>& pattern) {
  pattern.push_back(static_cast<int64_t>(tensor.storage().nbytes()));
  if (!tensor.is_view()) return pattern.push_back(-1);
  const at::TensorBase& base = tensor._base();
  pattern.insert(pattern.end(), {base.storage_offset(), base.dim()});
  pattern.insert(pattern.end(), base.sizes().begin(), base.sizes().end());
  pattern.insert(pattern.end(), base.strides().begin(), base.strides().end());
}

bool is_failed_speculation(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const FailedSpeculation&) {
    return true;
  } catch (...) {
    return false;
  }
}

}  // namespace

bool is_handling_exception() {
  return static_cast<bool>(py::reinterpret_steal<py::object>(PyErr_GetHandledException()));
}

void Pattern::match(py::handle object, Registers& registers, py::list& tensors) const {
  const py::handle expected = value.get(registers, {});
  const Objects contents = form == Form::Container && py::type::handle_of(object).is(expected)
                               ? contents_of(object, kind)
                               : Objects();
  const bool fits = form == Form::Tensor  ? py::type::handle_of(object).is(expected)
                    : form == Form::Equal ? same_value(object, expected)
                    : form == Form::Same
                        ? object.is(expected)
                        : form == Form::Any || (py::type::handle_of(object).is(expected) &&
                                                contents.size() == parts.size());
  if (!fits) {
    throw std::runtime_error(
        "a function that fxx calls from inside a graph returned something else than when it was "
        "captured. Only the values of its tensors may change; otherwise mark its caller with "
        "fxx.disable.");
  }
  if (form == Form::Tensor) tensors.append(object);
  for (size_t i = 0; i < parts.size(); ++i) parts[i].match(contents[i], registers, tensors);
  if (reg) registers[*reg] = borrow(object);
}

CacheEntry::Running::Running(const CacheEntry& entry, Registers& registers)
    : entry_(entry), registers_(registers), outer_(std::exchange(running, this)) {}

CacheEntry::Running::~Running() { running = outer_; }

py::tuple call_opaque(size_t index, const py::tuple& tensors) {
  if (running == nullptr || index >= running->entry_.opaque_calls.size()) {
    throw std::runtime_error(
        "this graph calls back into Python, and works only during a call of its compiled function");
  }
  const auto& [script, result, pattern, is_irreversible] = running->entry_.opaque_calls[index];
  running->is_reversible_ &= !is_irreversible;
  Registers& registers = running->registers_;
  script.run(registers, contents_of(tensors, Kind::Tuple));
  py::list results;
  pattern.match(std::exchange(registers[result], {}), registers, results);
  return {results};
}

std::optional<CacheEntry::Miss> CacheEntry::check(size_t count, py::handle names,
                                                  const TorchState& now,
                                                  Registers& registers) const {
  const bool same_names = names ? keywords && same_value(names, keywords) : !keywords;
  if (count != positional || !same_names) return Miss{kSignature};
  if (const std::string_view setting = state.difference(now); !setting.empty())
    return Miss{setting};
  if (const std::string_view setting = settings ? settings->difference({}) : ""; !setting.empty())
    return Miss{setting};
  if (needs_no_handler && is_handling_exception()) return Miss{"the exception being handled"};
  if (const std::optional<size_t> guard = guards.first_failure(registers)) return Miss{{}, guard};
  if (!aliasing.empty() && find_aliasing(registers) != aliasing) return Miss{kAliasing};
  if (misjudged != nullptr) return Miss{kResultSize};
  if (!misses_.empty() && misses_.count(signature(registers)) > 0) return Miss{kSpeculation};
  return std::nullopt;
}

std::string CacheEntry::describe(const Miss& miss, const Registers& registers) const {
  return miss.guard ? guards.describe_failure(*miss.guard, registers)
                    : c10::str(miss.setting, " changed");
}

uint64_t CacheEntry::signature(const Registers& registers) const {
  Path digest;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!varying_inputs[i]) continue;
    const py::handle input = inputs[i].get(registers, {});
    if (!is_tensor(input)) {
      digest = digest.child(bits_of(input));
      continue;
    }
    for (const c10::IntArrayRef numbers : {as_tensor(input).sizes(), as_tensor(input).strides()}) {
      for (const int64_t number : numbers) digest = digest.child(number);
    }
  }
  return digest.hash;
}

Objects CacheEntry::graph_inputs(const Registers& registers) const {
  Objects tensors;
  tensors.reserve(inputs.size());
  for (const Operand& input : inputs) tensors.push_back(borrow(input.get(registers, {})));
  return tensors;
}

std::vector<int64_t> CacheEntry::find_aliasing(const Registers& registers) const {
  ska::flat_hash_map<const c10::StorageImpl*, std::pair<int64_t, int64_t>> first_users(
      inputs.size());
  std::vector<int64_t> pattern;
  for (const Operand& input : inputs) {
    if (!is_tensor(input.get(registers, {}))) continue;
    const at::Tensor& tensor = as_tensor(input.get(registers, {}));
    const std::pair own(std::ssize(pattern), tensor.storage_offset());
    const auto [first, is_first] =
        first_users.emplace(tensor.storage().unsafeGetStorageImpl(), own);
    const auto [user, offset] = first->second;
    pattern.insert(pattern.end(), {user, own.second - offset});
    if (uses_offsets || (settings && !is_first)) pattern.push_back(own.second);
    if (settings && !is_first) add_base(tensor, pattern);
  }
  return pattern;
}

void CacheEntry::save(Undo& undo, const Registers& registers, size_t count) const {
  const RegionPlans* plans = executable && !compiled ? executable->region_plans() : nullptr;
  const auto save_input = [&](size_t i) {
    if (plans == nullptr || !plans->journal.covers(i))
      undo.save(as_tensor(inputs[i].get(registers, {})));
  };
  for (const Mutations::Change& change : std::span(mutations.changes).first(count)) {
    std::visit(
        c10::overloaded(save_input, [&](const at::Generator& generator) { undo.save(generator); }),
        change);
  }
}

// NOLINTBEGIN(bugprone-unchecked-optional-access): a graph has an executable unless it is compiled.
CacheEntry::Outcome CacheEntry::run_natively(Registers& registers, Objects& values,
                                             bool keeps_gil) const {
  const Running running(*this, registers);
  Stack stack;
  stack.reserve(inputs.size());
  for (const Operand& input : inputs) stack.push_back(to_ivalue(input.get(registers, {})));
  Undo undo;
  save(undo, registers, mutations.changes_before_failure);
  try {
    const Journal::Scope journal(undo);
    (keeps_gil ? run_with_gil : run_without_gil)([&] { stack = executable->run(stack); });
  } catch (const NodeError& failure) {
    const std::exception_ptr cause =
        dynamic_cast<const std::nested_exception&>(failure).nested_ptr();
    if (is_failed_speculation(cause)) {
      undo.restore();
      return Outcome::FailedSpeculation;
    }
    const py::error_already_set error = as_python_error(cause);
    const bool all_saved =
        mutations.changes.size() == mutations.changes_before_failure && !mutations.irreversible;
    const bool is_too_late = !all_saved && failure.node_id >= mutations.first_change &&
                             failure.node_id > mutations.last_fallible;
    if (is_too_late || !may_run_again(error)) {
      early_writes.run(registers, failure.node_id);
      throw error;
    }
    if (misjudged == nullptr) misjudged = operator_checked_by(*graph, failure.node_id);
    undo.restore();
    return Outcome::Eagerly;
  }
  values.reserve(stack.size());
  for (const c10::IValue& value : stack) values.push_back(to_python(value));
  return Outcome::Done;
}
// NOLINTEND(bugprone-unchecked-optional-access)

/// A backend may reorder the graph, and does not tell which node failed.
CacheEntry::Outcome CacheEntry::run_compiled(Registers& registers, Objects& values) const {
  const Running running(*this, registers);
  const Objects given = graph_inputs(registers);
  Undo undo;
  save(undo, registers, mutations.last_fallible ? mutations.changes.size() : 0);
  try {
    const py::tuple returned =
        own(PyObject_Vectorcall(compiled.ptr(), pointers_to(given).data(), given.size(), nullptr));
    values = contents_of(returned, Kind::Tuple);
  } catch (const py::error_already_set& error) {
    state.restore_modes();
    if (!may_run_again(error)) throw;
    if (!running.is_reversible() || !(mutations.last_fallible || mutations.is_empty())) {
      early_writes.run(registers, graph->last()->id());
      throw;
    }
    undo.restore();
    return error.matches(hooks().FailedSpeculation) ? Outcome::FailedSpeculation : Outcome::Eagerly;
  }
  const size_t expected = graph->last()->args()[0].sequence()->items.size();
  TORCH_CHECK_TYPE(values.size() == expected, "the graph has ", expected,
                   " results, but what the backend made of it returned ", values.size());
  return Outcome::Done;
}

bool CacheEntry::catch_up(Registers& registers) const {
  while (!guards.is_current(registers)) {
    Registers present = registers;
    const auto reads_alike = [&](const OpaqueCall& call) {
      return call.script.reads_alike(registers, present);
    };
    if (guards.first_failure(present) || !std::ranges::all_of(opaque_calls, reads_alike) ||
        !std::ranges::equal(graph_inputs(registers), graph_inputs(present), is_interchangeable)) {
      return false;
    }
    registers = std::move(present);
  }
  return true;
}

CacheEntry::Outcome CacheEntry::run_graph(Registers& registers, Objects& values,
                                          bool is_shared) const {
  constexpr size_t kMaxMisses = 1024;
  const bool must_commit = is_shared && guards.has_atomic_updates() && !can_run_twice();
  const Outcome outcome = [&] {
    const FunctionStateGuard unseen(disabled_functions);
    return compiled ? run_compiled(registers, values)
                    : run_natively(registers, values, must_commit);
  }();
  if (outcome == Outcome::FailedSpeculation && !mutations.speculates_on_data) {
    if (misses_.size() == kMaxMisses) misses_.clear();
    misses_.insert(signature(registers));
  }
  if (outcome != Outcome::Done || !is_shared || catch_up(registers)) return outcome;
  state.restore_modes();
  if (must_commit)
    raise_refusal(
        Refusal(Reason::Contended, "what a compiled graph reads and then updates").what());
  return can_run_twice() ? Outcome::Eagerly : Outcome::Done;
}

CacheEntry::Outcome CacheEntry::run_holding_saves(Registers& registers, Objects& values,
                                                  bool is_shared) const {
  Outcome outcome = Outcome::Eagerly;
  try {
    hooks().hold_saves(py::cpp_function([&] {
      outcome = run_graph(registers, values, is_shared);
      return outcome == Outcome::Done;
    }));
  } catch (const py::error_already_set&) {
    if (outcome == Outcome::Done) early_writes.run(registers, graph->last()->id());
    throw;
  }
  return outcome;
}

CacheEntry::Outcome CacheEntry::run(Continuation& at) const {
  if (refusal) return Outcome::Eagerly;
  Registers& registers = at.slots;
  const bool is_shared = guards.has_updates() && has_other_threads();
  if (is_shared && !guards.is_current(registers)) return Outcome::Eagerly;  // A guard ran Python.
  Objects values;
  if (graph) {
    const Outcome outcome = state.has_saving_hooks() && (mutations.last_fallible || is_shared)
                                ? run_holding_saves(registers, values, is_shared)
                                : run_graph(registers, values, is_shared);
    if (outcome != Outcome::Done) return outcome;
  }
  if (final_state) final_state->restore_modes();
  try {
    const FunctionStateGuard unseen(disabled_functions);
    epilogue.run(registers, values);
  } catch (...) {
    state.restore_modes();  // The frames that hear of it stand where the segment began.
    throw;
  }
  if (final_modes) set_function_state(items_of(final_modes->get(registers, values)));
  TorchState::nest_autocast(autocast_nesting);
  Slots slots;
  for (const Operand& result : results) slots.push_back(borrow(result.get(registers, values)));
  at = {exit, std::move(slots)};
  return Outcome::Done;
}

}  // namespace fxx::compile
