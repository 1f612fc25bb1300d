#include "fxx/export/capture.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "fxx/cpython/birth_watch.h"
#include "fxx/export/interceptors.h"
#include "fxx/export/module_slots.h"
#include "fxx/export/python_host.h"
#include "fxx/export/python_values.h"
#include "fxx/export/snapshot.h"
#include "fxx/export/state_changes.h"
#include "fxx/export/state_table.h"
#include "fxx/export/whereabouts.h"
#include "fxx/ir/refusal.h"
#include "fxx/record/recorder.h"
#include "fxx/shape/fake_tensor.h"

namespace fxx {
namespace {

void require_plain(py::handle tensor, const std::string& path) {
  static const py::handle lazy = import_forever("torch.nn.parameter", "UninitializedTensorMixin");
  if (is_instance(tensor, lazy))
    refuse(Reason::UnsupportedTensor, "the uninitialized tensor '" + path + "'");
  if (is_fake(as_tensor(tensor))) refuse(Reason::StrayTensor);
  if (!is_plain(as_tensor(tensor))) refuse(Reason::UnsupportedTensor, "the tensor '" + path + "'");
}

[[noreturn]] void refuse_leaf(py::handle leaf, const std::string& path) {
  refuse(Reason::UnsupportedValue,
         "'" + path + "', a " + qualified_type_name(py::type::handle_of(leaf)) + ',');
}

/// One export. Its members undo what they did to the process and the model, in reverse order.
class Session final : public PythonHost {
 public:
  Session(py::handle model, const ModuleTree& tree, Whereabouts& whereabouts, Capture& capture)
      : model_(model),
        tree_(tree),
        whereabouts_(whereabouts),
        capture_(capture),
        program_(capture.program),
        table_(capture),
        graph_(std::make_shared<Graph>()),
        snapshot_(model),
        births_(tensor_type()),
        recorder_(*graph_, *this) {}

  void run(const py::tuple& args, const py::dict& kwargs) {
    for (const auto& [path, module] : tree_.modules) {
      if (has_hooks(module, HookKind::Backward))
        refuse(Reason::BackwardHook, path.empty() ? "the model" : "'" + path + "'");
      slots_.speed_up(module);
    }
    lift_state();
    const auto [fake_args, fake_kwargs] = lift_arguments(args, kwargs);
    const py::object result = call_python(model_, fake_args, fake_kwargs);
    whereabouts_.at({});  // Lets go of the model's frames, and so of its local variables.

    Stack results = collect_outputs(result);
    recorder_.touch(results);
    const Stack new_state = collect_rebound_state();
    results.insert(results.begin(), new_state.begin(), new_state.end());
    recorder_.finish(results);
    note_changed_arguments();

    program_.graph = graph_;
    program_.sensitivity = recorder_.sensitivity();
  }

 private:
  Origin origin() override {
    const py::gil_scoped_acquire gil;
    return whereabouts_.now();
  }

  Node* lift_constant(const at::Tensor& real, bool literal, const AddInput& add_input) override {
    const py::gil_scoped_acquire gil;
    const py::handle object = python_object_of(real);
    // A meta tensor has no values that could go stale.
    if (!literal && !real.is_meta() && births_.is_new(object)) refuse(Reason::UnknownOrigin);
    const std::optional<std::string> held = snapshot_.path_of(object);
    const std::string path =
        table_.free_path(held ? *held : "lifted_tensor_" + std::to_string(lifted_tensors_++));
    Node* placeholder = add_input(placeholder_name(StateKind::Constant, path));
    add_state({StateKind::Constant, false, path, to_python(real)}, placeholder);
    return placeholder;
  }

  void add_state(const ModuleTree::Tensor& tensor, const Node* placeholder) {
    state_of_[tensor.object.ptr()].push_back(program_.state.size());
    table_.add(tensor, placeholder);
  }

  void lift_state() {
    for (const ModuleTree::Tensor& tensor : tree_.tensors) table_.reserve(tensor.path);
    for (const StateKind kind : {StateKind::Parameter, StateKind::Buffer}) {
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

  std::pair<py::tuple, py::dict> lift_arguments(const py::tuple& args, const py::dict& kwargs) {
    py::tuple fake_args(args.size());
    for (size_t i = 0; i < args.size(); ++i) {
      fake_args[i] = lift_argument(args[i], program_.positional.at(i));
    }
    py::dict fake_kwargs;
    for (const auto [name, value] : kwargs) fake_kwargs[name] = lift_argument(value, py::str(name));
    return {fake_args, fake_kwargs};
  }

  py::object lift_argument(py::handle example, std::string name) {
    Leaves leaves;
    const TreeSpec& spec =
        program_.arguments.emplace_back(TreeSpec::flatten(example, std::move(name), leaves));
    std::vector<std::string> paths;
    spec.append_leaf_paths(paths);
    for (size_t i = 0; i < leaves.size(); ++i) leaves[i] = lift_leaf(leaves[i], paths[i]);
    std::span<const py::object> remaining = leaves;
    py::object fake = spec.unflatten(remaining);
    fake_arguments_.push_back({fake, std::move(leaves)});
    return fake;
  }

  py::object lift_leaf(const py::object& leaf, const std::string& path) {
    const py::object type = borrow(py::type::handle_of(leaf));
    if (is_tensor(leaf)) {
      require_plain(leaf, path);
      const at::Tensor fake = recorder_.add_input(placeholder_name(path), as_tensor(leaf));
      program_.inputs.push_back({path, recorder_.node_of(fake), type, {}});
      return python_twin(fake, leaf);
    }
    if (!is_constant(leaf)) refuse_leaf(leaf, path);
    Node* placeholder = graph_->placeholder(placeholder_name(path));
    if (const c10::IValue value = to_ivalue(leaf); value.isScalar())
      placeholder->value = Value(value.toScalar());
    program_.inputs.push_back({path, placeholder, type, leaf});
    return leaf;
  }

  Stack collect_outputs(const py::object& result) {
    Leaves leaves;
    program_.output = TreeSpec::flatten(result, "output", leaves);
    Stack outputs;
    for (const py::object& leaf : leaves) {
      if (!is_tensor(leaf) && !is_symbolic_number(leaf) && !is_constant(leaf)) {
        std::vector<std::string> paths;
        program_.output.append_leaf_paths(paths);
        refuse_leaf(leaf, paths[outputs.size()]);
      }
      outputs.push_back(to_ivalue(leaf));
    }
    return outputs;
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
      for (const size_t state : state_of_[before.ptr()]) {
        if (!everywhere) refuse(Reason::SharedState, "'" + path + "'");
        program_.rebound.push_back(state);
        values.emplace_back(as_tensor(after));
      }
    }
    return values;
  }

  void note_changed_arguments() {
    for (size_t i = 0; i < fake_arguments_.size(); ++i) {
      const std::string& name = program_.arguments[i].path();
      Leaves now;
      TreeSpec::flatten(fake_arguments_[i].tree, name, now);
      const auto same = [](const py::object& a, const py::object& b) { return a.is(b); };
      if (!std::ranges::equal(now, fake_arguments_[i].leaves, same))
        capture_.dropped_effects.push_back(name);
    }
  }

  struct FakeArgument {
    py::object tree;
    Leaves leaves;
  };

  py::handle model_;
  const ModuleTree& tree_;
  Whereabouts& whereabouts_;
  Capture& capture_;
  Program& program_;
  StateTable table_;
  ska::flat_hash_map<const PyObject*, c10::SmallVector<size_t, 1>> state_of_;
  size_t lifted_tensors_ = 0;
  std::vector<FakeArgument> fake_arguments_;
  std::shared_ptr<Graph> graph_;

  Snapshot snapshot_;
  ModuleSlots slots_;
  BirthWatch births_;
  Interceptors interceptors_;
  Recorder recorder_;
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
                PositionalNames positional) {
  const CollectorPause pause;
  std::optional<ModuleTree> tree;
  std::optional<Whereabouts> whereabouts;
  const RefusalLog log([&] {
    const py::gil_scoped_acquire gil;
    return whereabouts ? whereabouts->now() : Origin();
  });
  Capture capture;
  capture.program.positional = std::move(positional);
  const auto restore_modes = c10::make_scope_exit([modes = ModeStates()] { modes.restore(); });
  try {
    tree.emplace(model);
    Session(model, *tree, whereabouts.emplace(*tree), capture).run(args, kwargs);
  } catch (const Refusal& refusal) {
    raise_refusal(log.first().value_or(refusal), nullptr);
  } catch (...) {
    const py::error_already_set error = as_python_error(std::current_exception());
    if (!error.matches(PyExc_Exception)) throw error;  // An interrupt outranks any refusal.
    if (log.first()) raise_refusal(*log.first(), &error);
    if (whereabouts && touched_fake_memory(error)) {
      raise_refusal(Refusal(Reason::StrayTensor, {}, whereabouts->at(frames_of(error))), &error);
    }
    throw error;
  }
  if (log.first()) raise_refusal(*log.first(), nullptr);
  return capture;
}

}  // namespace fxx
