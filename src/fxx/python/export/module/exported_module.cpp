#include "fxx/python/export/module/exported_module.h"

#include <pybind11/stl.h>

#include "fxx/interpreter/conditions.h"
#include "fxx/interpreter/input_check.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/cpython/collector.h"
#include "fxx/python/export/capture/argument_attributes.h"
#include "fxx/python/export/capture/module_calls.h"
#include "fxx/python/export/module/python_program.h"
#include "fxx/record/recorder.h"
#include "fxx/shape/fake_tensor.h"

namespace fxx {
namespace {

/// The usual place is tried first. Tools such as pruning move things, and `getattr` finds them.
py::object look_up(py::handle module, const py::dict& usual, py::handle name) {
  PyObject* found = PyDict_GetItem(usual.ptr(), name.ptr());
  return found != nullptr ? borrow(found) : py::getattr(module, name);
}

std::vector<py::object> find_owners(const PythonProgram& program, py::handle root) {
  std::vector<py::object> owners = {borrow(root)};
  owners.reserve(program.owners.entries().size());
  for (const auto& [parent, name] : std::span(program.owners.entries()).subspan(1))
    owners.push_back(look_up(owners[parent], children_of(owners[parent]), name));
  return owners;
}

/// `values` are those of the last inputs.
void check_conditions(const PythonProgram& program, const Program& variant,
                      c10::ArrayRef<c10::IValue> values) {
  if (variant.sensitivity.autocast && !program.modes.autocast_unchanged()) {
    throw InputError(
        "autocast is not as it was when the program was exported, and the model depends on the "
        "dtypes of its tensors. Export it under the autocast that you will call it with");
  }
  if (const std::optional<std::string> unmet = find_unmet_condition(variant, values))
    throw InputError(*unmet);
  for (const Condition& condition : variant.conditions) {
    if (condition.kind != Condition::Kind::Attribute) continue;
    for (const c10::IValue& tensor : subjects_of(condition, variant, values)) {
      if (const auto question = changed_attribute(condition, to_python(tensor)))
        throw InputError(explain_unmet(condition, *question));
    }
  }
  // A program that is being recorded inherits what this one depends on.
  if (Recorder* recorder = Recorder::listening()) {
    recorder->sensitivity().include(variant.sensitivity);
    for (const Condition& condition : variant.conditions)
      recorder->host().note_condition(condition, subjects_of(condition, variant, values));
  }
}

void check_inputs(const Program& program, size_t first, c10::ArrayRef<c10::IValue> values) {
  if (const auto misfit = find_misfit(program, first, values)) throw InputError(*misfit);
}

/// For state that the user may have replaced with tensors of any other size or kind.
void check_layouts(const Program& program, const Stack& state) {
  const InputCheck check(program.dimensions, /*strides_matter=*/true);
  for (size_t i = 0; i < state.size(); ++i) {
    const TensorSpec* recorded = program.inputs[i].placeholder->value.tensor();
    if (recorded == nullptr || !state[i].isTensor()) continue;
    const at::Tensor& tensor = state[i].toTensor();
    if (!is_plain(tensor) ||
        (tensor.is_contiguous() && tensor.sym_sizes() != c10::SymIntArrayRef(recorded->sizes)))
      continue;
    TensorSpec spec = *recorded;
    spec.dtype = tensor.scalar_type();
    spec.device = tensor.device();
    if (const InputCheck::Mismatch reason = check.mismatch(tensor, spec))
      throw InputError(c10::str("the module's '", program.inputs[i].path, "' ", *reason));
  }
}

/// Stores the new state, and rebuilds the model's result from the rest.
py::object deliver(const PythonProgram& program, const std::vector<Program::Update>& updates,
                   const std::vector<py::object>& owners, const Leaves& results) {
  for (size_t i = 0; i < updates.size(); ++i) {
    if (updates[i].in_place) continue;
    const PythonProgram::StateSlot& place = program.state[updates[i].input];
    member_dict(owners[place.owner], program.flat.inputs[updates[i].input].kind)[place.name] =
        results[i];
  }
  auto outputs = std::span<const py::object>(results).subspan(updates.size());
  return program.signature.output.unflatten(outputs);
}

/// For a module whose submodules may have been replaced. What it lacks is None.
Stack state_by_path(const PythonProgram& program, py::handle root) {
  Stack state;
  for (const PythonProgram::StateSlot& place : program.state) {
    auto held = borrow(root);
    for (const py::handle name : place.path.attr("split")("."))
      held = py::getattr(held, name, py::none());
    state.push_back(to_ivalue(held));
  }
  return state;
}

}  // namespace

Stack execute(c10::function_ref<Stack()> work) {
  Stack results;
  try {
    run_without_gil([&] { results = work(); });
  } catch (const NodeError& context) {
    py::error_already_set error =
        as_python_error(dynamic_cast<const std::nested_exception&>(context).nested_ptr());
    hooks().add_context(error.value(), context.describe());
    throw error;
  }
  return results;
}

void populate(const PythonProgram& program, py::handle root, const py::dict& tensors) {
  const CollectorPause pause;
  fill(root, hooks().Holder, program.owners, program.flat, program.state, tensors);
  program.executable();
}

Stack bind_inputs(const PythonProgram& program, py::handle root, const py::tuple& args,
                  const py::dict& kwargs) {
  Stack arguments = to_values(program.signature.bind(args, kwargs));
  check_inputs(program.flat, program.state.size(), arguments);
  const bool strides_matter = program.flat.sensitivity.strides;
  const bool needs_state = !root.is_none() && (strides_matter || !program.flat.conditions.empty());
  Stack inputs = needs_state ? state_by_path(program, root) : Stack();
  if (strides_matter) check_layouts(program.flat, inputs);
  if (needs_state) inputs.insert(inputs.end(), arguments.begin(), arguments.end());
  check_conditions(program, program.flat, needs_state ? inputs : arguments);
  return arguments;
}

Stack bind_arguments(const PythonProgram& program, const py::tuple& args, const py::dict& kwargs) {
  Stack arguments = to_values(program.signature.bind(args, kwargs));
  const Program& variant = variant_of(program.flat, select_variant(program.flat, arguments));
  check_inputs(variant, program.state.size(), arguments);
  check_conditions(program, variant, arguments);
  return arguments;
}

py::object call_module(const PythonProgram& program, py::handle root, const py::tuple& args,
                       const py::dict& kwargs) {
  const Stack arguments = to_values(program.signature.bind(args, kwargs));
  const std::vector<py::object> owners = find_owners(program, root);
  Stack inputs;
  inputs.reserve(program.flat.inputs.size());
  for (const PythonProgram::StateSlot& place : program.state) {
    const py::handle owner = owners[place.owner];
    inputs.push_back(to_ivalue(
        look_up(owner, member_dict(owner, program.flat.inputs[inputs.size()].kind), place.name)));
  }
  inputs.insert(inputs.end(), arguments.begin(), arguments.end());
  const size_t index = select_variant(program.flat, inputs);
  const Program& variant = variant_of(program.flat, index);
  check_inputs(variant, program.state.size(), arguments);
  check_inputs(variant, 0, c10::ArrayRef(inputs).slice(0, program.state.size()));
  check_conditions(program, variant, inputs);
  if (const auto shared = find_shared_update(variant, inputs)) throw InputError(*shared);

  const Executable& executable = program.executable(index);
  const auto observer = ModuleCalls::inner_calls_of(root);
  const Stack results = execute([&] {
    return observer ? executable.run(inputs, nullptr, observer) : executable.run(inputs);
  });
  return deliver(program, variant.updates, owners, to_leaves(results));
}

py::list flatten_arguments(const PythonProgram& program, py::handle root, const py::tuple& args,
                           const py::dict& kwargs) {
  return py::cast(to_leaves(bind_inputs(program, root, args, kwargs)));
}

py::object finish_call(const PythonProgram& program, py::handle root, const py::tuple& results) {
  const size_t count = results_of(*program.flat.graph).size();
  if (results.size() != count)
    throw py::value_error(c10::str("the model has ", count,
                                   " results, but the edited graph returns ", results.size()));
  return deliver(program, program.flat.updates,
                 program.flat.updates.empty() ? Leaves() : find_owners(program, root),
                 results.cast<Leaves>());
}

py::tuple call_graph(const PythonProgram& program, const py::tuple& inputs) {
  if (inputs.size() != program.flat.inputs.size())
    throw InputError(c10::str("the graph takes ", program.flat.inputs.size(), " inputs, but got ",
                              inputs.size()));
  const auto leaves = inputs.cast<Leaves>();
  program.signature.check(std::span(leaves).subspan(program.state.size()));
  const Stack values = to_values(leaves);
  // The results of another variant might stand for other updates.
  const size_t index = select_variant(program.flat, values);
  const bool fits =
      std::ranges::equal(variant_of(program.flat, index).updates, program.flat.updates, {},
                         &Program::Update::input, &Program::Update::input);
  const Program& variant = variant_of(program.flat, fits ? index : 0);
  check_inputs(variant, 0, values);
  check_conditions(program, variant, values);
  const Executable& executable = program.executable(fits ? index : 0);
  return to_python(c10::ivalue::Tuple::create(execute([&] { return executable.compute(values); })));
}

}  // namespace fxx
