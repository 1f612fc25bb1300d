#include "fxx/python/export/capture/module_calls.h"

#include <ATen/core/function_schema.h>
#include <c10/util/ScopeExit.h>

#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/export/watch/code_facts.h"
#include "fxx/python/model/module_tree.h"

namespace fxx {
namespace {

thread_local ModuleCalls* active = nullptr;

/// What calls the `__call__` of any class that is written in Python.
ternaryfunc usual_call() {
  static const ternaryfunc call = as_type(import_forever("torch.nn", "Module"))->tp_call;
  return call;
}

py::handle buffer_hooks() {
  static const py::handle hooks =
      import_forever("torch.nn.modules.module", "_global_buffer_registration_hooks");
  return hooks;
}

bool has_code(PyObject* function, py::handle code) {
  return function != nullptr && PyFunction_Check(function) &&
         PyFunction_GET_CODE(function) == code.ptr();
}

/// Whether `__call__` would only go on to `forward`. Going there at once saves two Python frames.
bool only_runs_forward(py::handle module) {
  const py::handle inner = hooks().MODULE_CALL_CODE;
  static const py::handle call = interned("__call__");
  static const py::handle call_impl = interned("_call_impl");
  static const py::handle compiled = interned("_compiled_call_impl");
  PyTypeObject* type = Py_TYPE(module.ptr());
  return has_code(_PyType_Lookup(type, call.ptr()), hooks().MODULE_WRAPPER_CODE) &&
         has_code(_PyType_Lookup(type, call_impl.ptr()), inner) &&
         is_pytorchs(CodeFacts::of(inner).author) && !own_attribute(module, call_impl) &&
         module.attr(compiled).is_none() && !has_hooks(module, HookKind::Any) &&
         !has_global_hooks();
}

py::object call_as_usual(py::handle module, const py::tuple& args, py::handle kwargs) {
  static const py::handle forward = interned("forward");
  if (only_runs_forward(module)) return call_python(py::object(module.attr(forward)), args, kwargs);
  return own(usual_call()(module.ptr(), args.ptr(), kwargs.ptr()));
}

}  // namespace

ModuleCalls::ModuleCalls(const ModuleTree& tree, std::set<std::string> preserved,
                         Recorder& recorder, PythonProgram& program)
    : preserved_(std::move(preserved)), recorder_(recorder), program_(program), aliases_(recorder) {
  static const py::handle hook =
      py::cpp_function([](py::handle module, const std::string& name, py::handle value) {
        if (active != nullptr) active->on_assignment(module, name, value);
      }).release();
  modules_.reserve(tree.modules.size());
  for (const auto& [path, object] : tree.modules) {
    const auto [type, is_new] = types_.try_emplace(Py_TYPE(object.ptr()));
    if (is_new)
      type->second = {py::type::of(object), qualified_type_name(py::type::handle_of(object))};
    modules_.emplace(object.ptr(), Module{&path, &type->second.second});
  }
  buffer_hooks()["fxx"] = hook;
  for (const auto& [type, held] : types_) {
    if (type->tp_call == usual_call()) type->tp_call = divert;
  }
  active = this;
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has looked up both statics.
ModuleCalls::~ModuleCalls() {
  active = nullptr;
  for (const auto& [type, held] : types_) {
    if (type->tp_call == divert) type->tp_call = usual_call();
  }
  if (PyObject_DelItemString(buffer_hooks().ptr(), "fxx") < 0) PyErr_Clear();
}

std::shared_ptr<const ModuleCall> ModuleCalls::current() {
  return active != nullptr ? active->innermost_ : nullptr;
}

py::handle ModuleCalls::original_of(py::handle tensor) {
  return active != nullptr ? active->aliases_.original_of(tensor) : tensor;
}

void ModuleCalls::note_key(py::handle tensor) {
  if (active != nullptr) active->aliases_.note_key(tensor);
}

py::object ModuleCalls::separate(py::object result, const ResultAliases::Given& given) {
  const bool applies =
      active != nullptr && given.node != nullptr && Recorder::listening() == &active->recorder_;
  return applies ? active->aliases_.separate(std::move(result), {given}) : result;
}

std::function<void(const Node&, const Stack&)> ModuleCalls::inner_calls_of(py::handle module) {
  if (active == nullptr || !active->is_recording() || !active->innermost_) return {};
  const auto found = active->modules_.find(module.ptr());
  if (found == active->modules_.end() || *found->second.path != active->innermost_->path) return {};
  const Graph& graph = active->recorder_.graph();
  return [&graph, last = graph.last(), known = Rebased()](const Node& ran, const Stack&) mutable {
    for (Node* node = last->next(); node != graph.root(); node = node->next()) {
      if (!node->is_call()) continue;
      node->origin.module = active->rebase(ran.origin.module.get(), known);
      active->recorder_.host().note_measure(*node);  // The inner graph may hold its sizes.
    }
    last = graph.last();
  };
}

std::shared_ptr<const ModuleCall> ModuleCalls::rebase(const ModuleCall* inner, Rebased& known) {
  if (inner == nullptr || inner->path.empty()) return innermost_;
  if (const auto found = known.find(inner); found != known.end()) return found->second;
  const std::string& base = innermost_->path;
  const std::string path = base.empty() ? inner->path : base + '.' + inner->path;
  ModuleCall call{rebase(inner->caller.get(), known), path, inner->type, inner_calls_[path]++};
  return known[inner] = std::make_shared<ModuleCall>(std::move(call));
}

PyObject* ModuleCalls::divert(PyObject* module, PyObject* args, PyObject* kwargs) {
  // One that is no registered submodule has no path.
  if (active == nullptr || active->modules_.count(module) == 0)
    return usual_call()(module, args, kwargs);
  return guarded([&] {
    return active->call(active->modules_.at(module), module, borrow<py::tuple>(args), kwargs);
  });
}

/// What happens in a branch, or in a function that is one node, leaves no nodes to tell it by.
bool ModuleCalls::is_recording() const {
  return Recorder::listening() == &recorder_ && !recorder_.is_in_subgraph();
}

py::object ModuleCalls::call(Module& module, py::handle self, const py::tuple& args,
                             py::handle kwargs) {
  const auto run = [&] { return call_as_usual(self, args, kwargs); };
  if (is_recording()) recorder_.modes().sync();
  const auto leave = c10::make_scope_exit([this, caller = innermost_] { innermost_ = caller; });
  innermost_ = std::make_shared<ModuleCall>(
      ModuleCall{innermost_, *module.path, *module.type, module.calls++});
  if (module.path->empty() || Recorder::listening() != &recorder_) return run();
  if (recorder_.is_in_subgraph()) {
    // Only its nodes tell that a branch has called it.
    const size_t nodes = recorder_.graph().id_limit();
    py::object result = run();
    if (recorder_.graph().id_limit() == nodes && is_tensor(result))
      ResultAliases::pass_through(as_tensor(result));
    return result;
  }

  std::vector<Program::SubmoduleCall>& calls = program_.flat.calls;
  const size_t index = calls.size();
  const bool preserved = preserved_.contains(*module.path);
  Arguments values;
  if (preserved) {
    values = arguments_for(program_.preserved[index].learn(
        self, args, kwargs ? borrow<py::dict>(kwargs) : py::dict()));
  } else {
    collect_tensors(args, values);
    if (kwargs) collect_tensors(kwargs, values);
  }
  calls.push_back({innermost_, recorder_.graph().last(), std::exchange(values, {}), {}, preserved});
  const size_t first_id = recorder_.graph().id_limit();
  const size_t moves = recorder_.bindings().move_count();

  const ResultAliases::Givens givens = aliases_.given(args, kwargs);
  py::object result = run();
  recorder_.modes().sync();
  result = aliases_.separate(std::move(result), givens);
  if (preserved) {
    Leaves leaves;
    program_.preserved[index].output = TreeSpec::flatten(result, "output", leaves);
    values = arguments_for(leaves);
  } else {
    collect_tensors(result, values);
  }
  // A conversion that changed nothing must not make the caller's tensor a result of this call.
  recorder_.bindings().move_back(moves, [&](const Node& from, const Node& to) {
    const Operator* op = operator_of(to);
    return (from.id() < first_id || from.opcode() == Opcode::Placeholder) && op != nullptr &&
           !op->schema().is_mutable() && std::ranges::count(values, &to, &Argument::node) == 0;
  });
  calls[index].outputs = std::move(values);
  return result;
}

void ModuleCalls::collect_tensors(py::handle tree, Arguments& nodes, int depth) {
  constexpr int kMaxDepth = 4;
  if (is_tensor(tree)) {
    Node* node = recorder_.node_of(as_tensor(tree));
    if (node != nullptr && std::ranges::count(nodes, node, &Argument::node) == 0)
      nodes.emplace_back(node);
  } else if (depth < kMaxDepth && (PyTuple_Check(tree.ptr()) || PyList_Check(tree.ptr()))) {
    for (const py::handle item : items_of(tree)) collect_tensors(item, nodes, depth + 1);
  } else if (depth < kMaxDepth && PyDict_Check(tree.ptr())) {
    for (const auto [key, item] : borrow<py::dict>(tree)) collect_tensors(item, nodes, depth + 1);
  }
}

Arguments ModuleCalls::arguments_for(const Leaves& leaves) {
  Arguments values;
  for (const py::object& leaf : leaves) {
    if (is_symbolic_number(leaf)) recorder_.keep_input_sizes();
    values.push_back(recorder_.argument(to_ivalue(leaf)));
  }
  return values;
}

void ModuleCalls::on_assignment(py::handle module, const std::string& name, py::handle value) {
  Program& flat = program_.flat;
  if (!is_recording() || !is_tensor(value) || modules_.count(module.ptr()) == 0) return;
  for (size_t i = buffers_.empty() ? flat.state_count() : 0; i-- > 0;)
    buffers_.emplace(flat.inputs[i].path, i);
  const std::string& owner = *modules_.at(module.ptr()).path;
  const auto buffer = buffers_.find(owner.empty() ? name : owner + '.' + name);
  const Node* node = recorder_.node_of(as_tensor(value));
  if (buffer == buffers_.end() || node == nullptr) return;
  // `self.total += x` assigns the tensor that is there already.
  if (registered_member(module, py::str(name)).is(value)) return;
  assigned_[buffer->second] = as_tensor(value);
  flat.assignments.push_back(
      {buffer->second, node, recorder_.graph().last(), innermost_, flat.calls.size()});
}

void ModuleCalls::finish(c10::function_ref<at::Tensor(size_t input)> final_value) {
  Program& flat = program_.flat;
  // The model may also have assigned behind the back of `nn.Module`.
  std::erase_if(flat.assignments, [&](const Program::Assignment& assignment) {
    return !final_value(assignment.input).is_same(assigned_.at(assignment.input));
  });
  aliases_.finish(flat);
  const auto revive = [](const Node*& after) {
    after = after->erased() ? after->previous() : after;
  };
  for (Program::Assignment& assignment : flat.assignments) revive(assignment.after);
  for (Program::SubmoduleCall& call : flat.calls) revive(call.after);
}

}  // namespace fxx
