#include "fxx/export/exported_module.h"

#include <algorithm>
#include <array>

#include "fxx/export/python_values.h"
#include "fxx/record/recorder.h"
#include "fxx/runtime/input_check.h"

namespace fxx {
namespace {

py::dict attributes(py::handle module) {
  return own<py::dict>(PyObject_GenericGetDict(module.ptr(), nullptr));
}

py::handle children_key() {
  static const py::handle key = interned("_modules");
  return key;
}

/// The dict in which a module keeps state of a kind.
py::dict shelf(py::handle module, StateKind kind) {
  static const std::array keys = {interned("_parameters"), interned("_buffers")};
  if (kind == StateKind::Constant) return attributes(module);
  return attributes(module)[keys.at(static_cast<size_t>(kind))];
}

py::object blank_holder(py::handle training) {
  static const py::handle type = import_forever("fxx.export._support", "Holder");
  static const py::handle mode = interned("training");
  static const std::array shelves = {interned("_parameters"), interned("_buffers"), children_key()};
  py::object holder = own(PyBaseObject_Type.tp_new(as_type(type), py::tuple().ptr(), nullptr));
  const py::dict held = attributes(holder);
  held[mode] = training;
  for (const py::handle key : shelves) held[key] = py::dict();
  return holder;
}

/// The usual place is tried first. Tools such as pruning move things, and `getattr` finds them.
py::object look_up(py::handle module, const py::dict& usual, py::handle name) {
  PyObject* found = PyDict_GetItem(usual.ptr(), name.ptr());
  return found != nullptr ? borrow(found) : py::getattr(module, name);
}

std::vector<py::object> find_owners(const Program& program, py::handle root) {
  std::vector<py::object> owners = {borrow(root)};
  owners.reserve(program.owners.size());
  for (const auto& [parent, name] : std::span(program.owners).subspan(1)) {
    owners.push_back(look_up(owners[parent], attributes(owners[parent])[children_key()], name));
  }
  return owners;
}

std::string describe(py::handle value) {
  if (is_constant(value)) return py::repr(value);
  return "a " + std::string(py::str(py::type::handle_of(value).attr("__name__")));
}

std::optional<std::string> tensor_mismatch(const Program& program, py::handle value,
                                           const Node& placeholder) {
  if (!is_tensor(value))
    return "is " + describe(value) + ", but the program was exported with a tensor";
  return find_mismatch(as_tensor(value), *placeholder.value.tensor(), program.sensitivity.strides);
}

/// A subclass may change what operators do, and the graph holds what the example's class did.
bool behaves_alike(py::handle type, py::handle exported) {
  static const py::handle parameter = import_forever("torch.nn", "Parameter");
  const auto ordinary = [](py::handle t) { return t.is(tensor_type()) || t.is(parameter); };
  return type.is(exported) || (ordinary(type) && ordinary(exported));
}

std::optional<std::string> input_mismatch(const Program& program, py::handle value,
                                          const Program::Input& input) {
  const py::handle type = py::type::handle_of(value);
  if (input.constant) {
    // `repr` tells -0.0 from 0.0, and finds NaN equal to itself.
    const bool same = value.is(input.constant) ||
                      (type.is(input.type) && py::repr(value).equal(py::repr(input.constant)));
    if (same) return std::nullopt;
    return "is " + describe(value) + ", but the program was exported with " +
           describe(input.constant) + ". Only tensors may vary between calls";
  }
  if (is_tensor(value) && !behaves_alike(type, input.type)) {
    return "is " + describe(value) + ", but the program was exported with a " +
           std::string(py::str(input.type.attr("__name__")));
  }
  return tensor_mismatch(program, value, *input.placeholder);
}

/// The checked leaves of a call's arguments. Any argument may come by position or by name.
Leaves bind_arguments(const Program& program, const py::tuple& args, const py::dict& kwargs) {
  std::vector<py::handle> values(program.arguments.size());
  const auto give = [&](const std::string& name, py::handle value) {
    const auto argument = std::ranges::find(program.arguments, name, &TreeSpec::path);
    if (argument == program.arguments.end()) {
      throw InputError("got the argument '" + name + "', but the program was exported without it");
    }
    py::handle& slot = values[argument - program.arguments.begin()];
    if (slot) throw InputError("got two values for the argument '" + name + "'");
    slot = value;
  };
  for (size_t i = 0; i < args.size(); ++i) give(program.positional.at(i), args[i]);
  for (const auto [name, value] : kwargs) give(py::str(name), value);

  Leaves leaves;
  for (size_t i = 0; i < values.size(); ++i) {
    if (!values[i])
      throw InputError("the argument '" + program.arguments[i].path() + "' is missing");
    program.arguments[i].match(values[i], leaves);
  }
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (const auto mismatch = input_mismatch(program, leaves[i], program.inputs[i]))
      throw InputError("the argument '" + program.inputs[i].path + "' " + *mismatch);
  }
  return leaves;
}

void check_modes(const Program& program) {
  if (program.sensitivity.autocast && !program.modes.autocast_unchanged()) {
    throw InputError(
        "autocast is not as it was when the program was exported, and the model depends on the "
        "dtypes of its tensors. Export it under the autocast that you will call it with");
  }
  // A program that is being recorded inherits what this one depends on.
  if (Recorder* recorder = Recorder::listening())
    recorder->sensitivity().include(program.sensitivity);
}

/// The node's own exception keeps its type, and its message says where it arose.
[[noreturn]] void raise_in_context(const NodeError& context) {
  py::error_already_set error =
      as_python_error(dynamic_cast<const std::nested_exception&>(context).nested_ptr());
  import_forever("fxx.export._errors", "add_context")(error.value(), context.what());
  throw error;
}

Stack execute(const Program& program, const Stack& inputs) {
  const Executor& executor = program.executor();
  Stack results;
  try {
    run_without_gil([&] { results = executor.run(inputs); });
  } catch (const NodeError& error) {
    raise_in_context(error);
  }
  return results;
}

/// Stores the new state, and rebuilds the model's result from the rest.
py::object deliver(const Program& program, const std::vector<py::object>& owners,
                   const Leaves& results) {
  for (size_t i = 0; i < program.rebound.size(); ++i) {
    const Program::State& state = program.state[program.rebound[i]];
    shelf(owners[state.owner], state.kind)[state.name] = results[i];
  }
  auto outputs = std::span<const py::object>(results).subspan(program.rebound.size());
  return program.output.unflatten(outputs);
}

}  // namespace

void populate(const Program& program, py::handle root, const py::dict& state_dict,
              const py::dict& constants) {
  const CollectorPause pause;
  const py::object training = root.attr("training");
  std::vector<py::object> owners = {borrow(root)};
  for (const auto& [parent, name] : std::span(program.owners).subspan(1)) {
    owners.push_back(blank_holder(training));
    attributes(owners[parent])[children_key()][name] = owners.back();
  }
  for (const Program::State& state : program.state) {
    const py::handle owner = owners[state.owner];
    shelf(owner, state.kind)[state.name] = (state.persistent ? state_dict : constants)[state.path];
    if (state.kind == StateKind::Buffer && !state.persistent) {
      owner.attr("_non_persistent_buffers_set").attr("add")(state.name);
    }
  }
  program.executor();
}

py::object call_module(const Program& program, py::handle root, const py::tuple& args,
                       const py::dict& kwargs) {
  check_modes(program);
  const Leaves leaves = bind_arguments(program, args, kwargs);
  const std::vector<py::object> owners = find_owners(program, root);

  Stack inputs;
  inputs.reserve(program.state.size() + leaves.size());
  for (const Program::State& state : program.state) {
    const py::handle owner = owners[state.owner];
    const py::object value = look_up(owner, shelf(owner, state.kind), state.name);
    if (const auto mismatch = tensor_mismatch(program, value, *state.placeholder)) {
      throw InputError("the module's '" + std::string(state.path) + "' " + *mismatch);
    }
    inputs.emplace_back(as_tensor(value));
  }
  for (size_t i = 0; i < leaves.size(); ++i) {
    inputs.push_back(program.inputs[i].constant ? c10::IValue()
                                                : c10::IValue(as_tensor(leaves[i])));
  }

  Leaves results;
  for (const c10::IValue& result : execute(program, inputs)) results.push_back(to_python(result));
  return deliver(program, owners, results);
}

py::list flatten_arguments(const Program& program, const py::tuple& args, const py::dict& kwargs) {
  check_modes(program);
  py::list leaves;
  for (const py::object& leaf : bind_arguments(program, args, kwargs)) leaves.append(leaf);
  return leaves;
}

py::object finish_call(const Program& program, py::handle root, const py::tuple& results) {
  const size_t count = program.graph->last()->args().front().sequence()->items.size();
  if (results.size() != count)
    throw py::value_error(c10::str("the model has ", count,
                                   " results, but the edited graph returns ", results.size()));
  Leaves leaves;
  for (const py::handle result : results) leaves.push_back(borrow(result));
  return deliver(program, program.rebound.empty() ? Leaves() : find_owners(program, root), leaves);
}

py::tuple call_graph(const Program& program, const py::tuple& inputs) {
  const size_t state_count = program.state.size();
  if (inputs.size() != state_count + program.inputs.size()) {
    throw InputError(c10::str("the graph takes ", state_count + program.inputs.size(),
                              " inputs, but got ", inputs.size()));
  }
  check_modes(program);
  Stack values;
  for (const py::handle input : inputs) {
    const size_t i = values.size();
    const bool is_state = i < state_count;
    const Node& placeholder =
        *(is_state ? program.state[i].placeholder : program.inputs[i - state_count].placeholder);
    if (const auto mismatch =
            is_state ? tensor_mismatch(program, input, placeholder)
                     : input_mismatch(program, input, program.inputs[i - state_count])) {
      throw InputError("the input '" + placeholder.name().str() + "' " + *mismatch);
    }
    values.push_back(to_ivalue(input));
  }
  return to_python(c10::ivalue::Tuple::create(execute(program, values)));
}

}  // namespace fxx
