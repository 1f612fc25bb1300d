#include "fxx/export/capture.h"

#include <pybind11/stl.h>

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cctype>

#include "fxx/cpython/birth_watch.h"
#include "fxx/cpython/collector.h"
#include "fxx/export/dimensions.h"
#include "fxx/export/interceptors.h"
#include "fxx/export/module_calls.h"
#include "fxx/export/module_slots.h"
#include "fxx/export/python_host.h"
#include "fxx/export/python_values.h"
#include "fxx/export/rehearsal.h"
#include "fxx/export/snapshot.h"
#include "fxx/export/state_changes.h"
#include "fxx/export/whereabouts.h"
#include "fxx/ir/refusal.h"
#include "fxx/record/recorder.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/symbolic.h"

namespace fxx {
namespace {

void require_plain(py::handle tensor, const std::string& path) {
  static const py::handle lazy = import_forever("torch.nn.parameter", "UninitializedTensorMixin");
  if (is_instance(tensor, lazy))
    refuse(Reason::UnsupportedTensor, "the uninitialized tensor '" + path + "'");
  if (is_fake(as_tensor(tensor))) refuse(Reason::StrayTensor);
  if (!is_plain(as_tensor(tensor))) refuse(Reason::UnsupportedTensor, "the tensor '" + path + "'");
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

/// One export. Its members undo what they did to the process and the model, in reverse order.
class Session final : public PythonHost {
 public:
  Session(py::handle model, const CaptureOptions& options, Whereabouts& whereabouts,
          Capture& capture)
      : model_(model),
        options_(options),
        tree_(model),
        whereabouts_(whereabouts),
        capture_(capture),
        flat_(capture.program.flat),
        signature_(capture.program.signature),
        graph_(std::make_shared<Graph>()),
        snapshot_(model),
        births_(tensor_type()),
        recorder_(*graph_, *this),
        dimensions_(recorder_.pool()),
        calls_(tree_, options.preserved, recorder_, capture.program) {
    if (options.draft) rehearsal_.emplace(recorder_);
  }

  void run(const py::tuple& args, const py::dict& kwargs) {
    for (const auto& [path, module] : tree_.modules) {
      if (has_hooks(module, HookKind::Backward))
        refuse(Reason::BackwardHook, path.empty() ? "the model" : "'" + path + "'");
      slots_.speed_up(module);
      if (!path.empty()) flat_.modules.push_back(path);
    }
    lift_state();
    const auto [fake_args, fake_kwargs] = signature_.unbind(lift_arguments(args, kwargs));
    const Leaves before = leaves_of(fake_args, fake_kwargs);
    const py::object result = options_.caller.is_none()
                                  ? call_python(model_, fake_args, fake_kwargs)
                                  : options_.caller(model_, fake_args, fake_kwargs);
    Stack results = collect_outputs(result);
    recorder_.touch(results);
    const Stack new_state = collect_rebound_state();
    results.insert(results.begin(), new_state.begin(), new_state.end());
    recorder_.finish(results);
    note_changed_arguments(before, fake_args, fake_kwargs);
    finish(new_state);
  }

 private:
  Origin origin() override {
    const py::gil_scoped_acquire gil;
    return whereabouts_.now();
  }

  void review_assumptions(bool by_program) override {
    if (!recorder_.is_in_stretch()) dimensions_.review(by_program);
  }

  bool has_real_values() const override { return rehearsal_.has_value(); }
  std::optional<c10::IValue> real_value(const Node& node) override {
    return rehearsal_ ? std::optional(rehearsal_->value_of(node)) : std::nullopt;
  }

  Node* lift_constant(const at::Tensor& real, bool literal, const AddInput& add_input) override {
    const py::gil_scoped_acquire gil;
    const py::handle object = python_object_of(real);
    // A meta tensor has no values that could go stale.
    if (!literal && !real.is_meta() && births_.is_new(object)) refuse(Reason::UnknownOrigin);
    const std::optional<std::string> held = snapshot_.path_of(object);
    std::string path = held ? *held : "lifted_tensor_" + std::to_string(lifted_tensors_++);
    while (is_taken(path)) path += '_';
    Node* placeholder = add_input(placeholder_name(InputKind::Constant, path));
    add_state({InputKind::Constant, false, path, to_python(real)}, placeholder);
    return placeholder;
  }

  bool is_taken(const std::string& path) const {
    return capture_.state_dict.contains(path) || capture_.constants.contains(path) ||
           std::ranges::count(flat_.modules, path) > 0;
  }

  void add_state(const ModuleTree::Tensor& tensor, const Node* placeholder) {
    state_of_[tensor.object.ptr()].push_back(flat_.inputs.size());
    flat_.inputs.push_back({tensor.kind, tensor.path, tensor.persistent, placeholder});
    (tensor.persistent ? capture_.state_dict : capture_.constants)[py::str(tensor.path)] =
        tensor.object;
    state_.push_back(tensor.object);
    if (rehearsal_) rehearsal_->add_input(*placeholder, as_tensor(tensor.object));
  }

  void lift_state() {
    for (const InputKind kind : {InputKind::Parameter, InputKind::Buffer}) {
      for (const ModuleTree::Tensor& tensor : tree_.tensors) {
        if (tensor.kind != kind) continue;
        require_plain(tensor.object, tensor.path);
        add_state(tensor, recorder_.add_state(placeholder_name(kind, tensor.path),
                                              as_tensor(tensor.object)));
      }
    }
    snapshot_.swap_tensors([&](py::handle real) {
      const at::Tensor& tensor = as_tensor(real);
      return is_plain(tensor) && !is_fake(tensor) ? python_twin(recorder_.stand_in(tensor), real)
                                                  : py::object();
    });
  }

  Leaves lift_arguments(const py::tuple& args, const py::dict& kwargs) {
    Leaves leaves = signature_.learn(model_, args, kwargs);
    Leaves annotations;
    for (size_t i = 0; i < signature_.arguments.size(); ++i)
      signature_.arguments[i].distribute(options_.dynamic_shapes[i], annotations);
    for (size_t i = 0; i < leaves.size(); ++i)
      leaves[i] = lift_leaf(leaves[i], annotations[i], signature_.leaves[i]);
    return leaves;
  }

  py::object lift_leaf(const py::object& example, py::handle annotation, Signature::Leaf& leaf) {
    if (is_symbolic_number(example)) refuse_leaf(example, leaf.path);
    if (is_tensor(example)) require_plain(example, leaf.path);
    const std::string name = placeholder_name(InputKind::User, leaf.path);
    const Sizes sizes = dimensions_.declare(annotation, example, leaf.path);
    FlatProgram::Input& input =
        arguments_.emplace_back(FlatProgram::Input{InputKind::User, leaf.path});
    py::object fake = example;
    if (is_tensor(example)) {
      const at::Tensor tensor = recorder_.add_input(name, as_tensor(example), sizes);
      input.placeholder = recorder_.node_of(tensor);
      fake = python_twin(tensor, example);
    } else if (sizes.empty()) {
      input.placeholder = recorder_.pass_in(name, to_ivalue(example));
      input.fixed = to_constant(example);
    } else {
      input.placeholder = recorder_.pass_in(name, sizes[0]);
      leaf.constant = {};
      fake = to_python(c10::IValue(sizes[0]));
    }
    if (rehearsal_) rehearsal_->add_input(*input.placeholder, to_ivalue(example));
    return fake;
  }

  Stack collect_outputs(const py::object& result) {
    signature_.output = TreeSpec::flatten(result, "output", output_leaves_);
    Stack outputs;
    for (const py::object& leaf : output_leaves_) {
      if (!is_tensor(leaf) && !is_symbolic_number(leaf) && !is_constant(leaf)) {
        std::vector<std::string> paths;
        signature_.output.append_leaf_paths(paths);
        refuse_leaf(leaf, paths[outputs.size()]);
      }
      outputs.push_back(to_ivalue(leaf));
    }
    return outputs;
  }

  /// Whether unread state gave way to a tensor that the program could not take in its place.
  bool is_filled_cache(const at::Tensor& before, const at::Tensor& after) {
    const at::Tensor fake = recorder_.stand_in(before);
    const Node* input = recorder_.node_of(fake);
    const auto is_same = [](const c10::SymInt& a, const c10::SymInt& b) {
      return known(a.sym_eq(b));
    };
    return input != nullptr && input->opcode() == Opcode::Placeholder && input->uses().empty() &&
           !std::ranges::equal(fake.sym_sizes(), after.sym_sizes(), is_same);
  }

  /// After `self.total = self.total + x` the graph returns the new tensor, for the module to keep.
  Stack collect_rebound_state() {
    const StateChanges changes(snapshot_);
    capture_.dropped_effects = changes.dropped;
    // An attribute that the graph has not read yet may be the new value of one that it has.
    for (const auto& assignment : changes.assignments)
      recorder_.touch({as_tensor(assignment.after)});
    Stack values;
    for (const auto& [path, before, after, everywhere] : changes.assignments) {
      if (is_filled_cache(as_tensor(before), as_tensor(after))) {
        capture_.dropped_effects.push_back(path);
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

  static Leaves leaves_of(const py::tuple& args, const py::dict& kwargs) {
    Leaves all;
    for (const py::handle argument : args + py::tuple(kwargs.attr("values")())) {
      Leaves leaves;
      TreeSpec::flatten(argument, "an argument", leaves);
      all.push_back(py::cast(leaves));
    }
    return all;
  }

  /// A container that the model fills and returns, such as a cache, loses nothing.
  void note_changed_arguments(const Leaves& before, const py::tuple& args, const py::dict& kwargs) {
    const Leaves after = leaves_of(args, kwargs);
    const auto is_returned = [&](const PyObject* leaf) {
      return std::ranges::any_of(output_leaves_,
                                 [&](const py::object& output) { return output.ptr() == leaf; });
    };
    for (size_t i = 0; i < before.size(); ++i) {
      const std::span<PyObject* const> now = items_of(after[i]);
      if (!std::ranges::equal(items_of(before[i]), now) &&
          (now.empty() || !std::ranges::all_of(now, is_returned)))
        capture_.dropped_effects.push_back(signature_.arguments[i].path());
    }
  }

  void finish(const Stack& new_state) {
    calls_.finish([&](size_t input) {
      const auto update = std::ranges::find(flat_.updates, input, &FlatProgram::Update::input);
      return update != flat_.updates.end() ? new_state[update - flat_.updates.begin()].toTensor()
                                           : recorder_.stand_in(as_tensor(state_[input]));
    });
    flat_.graph = graph_;
    flat_.inputs.insert(flat_.inputs.end(), arguments_.begin(), arguments_.end());
    flat_.dimensions = dimensions_.declared();
    flat_.sensitivity = recorder_.sensitivity();
    flat_.training = py::bool_(model_.attr("training"));
    capture_.program.set_flat(std::exchange(flat_, {}));
  }

  py::handle model_;
  const CaptureOptions& options_;
  ModuleTree tree_;
  Whereabouts& whereabouts_;
  Capture& capture_;
  FlatProgram& flat_;
  Signature& signature_;
  Leaves state_;
  ska::flat_hash_map<const PyObject*, c10::SmallVector<size_t, 1>> state_of_;
  size_t lifted_tensors_ = 0;
  std::vector<FlatProgram::Input> arguments_;
  Leaves output_leaves_;
  std::shared_ptr<Graph> graph_;

  Snapshot snapshot_;
  ModuleSlots slots_;
  BirthWatch births_;
  Interceptors interceptors_;
  Recorder recorder_;
  Dimensions dimensions_;
  ModuleCalls calls_;
  std::optional<Rehearsal> rehearsal_;
};

[[noreturn]] void raise_refusal(const Refusal& refusal, const py::error_already_set* cause) {
  const py::object error = import_forever("fxx.export._errors", "ExportError")(refusal.what());
  // Our own exception only echoes the refusal, but its traceback is the user's.
  if (cause != nullptr && cause->trace())
    check(PyException_SetTraceback(error.ptr(), cause->trace().ptr()));
  if (cause != nullptr &&
      std::string(py::str(cause->value())).find(refusal.what()) == std::string::npos) {
    PyException_SetCause(error.ptr(), cause->value().inc_ref().ptr());
  }
  PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
  throw py::error_already_set();
}

}  // namespace

Capture capture(py::handle model, const py::tuple& args, const py::dict& kwargs,
                const CaptureOptions& options) {
  const CollectorPause pause;
  Whereabouts whereabouts;
  const RefusalLog log([&] {
    const py::gil_scoped_acquire gil;
    return whereabouts.now();
  });
  Capture capture;
  const auto restore_modes = c10::make_scope_exit([modes = ModeStates()] { modes.restore(); });
  try {
    Session(model, options, whereabouts, capture).run(args, kwargs);
  } catch (const Refusal& refusal) {
    raise_refusal(log.first().value_or(refusal), nullptr);
  } catch (const InputError&) {
    throw;
  } catch (...) {
    const py::error_already_set error = as_python_error(std::current_exception());
    if (!error.matches(PyExc_Exception)) throw error;  // An interrupt outranks any refusal.
    if (log.first()) raise_refusal(*log.first(), &error);
    if (touched_fake_memory(error)) {
      raise_refusal(Refusal(Reason::StrayTensor, {}, {whereabouts.site_of(frames_of(error))}),
                    &error);
    }
    throw error;
  }
  if (log.first()) raise_refusal(*log.first(), nullptr);
  return capture;
}

}  // namespace fxx
