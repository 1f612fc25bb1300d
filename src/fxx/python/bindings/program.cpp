#include <pybind11/stl.h>

#include <array>

#include "fxx/ir/regions.h"
#include "fxx/passes/alternatives.h"
#include "fxx/passes/relabel.h"
#include "fxx/python/bindings/bindings.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/export/capture/capture.h"
#include "fxx/python/export/module/exported_module.h"
#include "fxx/python/export/module/rewriting.h"
#include "fxx/python/export/module/unflattened.h"
#include "fxx/python/objects/graph_object.h"
#include "fxx/runtime/lowered.h"
#include "fxx/shape/symbolic.h"

namespace fxx {
namespace {

py::tuple capture_program(py::handle model, const py::tuple& args, const py::dict& kwargs,
                          py::list dynamic_shapes, std::set<std::string> preserved, bool draft,
                          py::object caller) {
  Capture result =
      capture(model, args, kwargs,
              {std::move(dynamic_shapes), std::move(preserved), draft, std::move(caller)});
  py::list draft_failures;
  for (const Refusal& refusal : result.draft_failures) {
    const char* kind = refusal.reason() == Reason::NoShapeRule    ? "MISSING_FAKE_KERNEL"
                       : refusal.reason() == Reason::BranchOnData ? "DATA_DEPENDENT_ERROR"
                                                                  : "GUARD_ADDED";
    draft_failures.append(py::make_tuple(kind, refusal.what()));
  }
  return py::make_tuple(std::move(result.program), result.state_dict, result.constants,
                        result.dropped_effects, draft_failures);
}

py::object python_graph(const Graph& source) {
  py::object graph = new_graph();
  GraphObject::of(graph).copy_all(source, nullptr);
  return graph;
}

/// (name, graph, whether it is a loop's condition) for each node that stands for a graph.
py::list subgraphs(py::handle graph) {
  py::list rows;
  for (const Node& node : GraphObject::of(graph).graph.nodes()) {
    if (const auto* body = node.value.graph())
      rows.append(py::make_tuple(node.path(), python_graph(**body), is_loop_condition(node)));
  }
  return rows;
}

void set_subgraph(py::handle graph, const std::string& name, py::handle body) {
  GraphObject::of(body).graph.verify();
  std::vector<Argument> copies;
  const Value value(std::shared_ptr<const Graph>(copy_graph(GraphObject::of(body).graph, copies)));
  for (Node& node : GraphObject::of(graph).graph.nodes()) {
    if (node.opcode() == Opcode::GetAttr && node.path() == name) node.value = value;
  }
}

/// (kind, path, persistent) for each input that is state.
py::list describe_state(const PythonProgram& program) {
  constexpr std::array kKinds = {"PARAMETER", "BUFFER", "CONSTANT_TENSOR"};
  py::list rows;
  for (size_t i = 0; i < program.state.size(); ++i) {
    const Program::Input& input = program.flat.inputs[i];
    rows.append(py::make_tuple(kKinds.at(static_cast<size_t>(input.kind)), program.state[i].path,
                               input.persistent));
  }
  return rows;
}

/// The user's inputs that may not vary, by position among the user's inputs.
py::dict constant_inputs(const PythonProgram& program) {
  py::dict constants;
  for (size_t i = 0; i < program.signature.leaves.size(); ++i) {
    if (const py::object& constant = program.signature.leaves[i].constant)
      constants[py::int_(i)] = constant;
  }
  return constants;
}

py::list updates(const PythonProgram& program) {
  py::list rows;
  for (const auto& [input, in_place] : program.flat.updates)
    rows.append(py::make_tuple(input, in_place));
  return rows;
}

py::dict signatures(const PythonProgram& program) {
  py::dict described;
  described[py::none()] = program.signature.describe();
  for (const auto& [index, signature] : program.preserved)
    described[py::int_(index)] = signature.describe();
  return described;
}

/// (key, inputs, outputs) by the index of each preserved call, with the names of nodes in tuples.
py::dict preserved_calls(const PythonProgram& program) {
  const auto names = [](const Arguments& values) {
    py::list list;
    for (const Argument& value : values)
      list.append(value.node() != nullptr ? py::object(py::make_tuple(value.node()->name().str()))
                                          : constant_to_python(value));
    return list;
  };
  py::dict calls;
  for (const auto& [index, signature] : program.preserved) {
    const Program::SubmoduleCall& call = program.flat.calls[index];
    calls[py::int_(index)] =
        py::make_tuple(call.module->key(), names(call.inputs), names(call.outputs));
  }
  return calls;
}

Range bounds_of(const Expr& expr, std::span<const Program::Dimension> served, bool branches) {
  const std::optional<Affine> form = Affine::of(expr);
  for (const Program::Dimension& dimension : served) {
    if (!form || original_expr_of(dimension.symbol) != form->symbol) continue;
    const auto at = [&](int64_t root) {
      const double size = static_cast<double>(root) * static_cast<double>(form->scale);
      return root == Program::Dimension().max ? Range::kInfinity
                                              : size + static_cast<double>(form->offset);
    };
    if (branches) return Range{at(dimension.min), at(dimension.max)};
    if (dimension.admits_small && expr.is_symbol())
      return Range{at(dimension.min), expr.range.high};
  }
  return expr.range;
}

/// The bounds of each size of an input, and of each number that the data decides.
py::dict ranges(const PythonProgram& program) {
  const Program& general = most_general(program.flat);
  const std::vector<Program::Dimension> served = served_dimensions(program.flat);
  const bool branches =
      std::ranges::count(general.conditions, Condition::Kind::Size, &Condition::kind) > 0;
  py::dict bounds;
  const auto add = [&](const c10::SymInt& number, bool is_input) {
    const Expr* expr = expr_of(number);
    if (expr == nullptr || (!is_input && !expr->is_symbol())) return;
    const auto [low, high] = bounds_of(*expr, served, branches);
    bounds[py::str(expr->str())] = py::make_tuple(low, high);
  };
  for (const Program::Dimension& dimension : served) add(dimension.symbol, true);
  for (const Node& node : general.graph->nodes()) {
    const c10::Scalar* number = node.value.number();
    if (number != nullptr && number->isSymInt()) add(number->toSymInt(), false);
    if (node.opcode() != Opcode::Placeholder || node.value.tensor() == nullptr) continue;
    for (const c10::SymInt& size : node.value.tensor()->sizes) add(size, true);
  }
  return bounds;
}

py::tuple with_constants(Rewritten rewritten) {
  return py::make_tuple(std::move(rewritten.program), rewritten.constants);
}

template <class T>
void make_shareable(py::class_<T>& type) {
  type.def("__deepcopy__", [](const py::object& self, const py::object&) { return self; });
  type.def("__reduce__", [](const T&) {
    throw py::type_error("an exported program cannot be pickled; write it with fxx.export.save");
  });
}

/// Whatever may wait for a lock does so without the GIL, which the lock's holder may need.
class LoweredProgram {
 public:
  LoweredProgram(const PythonProgram& source, const py::dict& tensors)
      : lowered_(fxx::frozen(source, tensors)),
        program_{.signature = source.signature, .modes = source.modes} {
    program_.set_flat(lowered_.program());
  }

  py::object call(const py::tuple& args, const py::dict& kwargs) const {
    const Stack arguments = bind_arguments(program_, args, kwargs);
    return program_.signature.output.rebuild(execute([&] { return lowered_.run(arguments); }));
  }

  void prepare(const py::tuple& args, const py::dict& kwargs) const {
    const Stack arguments = bind_arguments(program_, args, kwargs);
    run_without_gil([&] { lowered_.prepare(arguments); });
  }

  py::tuple frozen() const {
    std::vector<at::Tensor> state;
    run_without_gil([&] { state = lowered_.frozen().state; });
    return py::make_tuple(program_, to_python(state));
  }

  std::string describe() const {
    std::string text;
    run_without_gil([&] { text = lowered_.describe(); });
    return text;
  }

 private:
  Lowered lowered_;
  PythonProgram program_;
};

}  // namespace

void bind_program(py::module_& module) {
  py::class_<PythonProgram> program(module, "Program");
  program.def("graph", [](const PythonProgram& self) { return python_graph(*self.flat.graph); })
      .def("state", describe_state)
      .def("constant_inputs", constant_inputs)
      .def("updates", updates)
      .def("signatures", signatures)
      .def("preserved_calls", preserved_calls)
      .def("ranges", ranges)
      .def("modules", [](const PythonProgram& self) { return self.flat.modules; })
      .def("training", [](const PythonProgram& self) { return self.flat.training; })
      .def("positional_names",
           [](const PythonProgram& self) {
             return std::pair(self.signature.positional.named, self.signature.positional.rest);
           })
      .def("calls_python", [](const PythonProgram& self) { return calls_host(self.flat); })
      .def("has_subgraphs",
           [](const PythonProgram& self) {
             return any_node(*self.flat.graph,
                             [](const Node& node) { return node.value.graph() != nullptr; });
           })
      .def("retraced",
           [](const PythonProgram& self, py::handle edited) {
             return with_constants(
                 retraced(self, edited.is_none() ? nullptr : &GraphObject::of(edited).graph));
           })
      .def("with_edits",
           [](const PythonProgram& self, py::handle edited, const py::dict& tensors) {
             return with_edits(self, GraphObject::of(edited).graph, tensors);
           })
      .def("decomposed",
           [](const PythonProgram& self, const py::dict& tensors, py::handle find) {
             return with_constants(decomposed(self, tensors, find));
           })
      .def("on_devices",
           [](PythonProgram self, const py::function& move) {
             self.set_flat(on_devices(self.flat, [&](c10::Device device) {
               return c10::Device(move(device.str()).cast<std::string>());
             }));
             return self;
           })
      .def("populate", populate)
      .def("unflatten", Unit::populate)
      .def("call_module", call_module)
      .def("call_graph", call_graph)
      .def("flatten_arguments", flatten_arguments)
      .def("finish_call", finish_call);
  make_shareable(program);

  py::class_<Unit> unit(module, "Unit");
  unit.def("call", &Unit::call)
      .def("graph", [](const Unit& self) { return python_graph(self.graph()); })
      .def("with_graph", [](const Unit& self, py::handle graph) {
        return self.with_graph(GraphObject::of(graph).graph);
      });
  make_shareable(unit);

  module.def("capture", capture_program);
  module.def("store_annotations",
             [](py::handle graph) { return GraphObject::of(graph).store_annotations(); });
  module.def("subgraphs", subgraphs);
  module.def("set_subgraph", set_subgraph);
  module.def("flatten", [](py::handle tree) {
    Leaves leaves;
    const TreeSpec spec =
        TreeSpec::flatten(tree, "an argument", leaves, TreeSpec::Subclasses::Whole);
    return py::make_tuple(leaves, spec.describe());
  });

  py::class_<LoweredProgram>(module, "Lowered")
      .def(py::init<const PythonProgram&, const py::dict&>())
      .def("call", &LoweredProgram::call)
      .def("prepare", &LoweredProgram::prepare)
      .def("frozen", &LoweredProgram::frozen)
      .def("describe", &LoweredProgram::describe);
}

}  // namespace fxx
