#include "fxx/python/export/capture/session.h"

#include <pybind11/stl.h>

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cctype>

#include "fxx/interpreter/size_formula.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/export/capture/subclasses.h"
#include "fxx/python/model/snapshot.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/infer.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

void require_plain(py::handle tensor, const std::string& path) {
  static const py::handle lazy = import_forever("torch.nn.parameter", "UninitializedTensorMixin");
  if (is_instance(tensor, lazy))
    refuse(Reason::UnsupportedTensor, "the uninitialized tensor '" + path + "'");
  if (is_fake(as_tensor(tensor))) refuse(Reason::StrayTensor);
  if (!has_twin(as_tensor(tensor))) refuse(Reason::UnsupportedTensor, "the tensor '" + path + "'");
}

/// `layers.0.weight` gives `p_layers_0_weight`, and `batch['ids']` gives `batch_ids`.
std::string placeholder_name(InputKind kind, std::string_view path) {
  constexpr std::array<const char*, 4> kPrefixes = {"p_", "b_", "c_", ""};
  std::string name = kPrefixes.at(static_cast<size_t>(kind));
  for (const char c : path) {
    if (c != ']' && c != '\'')
      name += static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  }
  return name;  // The graph turns the remaining punctuation into underscores.
}

Leaves leaves_of(const py::tuple& args, const py::dict& kwargs) {
  Leaves all;
  for (const py::handle argument : args + py::tuple(kwargs.attr("values")())) {
    Leaves leaves;
    TreeSpec::flatten(argument, "an argument", leaves);
    all.push_back(py::cast(leaves));
  }
  return all;
}

bool must_change(const at::Tensor& tensor, std::optional<bool> requires_grad) {
  return (tensor.is_floating_point() || tensor.is_complex()) &&
         requires_grad == !tensor.requires_grad();
}

}  // namespace

ExportSession::ExportSession(ExportJob& job, const Scenario& scenario, Watcher::Run run,
                             TrialCalls* trials, Recording& recording)
    : job_(job),
      scenario_(scenario),
      is_audited_(run == Watcher::Run::Audited),
      tree_(job.model),
      recording_(recording),
      flat_(recording.program.flat),
      signature_(recording.program.signature),
      graph_(std::make_shared<Graph>()),
      snapshot_(job.model),
      allocations_(tensor_type()),
      recorder_(*graph_, *this),
      dimensions_(recorder_.pool(), scenario.sizes),
      calls_(tree_, job.options.preserved, recorder_, recording.program),
      conditions_asked_(recorder_),
      watcher_(run, job.outer_state, snapshot_, trials) {
  if (job.options.draft) real_tensors_.emplace(recorder_);
  for (const auto& [path, module] : tree_.modules) {
    if (has_hooks(module, HookKind::Backward))
      refuse(Reason::BackwardHook, path.empty() ? "the model" : "'" + path + "'");
    slots_.speed_up(module);
    if (!path.empty()) flat_.modules.push_back(path);
  }
  job.outer_state.note_opaque_objects(snapshot_);
  flat_.graph = graph_;
  lift_state();
  declare_arguments();
}

void ExportSession::record() {
  const auto [args, kwargs] = lift_arguments();
  const Leaves before = leaves_of(args, kwargs);
  Stack results = call_model(args, kwargs);
  const Stack new_state = collect_rebound_state();
  results.insert(results.begin(), new_state.begin(), new_state.end());
  recorder_.finish(results);
  note_changed_arguments(before, args, kwargs);
  finish(new_state);
}

CallSequence::RecordedCall ExportSession::record_next() {
  const auto [args, kwargs] = lift_arguments();
  CallSequence::RecordedCall call;
  for (const c10::IValue& result : call_model(args, kwargs))
    call.results.push_back(recorder_.argument(result));
  for (const Program::Input& input : arguments_) call.arguments.push_back(input.placeholder);
  const StateChanges changes(snapshot_);
  for (const StateChanges::Assignment& assignment : changes.assignments)
    call.rebound.emplace(
        assignment.before.ptr(),
        recorder_.argument(recorder_.stand_in(as_tensor(assignment.after))).node());
  recorder_.modes().sync();
  call.last = graph_->last();
  flat_.dimensions = dimensions_.declared();
  return call;
}

void ExportSession::review_assumptions(bool by_program) {
  if (recorder_.is_in_subgraph()) return;
  if (std::exchange(is_branching_, false)) {
    SizeBranch& branch = recording_.branches.back();
    Dimensions one_way = dimensions_;
    one_way.review(by_program, [&](Reason reason, std::string_view subject) {
      if (!branch.objection) branch.objection.emplace(reason, subject, origin());
    });
    branch.suggested_fixes = one_way.suggested_fixes();
    return dimensions_.follow_branch();
  }
  // The model goes on, so that the error can tell of all its dimensions.
  dimensions_.review(by_program, [&](Reason reason, std::string_view subject) {
    job_.options.draft ? note_draft_failure(reason, subject)
                       : void(RefusalLog::note(reason, subject));
  });
  job_.suggested_fixes = dimensions_.suggested_fixes();
}

void ExportSession::note_decision(const Expr& question) {
  // A draft follows the example's data, which fits no other sizes.
  if (job_.options.draft || asserted_truth()) return;
  std::optional<SizeFormula> formula = spell_formula(question, arguments_);
  if (!formula) return;
  const bool answer = question.example.value_or(false).toBool();
  recording_.branches.push_back(
      {Symbolic::scalar(recorder_.pool(), &question), answer, recorder_.pool()->history().size()});
  flat_.conditions.push_back(
      {Condition::Kind::Size, answer ? 1 : 0, std::move(*formula), origin().user_line()});
  is_branching_ = true;
}

void ExportSession::note_draft_failure(Reason reason, std::string_view subject) {
  const Refusal refusal(reason, subject, origin());
  const auto is_same = [&](const Refusal& other) {
    return std::string_view(other.what()) == refusal.what();
  };
  if (std::ranges::none_of(recording_.draft_failures, is_same))
    recording_.draft_failures.push_back(refusal);
}

std::optional<c10::IValue> ExportSession::real_value(const Node& node) {
  return real_tensors_ ? std::optional(real_tensors_->value_of(node)) : std::nullopt;
}

Node* ExportSession::lift_constant(const at::Tensor& real, bool literal,
                                   const AddInput& add_input) {
  const py::gil_scoped_acquire gil;
  const py::handle object = python_object_of(real);
  // A meta tensor has no values that could go stale.
  if (!literal && !real.is_meta() && allocations_.is_new(object)) refuse(Reason::UnknownOrigin);
  const std::optional<std::string> held = snapshot_.path_of(object);
  std::string path = held ? *held : "lifted_tensor_" + std::to_string(lifted_tensors_++);
  while (is_taken(path)) path += '_';
  Node* placeholder = add_input(placeholder_name(InputKind::Constant, path));
  add_state({InputKind::Constant, false, path, to_python(real)}, placeholder);
  return placeholder;
}

std::optional<Stack> ExportSession::expand(const Operator& op, c10::DispatchKeySet keys,
                                           const Stack& arguments) {
  return call_subclass(recorder_, op, keys, arguments);
}

void ExportSession::note_condition(const Condition& condition, const Stack& inputs) {
  conditions_asked_.note(condition, inputs);
}

void ExportSession::note_measure(const Node& node) {
  if (flat_.measured.size() <= node.id()) flat_.measured.resize(graph_->id_limit());
  flat_.measured[node.id()] = true;
}

bool ExportSession::is_taken(const std::string& path) const {
  return paths_.contains(path) || std::ranges::count(flat_.modules, path) > 0;
}

void ExportSession::add_state(const ModuleTree::Tensor& tensor, const Node* placeholder) {
  state_of_[tensor.object.ptr()].push_back(flat_.inputs.size());
  flat_.inputs.push_back({tensor.kind, tensor.path, tensor.persistent, placeholder});
  paths_.insert(tensor.path);
  recording_.state.push_back(tensor.object);
  if (real_tensors_) real_tensors_->add_input(*placeholder, as_tensor(tensor.object));
}

void ExportSession::lift_state() {
  std::vector<ModuleTree::Tensor> state;
  for (const ModuleTree::Tensor& tensor : tree_.tensors) append_unwrapped(tensor, state);
  for (const InputKind kind : {InputKind::Parameter, InputKind::Buffer}) {
    for (const ModuleTree::Tensor& tensor : state) {
      if (tensor.kind != kind) continue;
      require_plain(tensor.object, tensor.path);
      const at::Tensor fake = recorder_.stand_in(as_tensor(tensor.object));
      if (kind == InputKind::Parameter && must_change(fake, scenario_.parameters_require_grad))
        fake.set_requires_grad(!fake.requires_grad());
      const Node* placeholder = recorder_.add_state(placeholder_name(kind, tensor.path), fake);
      add_state(tensor, placeholder);
      conditions_asked_.add_input(fake, *placeholder, /*is_argument=*/false);
    }
  }
  snapshot_.swap_tensors([&](py::handle real) {
    const at::Tensor& tensor = as_tensor(real);
    return has_twin(tensor) && !is_fake(tensor) ? python_twin(recorder_.stand_in(tensor), real)
                                                : py::object();
  });
}

void ExportSession::declare_arguments() {
  const Leaves leaves = signature_.learn(job_.model, job_.args, job_.kwargs);
  if (std::ranges::any_of(signature_.arguments, &TreeSpec::has_subclass)) {
    signature_.match(job_.args, job_.kwargs);  // Refuses one that requires a gradient.
    recorder_.sensitivity().strides = true;    // No one sees who reads those of a subclass.
  }
  Leaves annotations;
  for (size_t i = 0; i < signature_.arguments.size(); ++i)
    signature_.arguments[i].distribute(job_.options.dynamic_shapes[i], annotations);
  for (size_t i = 0; i < leaves.size(); ++i) {
    const std::string& path = signature_.leaves[i].path;
    if (is_symbolic_number(leaves[i])) refuse_leaf(leaves[i], path);
    if (is_tensor(leaves[i])) require_plain(leaves[i], path);
    examples_.push_back({leaves[i], dimensions_.declare(annotations[i], leaves[i], path)});
    recording_.arguments.push_back(is_tensor(leaves[i]) ? as_tensor(leaves[i]) : at::Tensor());
  }
}

std::pair<py::tuple, py::dict> ExportSession::lift_arguments() {
  arguments_.clear();
  Leaves fakes;
  for (size_t i = 0; i < examples_.size(); ++i)
    fakes.push_back(lift_leaf(examples_[i], signature_.leaves[i]));
  for (const auto& [later, earlier] : scenario_.ties) fakes[later] = fakes[earlier];
  return signature_.unbind(fakes);
}

py::object ExportSession::lift_leaf(const Example& example, Signature::Leaf& leaf) {
  const std::string name = placeholder_name(InputKind::User, leaf.path);
  Program::Input& input = arguments_.emplace_back(Program::Input{InputKind::User, leaf.path});
  py::object fake = example.value;
  if (is_tensor(example.value)) {
    const at::Tensor& real = as_tensor(example.value);
    const bool requires_grad =
        real.requires_grad() != must_change(real, scenario_.arguments_require_grad);
    const bool is_leaf = !requires_grad || scenario_.arguments_are_leaves.value_or(
                                               real.requires_grad() && real.is_leaf());
    const bool changes = requires_grad != real.requires_grad() || is_leaf != real.is_leaf();
    const at::Tensor tensor =
        recorder_.add_input(name, changes ? real.variable_data() : real, example.sizes);
    Node* placeholder = recorder_.node_of(tensor);
    if (changes && requires_grad) {
      if (is_leaf) tensor.set_requires_grad(true);
      if (!is_leaf) make_differentiable(tensor);
      placeholder->value = Value(TensorSpec::of(tensor));
    }
    input.placeholder = placeholder;
    conditions_asked_.add_input(tensor, *placeholder, /*is_argument=*/true);
    fake = python_twin(tensor, example.value);
    attributes_.watch(fake, example.value);
  } else if (example.sizes.empty()) {
    input.placeholder = recorder_.pass_in(name, to_ivalue(example.value));
    input.fixed = to_constant(example.value);
  } else {
    input.placeholder = recorder_.pass_in(name, example.sizes[0]);
    leaf.constant = {};
    fake = to_python(c10::IValue(example.sizes[0]));
  }
  if (real_tensors_) real_tensors_->add_input(*input.placeholder, to_ivalue(example.value));
  return fake;
}

/// Gives the leaves of the result.
Stack ExportSession::call_model(const py::tuple& args, const py::dict& kwargs) {
  const py::object result = watcher_.watch([&] {
    return is_audited_ ? job_.options.caller(job_.model, args, kwargs)
                       : call_python(job_.model, args, kwargs);
  });
  fix_failures();
  output_leaves_.clear();
  signature_.output = TreeSpec::flatten(result, "output", output_leaves_);
  Stack outputs;
  for (const py::object& leaf : output_leaves_) {
    if (!is_tensor(leaf) && !is_symbolic_number(leaf) && !is_constant(leaf)) {
      std::vector<std::string> paths;
      signature_.output.append_leaf_paths(paths);
      refuse_leaf(leaf, paths[outputs.size()]);
    }
    // The model has returned, so its last call is the nearest line.
    const auto unpin = c10::make_scope_exit([&] { job_.pinned_origin.reset(); });
    job_.pinned_origin = graph_->last()->origin;
    watcher_.note_result(leaf);
    outputs.push_back(to_ivalue(leaf));
  }
  recorder_.touch(outputs);
  return outputs;
}

/// With other sizes or strides, a call whose error the model has caught might have worked.
void ExportSession::fix_failures() {
  const auto fix = [&](const auto& self, const c10::IValue& value) -> void {
    if (value.isTensor() && value.toTensor().defined()) {
      const at::Tensor& tensor = value.toTensor();
      for (const c10::SymInt& size : tensor.sym_sizes()) self(self, size);
      recorder_.sensitivity().strides |= !typical(tensor).is_contiguous();
    } else if (value.isList() || value.isTuple()) {
      for (const c10::IValue& item : elements_of(value)) self(self, item);
    } else if (const c10::Scalar number = is_symbolic(value) ? unwrap_number(value).toScalar() : 0;
               number.isSymbolic() && Symbolic::of(number).expr()->example) {
      Symbolic::of(number).fix();
    }
  };
  const auto unpin = c10::make_scope_exit([&] { job_.pinned_origin.reset(); });
  for (const Failure& failure : std::exchange(failures_, {})) {
    job_.pinned_origin = failure.origin;
    for (const c10::IValue& value : failure.values) fix(fix, value);
  }
}

/// Whether unread state gave way to a tensor that the program could not take in its place.
bool ExportSession::is_filled_cache(const at::Tensor& before, const at::Tensor& after) {
  const at::Tensor fake = recorder_.stand_in(before);
  const Node* input = recorder_.node_of(fake);
  const auto is_same = [](const c10::SymInt& a, const c10::SymInt& b) {
    return known(a.sym_eq(b));
  };
  return input != nullptr && input->opcode() == Opcode::Placeholder && input->uses().empty() &&
         !std::ranges::equal(fake.sym_sizes(), after.sym_sizes(), is_same);
}

/// After `self.total = self.total + x` the graph returns the new tensor, for the module to keep.
Stack ExportSession::collect_rebound_state() {
  const StateChanges changes(snapshot_);
  recording_.dropped_effects = changes.dropped;
  recording_.longest_sequence = changes.longest_sequence;
  if (!changes.noticeable.empty()) recording_.change = changes.noticeable.front();
  // An attribute that the graph has not read yet may be the new value of one that it has.
  for (const auto& assignment : changes.assignments) recorder_.touch({as_tensor(assignment.after)});
  Stack values;
  for (const auto& [path, before, after, everywhere] : changes.assignments) {
    if (is_filled_cache(as_tensor(before), as_tensor(after))) {
      recording_.dropped_effects.push_back(path);
      recording_.change = path;
      continue;
    }
    for (const size_t state : state_of_[before.ptr()]) {
      if (!everywhere) refuse(Reason::SharedState, "'" + path + "'");
      flat_.updates.push_back({state, /*in_place=*/false});
      values.emplace_back(as_tensor(after));
    }
  }
  return values;
}

/// A container that the model fills and returns, such as a cache, loses nothing.
void ExportSession::note_changed_arguments(const Leaves& before, const py::tuple& args,
                                           const py::dict& kwargs) {
  const Leaves after = leaves_of(args, kwargs);
  const auto is_returned = [&](const PyObject* leaf) {
    return std::ranges::any_of(output_leaves_,
                               [&](const py::object& output) { return output.ptr() == leaf; });
  };
  for (size_t i = 0; i < before.size(); ++i) {
    const std::span<PyObject* const> now = items_of(after[i]);
    if (!std::ranges::equal(items_of(before[i]), now) &&
        (now.empty() || !std::ranges::all_of(now, is_returned)))
      recording_.dropped_effects.push_back(signature_.arguments[i].path());
  }
}

void ExportSession::finish(const Stack& new_state) {
  flat_.measured.resize(graph_->id_limit());
  calls_.finish([&](size_t input) {
    const auto update = std::ranges::find(flat_.updates, input, &Program::Update::input);
    return update != flat_.updates.end() ? new_state[update - flat_.updates.begin()].toTensor()
                                         : recorder_.stand_in(as_tensor(recording_.state[input]));
  });
  flat_.inputs.insert(flat_.inputs.end(), arguments_.begin(), arguments_.end());
  flat_.dimensions = dimensions_.declared();
  flat_.sensitivity = recorder_.sensitivity();
  flat_.conditions.insert(flat_.conditions.begin(), conditions_asked_.conditions().begin(),
                          conditions_asked_.conditions().end());
  flat_.training = py::bool_(job_.model.attr("training"));
  recording_.needs_replay = watcher_.needs_replay();
}

void RealTensorPropagator::add_input(const Node& placeholder, c10::IValue example) {
  if (example.isTensor()) uncopied_.push_back(&placeholder);
  values_[placeholder] = std::move(example);
}

c10::IValue RealTensorPropagator::value_of(const Node& node) {
  const py::gil_scoped_acquire gil;
  recorder_.suspend();
  const auto resume = c10::make_scope_exit([this, outer = ModeStates()] {
    modes_ = {};
    outer.restore();
    recorder_.resume();
  });
  for (const Node* input : std::exchange(uncopied_, {})) {
    const c10::AutoGradMode grad_mode(true);
    const at::Tensor real = values_[*input].toTensor();
    const at::Tensor copy = real.detach().clone().set_requires_grad(real.requires_grad());
    values_[*input] = real.is_leaf() ? copy : copy.clone();
  }
  modes_.restore();
  run_without_gil([&] {
    const Node* root = recorder_.graph().root();
    for (const Node* next = (last_ != nullptr ? last_ : root)->next(); next != root;
         next = next->next()) {
      if (next->opcode() == Opcode::Placeholder) continue;
      values_.run(*next);
      last_ = next;
    }
  });
  return values_[node];
}

}  // namespace fxx
