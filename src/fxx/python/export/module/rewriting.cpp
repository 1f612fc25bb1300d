#include "fxx/python/export/module/rewriting.h"

#include <ATen/core/function_schema.h>

#include "fxx/interpreter/input_check.h"
#include "fxx/interpreter/operands.h"
#include "fxx/ir/refusal.h"
#include "fxx/ir/regions.h"
#include "fxx/passes/alternatives.h"
#include "fxx/passes/functionalize.h"
#include "fxx/passes/relabel.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/export/handlers/interceptors.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

class PythonTable final : public DecompositionTable {
 public:
  explicit PythonTable(py::handle find) : find_(find) {}

  Entry find(const Operator& op) override {
    const py::gil_scoped_acquire gil;
    const py::object& function = functions_[&op] = find_(op.path());
    return function.is_none()          ? Entry::None
           : function.ptr() == Py_True ? Entry::CompositeKernel
                                       : Entry::Function;
  }

  std::optional<Stack> call(const Operator& op, const Stack& arguments) override {
    const py::gil_scoped_acquire gil;
    std::optional<Stack> results;
    try {
      results = call_entry(op, arguments);
    } catch (const std::exception&) {
      if (!failure_) failure_ = as_python_error(std::current_exception());
    }
    raise_any_failure();
    return results;
  }

  void raise_if_fatal(const std::exception_ptr& error) override {
    const py::gil_scoped_acquire gil;
    if (const py::error_already_set raised = as_python_error(error);
        !raised.matches(PyExc_Exception))
      failure_ = raised;
    raise_any_failure();
  }

 private:
  /// It may have been raised before, which an `error_already_set` allows only once.
  void raise_any_failure() const {
    if (!failure_) return;
    PyErr_Restore(failure_->type().inc_ref().ptr(), failure_->value().inc_ref().ptr(),
                  failure_->trace().inc_ref().ptr());
    throw py::error_already_set();
  }

  std::optional<Stack> call_entry(const Operator& op, const Stack& arguments) {
    const CallArguments spelled =
        spell_call(op.schema(), arguments, [](const c10::IValue& value) -> Argument {
          const bool is_number =
              value.isTensor() && value.toTensor().defined() && is_wrapped_number(value.toTensor());
          return is_number ? Recorder::listening()->unwrap(value.toTensor()) : value;
        });
    py::list args;
    const py::dict kwargs;
    for (const Argument& arg : spelled.args) args.append(constant_to_python(arg));
    for (const auto& [name, value] : spelled.kwargs)
      kwargs[py::str(name)] = constant_to_python(value);
    const py::object result = functions_.at(&op)(*args, **kwargs);
    if (result.ptr() == Py_NotImplemented) return std::nullopt;

    const std::vector<c10::Argument>& returns = op.schema().returns();
    Stack results;
    for (size_t i = 0; i < returns.size(); ++i)
      results.push_back(
          as_declared(returns.size() == 1 ? result : result[py::int_(i)], *returns[i].type(), op));
    return results;
  }

  static c10::IValue as_declared(const py::object& result, const c10::Type& type,
                                 const Operator& op) {
    if (type.kind() == c10::TypeKind::ListType) {
      c10::impl::GenericList list(type.containedType(0));
      for (const py::handle item : result)
        list.push_back(as_declared(borrow(item), *type.containedType(0), op));
      return list;
    }
    if (type.kind() != c10::TypeKind::TensorType) return to_ivalue(result);
    if (!result.is_none() && !is_tensor(result))
      throw py::type_error("the decomposition of " + op.path() + " gave " + describe_value(result) +
                           ", not a tensor");
    return result.is_none() ? at::Tensor() : as_tensor(result);
  }

  py::handle find_;
  std::unordered_map<const Operator*, py::object> functions_;
  /// It stands even if a kernel, or one of PyTorch's decompositions, catches it.
  std::optional<py::error_already_set> failure_;
};

/// Runs passes that record a program anew, in the setting in which it was exported.
class Rewriter {
 public:
  explicit Rewriter(const PythonProgram& program) : result_{program, {}} {
    program.modes.restore();
  }
  Rewriter(const Rewriter&) = delete;
  Rewriter& operator=(const Rewriter&) = delete;
  ~Rewriter() { outer_modes_.restore(); }

  /// A call that needs an alternative which the pass refuses will be turned away.
  void apply(const Program& program, c10::function_ref<Retraced(const Program&)> pass) {
    std::vector<Retraced> variants = {pass(program)};
    for (const Program& alternative : program.alternatives) {
      try {
        variants.push_back(pass(alternative));
      } catch (const Refusal&) {
        continue;
      }
    }
    Retraced next = unite(std::move(variants));
    const size_t first = next.program.state_count() - next.constants.size();
    for (size_t i = 0; i < next.constants.size(); ++i)
      result_.constants[py::str(next.program.inputs[first + i].path)] =
          to_python(next.constants[i]);
    result_.program.set_flat(std::move(next.program));
  }
  Rewritten finish() { return std::move(result_); }

  PythonHost host;

 private:
  ModeStates outer_modes_;
  Rewritten result_;
  Interceptors interceptors_;
};

/// Nodes are told by their names, which an edit leaves alone.
Program moved_to_edited(const Program& program, const Graph& edited) {
  edited.verify();
  TORCH_CHECK_VALUE(results_of(edited).size() == results_of(*program.graph).size(),
                    "the model has ", results_of(*program.graph).size(),
                    " results, but the edited graph returns ", results_of(edited).size());
  std::vector<Argument> copies;
  const std::shared_ptr<Graph> graph = copy_graph(edited, copies);
  std::unordered_map<std::string, Node*> by_name;
  size_t inputs = 0;
  for (const Node& node : edited.nodes()) {
    by_name.emplace(node.name().str(), copies[node.id()].node());
    inputs += node.opcode() == Opcode::Placeholder ? 1 : 0;
  }
  TORCH_CHECK_VALUE(inputs == program.inputs.size(),
                    "the edited graph must keep the program's inputs");
  const auto find = [&](const Node& old) {
    const auto found = by_name.find(old.name().str());
    return found != by_name.end() ? found->second : nullptr;
  };
  Program moved = program.moved_to(
      graph, [&](const Node& old) { return find(old) ? Argument(find(old)) : Argument(); }, find);
  // The edit may have put other nodes between the calls.
  for (Program::SubmoduleCall& call : moved.calls) {
    call.after = nullptr;
    if (!call.preserved) call.inputs = call.outputs = {};
  }
  moved.assignments.clear();
  return moved;
}

/// Gives the leaves what the file says of them, and checks that there are as many.
void complete(Signature& signature, const Arguments& inputs, size_t outputs) {
  std::vector<std::string> paths;
  signature.output.append_leaf_paths(paths);
  if (signature.leaves.size() != inputs.size() || paths.size() != outputs)
    throw archive::Error("the containers around its inputs or results do not fit its graph");
  for (size_t i = 0; i < inputs.size(); ++i) {
    Signature::Leaf& leaf = signature.leaves[i];
    if (inputs[i].node() == nullptr)
      leaf.type = py::type::of(leaf.constant = constant_to_python(inputs[i]));
    if (inputs[i].node() != nullptr && inputs[i].node()->value.tensor() == nullptr)
      leaf.type = py::type::of(py::int_());
  }
}

}  // namespace

std::vector<at::Tensor> state_in(const PythonProgram& program, const py::dict& tensors) {
  std::vector<at::Tensor> state;
  state.reserve(program.state.size());
  for (const PythonProgram::StateSlot& place : program.state) {
    const py::object tensor = tensors[place.path];
    if (!is_tensor(tensor))
      throw py::type_error("'" + std::string(place.path) + "' is no longer a tensor");
    state.push_back(as_tensor(tensor));
  }
  return state;
}

bool calls_host(const Program& program) {
  return std::ranges::any_of(program.alternatives, calls_host) ||
         any_node(*program.graph, [](const Node& node) {
           return std::holds_alternative<std::shared_ptr<const HostFunction>>(node.target());
         });
}

std::optional<PythonProgram> with_edits(const PythonProgram& program, const Graph& edited,
                                        const py::dict& tensors) {
  const auto needs_python = [](const Node& node) {
    if (node.opcode() == Opcode::GetAttr) return node.value.graph() == nullptr;
    return node.is_call() && !builtin_of(node) && !fits_schema(node);
  };
  std::vector<Name> inputs;
  for (const Node& node : edited.nodes()) {
    if (node.opcode() == Opcode::Placeholder) inputs.push_back(node.name());
  }
  const auto name_of = [](const Program::Input& input) { return input.placeholder->name(); };
  if (!std::ranges::equal(inputs, program.flat.inputs, {}, {}, name_of) ||
      any_node(edited, needs_python))
    return std::nullopt;
  // The edit may come with tensors of other sizes or dtypes.
  const std::vector<at::Tensor> state = state_in(program, tensors);
  if (find_misfit(program.flat, 0, Stack(state.begin(), state.end()))) return std::nullopt;
  PythonProgram result = program;
  result.set_flat(moved_to_edited(program.flat, edited));
  return result;
}

Rewritten retraced(const PythonProgram& program, const Graph* edited) {
  Rewriter rewriter(program);
  rewriter.apply(edited != nullptr ? moved_to_edited(program.flat, *edited) : program.flat,
                 [&](const Program& variant) { return retrace(variant, rewriter.host); });
  return rewriter.finish();
}

Rewritten decomposed(const PythonProgram& program, const py::dict& tensors, py::handle find) {
  const std::vector<at::Tensor> state = state_in(program, tensors);
  PythonTable table(find);
  Rewriter rewriter(program);
  rewriter.apply(with_provenance(program.flat, "run_decompositions"), [&](const Program& variant) {
    return make_functional(variant, state, table, rewriter.host);
  });
  return rewriter.finish();
}

Frozen frozen(const PythonProgram& program, const py::dict& tensors) {
  const std::vector<at::Tensor> state = state_in(program, tensors);
  Rewriter rewriter(program);
  return freeze(for_inference(program.flat, state), state, rewriter.host);
}

PythonProgram unpack(const archive::Package& package, const py::dict& signatures) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  PythonProgram program;
  Program flat = package.program;
  program.signature = Signature::described_by(signatures[py::none()]);
  const std::span arguments = std::span(flat.inputs).subspan(flat.state_count());
  Arguments inputs;
  for (const Program::Input& input : arguments)
    inputs.push_back(input.fixed.value_or(const_cast<Node*>(input.placeholder)));
  complete(program.signature, inputs, results_of(*flat.graph).size() - flat.updates.size());
  for (size_t i = 0; i < arguments.size(); ++i)
    arguments[i].path = program.signature.leaves[i].path;
  for (Program& alternative : flat.alternatives) {
    for (size_t i = 0; i < flat.inputs.size(); ++i)
      alternative.inputs[i].path = flat.inputs[i].path;
  }
  for (const auto& [index, format] : package.preserved) {
    Signature& signature = program.preserved[index] =
        Signature::described_by(signatures[py::int_(index)]);
    complete(signature, flat.calls[index].inputs, flat.calls[index].outputs.size());
  }
  program.set_flat(std::move(flat));
  return program;
}

}  // namespace fxx
