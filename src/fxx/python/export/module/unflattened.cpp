#include "fxx/python/export/module/unflattened.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/ScopeExit.h>

#include <ranges>

#include "fxx/interpreter/input_check.h"
#include "fxx/passes/unflatten.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/cpython/collector.h"
#include "fxx/python/export/module/exported_module.h"
#include "fxx/python/export/module/python_program.h"
#include "fxx/python/model/module_tree.h"
#include "fxx/record/recorder.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

constexpr const char* kKeepArguments =
    ". To keep its own arguments, name it in preserve_module_call_signature";

/// The unit that a parent's graph is calling through Python, until its module's `forward` begins.
thread_local const Unit* called = nullptr;

py::handle unit_key() {
  static const py::handle key = interned("_fxx_unit");
  return key;
}

py::handle owner_key() {
  static const py::handle key = interned(std::string(kOwnerAttribute).c_str());
  return key;
}

/// What is at a dotted path. Texts last forever, and so do their parts.
py::object find(py::handle module, const std::string& text) {
  static auto& paths = *new std::unordered_map<const std::string*, std::vector<py::handle>>;
  std::vector<py::handle>& parts = paths[&text];
  if (parts.empty()) {
    for (const auto& part : std::views::split(text, '.'))
      parts.push_back(interned(std::string(part.begin(), part.end()).c_str()));
  }
  // The module of a later call has only what the user has put into it.
  const py::handle owner = own_attribute(module, owner_key());
  py::object found =
      borrow(owner && !parts.empty() && !registered_member(module, parts[0]) ? owner : module);
  for (const py::handle part : parts) {
    if (part.is(owner_key())) continue;
    const py::handle member = registered_member(found, part);
    found = member ? borrow(member) : found.attr(part);
  }
  return found;
}

/// Whether calling the module would do nothing but run its unit.
bool only_runs_unit(py::handle module) {
  const auto is_set = [](py::handle value) {
    return value && (!PyDict_Check(value.ptr()) || PyDict_GET_SIZE(value.ptr()) > 0);
  };
  return Recorder::listening() == nullptr && !c10::impl::TorchDispatchModeTLS::any_modes_set() &&
         !has_global_hooks() &&
         std::ranges::none_of(items_of(hooks().OWN_DETOURS),
                              [&](py::handle name) { return is_set(own_attribute(module, name)); });
}

c10::IValue bare_or_tuple(Stack results) {
  return results.size() == 1 ? std::move(results[0])
                             : c10::ivalue::Tuple::create(std::move(results));
}

}  // namespace

struct Unit::Family {
  py::object holder;
  const PythonProgram& program;
  std::vector<ModuleGraph> modules;
  std::vector<std::unique_ptr<const Executable>>
      executables;  ///< Made on first use, with the GIL held.

  const Signature* signature(size_t index) const {
    const std::optional<size_t>& call = modules[index].preserved;
    return call ? &program.preserved.at(*call) : nullptr;
  }
};

class Unit::Lookups final : public Environment {
 public:
  Lookups(const Unit& unit, py::handle module) : unit_(unit), module_(module) {}

  c10::IValue attribute(const Node& node) override {
    const py::gil_scoped_acquire gil;
    return to_ivalue(find(module_, node.path()));
  }

  c10::IValue call_module(const Node& node, Stack arguments) override {
    const py::gil_scoped_acquire gil;
    const py::object callee = find(module_, node.path());
    const auto& callees = unit_.family_->modules[unit_.index_].callees;
    const auto known = callees.find(std::get<Text>(node.target()));
    if (known == callees.end())
      return to_ivalue(callee(*to_python(c10::ivalue::Tuple::create(arguments))));

    const Unit meant(unit_.family_, known->second);
    if (const Signature* signature = meant.family_->signature(meant.index_)) {
      const auto [args, kwargs] = signature->unbind(to_leaves(arguments));
      Leaves leaves;
      signature->output.match(meant.call_from_parent(callee, args, kwargs), leaves);
      Stack results = to_values(leaves);
      meant.check_measured(arguments, results);
      return c10::ivalue::Tuple::create(std::move(results));
    }
    if (const Unit* found = of(callee);
        found != nullptr && *found == meant && only_runs_unit(callee))
      return bare_or_tuple(meant.run(callee, arguments, Caller::Parent));
    c10::IValue result = to_ivalue(meant.call_from_parent(
        callee, to_python(c10::ivalue::Tuple::create(arguments)), py::dict()));
    const bool is_several =
        results_of(meant.graph()).size() > 1 && (result.isTuple() || result.isList());
    meant.check_measured(arguments, is_several ? elements_of(result).vec() : Stack{result});
    return result;
  }

 private:
  const Unit& unit_;
  py::handle module_;
};

void Unit::populate(const py::object& program_object, py::handle root, const py::dict& tensors) {
  static const py::handle set_attribute = import_forever("builtins", "setattr");
  const CollectorPause pause;
  const auto& program = program_object.cast<const PythonProgram&>();
  Owners owners;
  for (const std::string& path : program.flat.modules) owners.add(path);
  const std::vector<PythonProgram::StateSlot> places = program.place_state(owners);
  std::vector<const void*> identities;
  identities.reserve(places.size());
  for (const PythonProgram::StateSlot& place : places)
    identities.push_back(py::object(tensors[place.path]).ptr());

  const auto family = std::make_shared<Family>(
      Family{program_object, program,
             unflatten(program.flat, identities,
                       std::make_shared<PythonFunction>(borrow(set_attribute)))});
  family->executables.resize(family->modules.size());
  for (const ModuleGraph& module : family->modules) {
    owners.add(module.path);
    owners.add(module.name);
  }
  const std::vector<py::object> objects =
      fill(root, hooks().InterpreterModule, owners, program.flat, places, tensors);
  for (size_t i = 0; i < family->modules.size(); ++i) {
    const ModuleGraph& module = family->modules[i];
    const py::object& owner = objects[owners.add(module.path)];
    const py::dict attributes = attributes_of(objects[owners.add(module.name)]);
    attributes[unit_key()] = Unit(family, i);
    if (module.name != module.path) attributes[owner_key()] = owner;
    if (module.reads_root || module.preserved) attributes_of(owner)[py::str(kRootAttribute)] = root;
  }
}

const Unit* Unit::of(py::handle module) {
  const py::handle unit = own_attribute(module, unit_key());
  return unit ? unit.cast<const Unit*>() : nullptr;
}

const Graph& Unit::graph() const {
  return edited_ ? *edited_ : *family_->modules[index_].graphs.front();
}

Unit Unit::with_graph(const Graph& edited) const {
  Unit unit(family_, index_);
  std::vector<Argument> copies;
  edited.verify();
  unit.edited_ = copy_graph(edited, copies);
  unit.edited_executable_ = std::make_shared<Executable>(Program::of(unit.edited_));
  return unit;
}

Stack Unit::run(py::handle module, const Stack& inputs, Caller caller) const {
  std::unique_ptr<const Executable>& shared = family_->executables[index_];
  if (!shared)
    shared = std::make_unique<Executable>(Program::of(family_->modules[index_].graphs.front()));
  const Executable& executable = edited_executable_ ? *edited_executable_ : *shared;
  for (const Text& path : family_->modules[index_].inlined)
    hooks().require_unchanged(find(module, path.str()), path.str());
  if (caller == Caller::Hooks) check_measured(inputs, {});
  Lookups lookups(*this, module);
  if (caller == Caller::User) return execute([&] { return executable.run(inputs, &lookups); });
  if (caller == Caller::Hooks)
    return execute([&] { return executable.compute_within(inputs, &lookups); });
  const py::gil_scoped_release released;
  return executable.compute_within(inputs, &lookups);
}

py::object Unit::call_from_parent(py::handle module, const py::tuple& args,
                                  const py::dict& kwargs) const {
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(called, this)] { called = outer; });
  return call_python(module, args, kwargs);
}

py::object Unit::call(py::handle module, const py::tuple& args, const py::dict& kwargs) const {
  const std::vector<ModuleGraph>& modules = family_->modules;
  const bool is_meant = called != nullptr && called->family_ == family_ &&
                        modules[called->index_].path == modules[index_].path;
  const Unit* meant = is_meant ? std::exchange(called, nullptr) : nullptr;
  if (index_ + 1 == modules.size()) {
    const PythonProgram& program = family_->program;
    return program.signature.output.rebuild(
        run(module, bind_inputs(program, module, args, kwargs), Caller::User));
  }
  if (modules[index_].preserved) return call_preserved(module, args, kwargs, meant);

  const Stack inputs = elements_of(to_ivalue(args)).vec();
  if (!kwargs.empty())
    throw InputError("the submodule '" + modules[index_].name + "' takes no keywords" +
                     kKeepArguments);
  if (meant == nullptr) check_alone(inputs);
  return to_python(
      bare_or_tuple(run(module, inputs, meant != nullptr ? Caller::Hooks : Caller::User)));
}

/// The graph may hold what the model made of the sizes, so only recorded ones are safe.
void Unit::check_alone(const Stack& inputs) const {
  const ModuleGraph& module = family_->modules[index_];
  std::string problem;
  for (const std::shared_ptr<const Graph>& graph : module.graphs) {
    std::vector<const Node*> formals;
    for (const Node& node : graph->nodes()) {
      if (node.opcode() == Opcode::Placeholder) formals.push_back(&node);
    }
    problem.clear();
    InputCheck check(family_->program.flat.dimensions, /*strides_matter=*/false);
    for (size_t i = 0; i < std::min(inputs.size(), formals.size()); ++i)
      check.observe(inputs[i], formals[i]->value, formals[i]->path());
    for (size_t i = 0; i < std::max(inputs.size(), formals.size()) && problem.empty(); ++i) {
      const TensorSpec* spec = i < formals.size() ? formals[i]->value.tensor() : nullptr;
      if (inputs.size() != formals.size() || (spec != nullptr && !inputs[i].isTensor())) {
        problem = c10::str("takes ", formals.size(), " values", kKeepArguments);
      } else if (const InputCheck::Mismatch reason =
                     spec ? check.mismatch(inputs[i].toTensor(), *spec) : std::nullopt) {
        problem = c10::str("got an argument that ", *reason);
      }
    }
    if (problem.empty()) return;
  }
  throw InputError("the submodule '" + module.name + "' " + problem);
}

/// For what a replacement or a hook gives. Without results, it checks the inputs.
void Unit::check_measured(const Stack& inputs, const Stack& results) const {
  const ModuleGraph& module = family_->modules[index_];
  const Program& program = family_->program.flat;
  const Stack& values = results.empty() ? inputs : results;
  const std::vector<bool>& measured =
      results.empty() ? module.measured_inputs : module.measured_results;
  InputCheck::Mismatch reason;
  for (const std::shared_ptr<const Graph>& graph : module.graphs) {
    Arguments formals;
    InputCheck check(program.dimensions, /*strides_matter=*/false);
    for (Node& node : graph->nodes()) {
      if (node.opcode() != Opcode::Placeholder || formals.size() == inputs.size()) break;
      check.observe(inputs[formals.size()], node.value, node.path());
      formals.emplace_back(&node);
    }
    const Arguments& recorded = results.empty() ? formals : results_of(*graph);
    reason.reset();
    for (size_t i = 0; i < std::min({values.size(), measured.size(), recorded.size()}) && !reason;
         ++i) {
      if (!measured[i] || !values[i].isTensor() || recorded[i].node()->value.tensor() == nullptr)
        continue;
      TensorSpec spec = *recorded[i].node()->value.tensor();
      spec.device = values[i].toTensor().device();
      if (!program.sensitivity.autocast) spec.dtype = values[i].toTensor().scalar_type();
      reason = check.mismatch(values[i].toTensor(), spec);
    }
    if (!reason) return;
  }
  throw InputError(
      c10::str("the submodule '", module.name, results.empty() ? "' got" : "' gave",
               " a tensor that ", reason.value_or(""),
               ". The graphs after it rely on that. Change the model itself, and export it again"));
}

Stack Unit::bind_preserved(const py::tuple& args, const py::dict& kwargs) const {
  const size_t call = family_->modules[index_].preserved.value_or(0);
  const Signature& signature = family_->program.preserved.at(call);
  const Leaves leaves = signature.match(args, kwargs);
  const Arguments& recorded = family_->program.flat.calls[call].inputs;
  // An edit may have erased an argument that nothing needs.
  Leaves needed = leaves;
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (recorded[i].node() == nullptr && !signature.leaves[i].constant) needed[i] = {};
  }
  signature.check(needed);
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (!needed[i]) continue;
    const size_t first =
        std::ranges::find(recorded, recorded[i].node(), &Argument::node) - recorded.begin();
    if (is_tensor(leaves[i]) && !leaves[first].is(leaves[i])) {
      throw InputError("'" + signature.leaves[first].path + "' and '" + signature.leaves[i].path +
                       "' were one tensor when the program was exported, so they must be now");
    }
  }
  return to_values(leaves);
}

/// The module at the path serves every call, with the graph that was recorded for its arguments.
py::object Unit::call_preserved(py::handle module, const py::tuple& args, const py::dict& kwargs,
                                const Unit* meant) const {
  const std::vector<ModuleGraph>& modules = family_->modules;
  const std::string& path = modules[index_].path;
  if (modules[index_].name != path) {
    const py::object now = find(module, Text(c10::str(kRootAttribute, '.', path)).str());
    return meant != nullptr ? call_from_parent(now, args, kwargs) : call_python(now, args, kwargs);
  }
  std::vector<size_t> candidates = {meant != nullptr ? meant->index_ : index_};
  for (size_t i = 0; i < modules.size(); ++i) {
    if (modules[i].path == path && modules[i].preserved) candidates.push_back(i);
  }
  std::exception_ptr misfit;
  for (const size_t index : candidates) {
    const Unit unit = index == index_ ? *this : Unit(family_, index);
    Stack inputs;
    try {
      inputs = unit.bind_preserved(args, kwargs);
      if (meant == nullptr) unit.check_alone(inputs);
    } catch (const InputError&) {
      if (!misfit) misfit = std::current_exception();
      continue;
    }
    return family_->signature(index)->output.rebuild(
        unit.run(module, inputs, meant != nullptr ? Caller::Hooks : Caller::User));
  }
  std::rethrow_exception(misfit);
}

}  // namespace fxx
