#include <pybind11/stl.h>

#include <array>

#include "fxx/bindings/bindings.h"
#include "fxx/export/capture.h"
#include "fxx/export/exported_module.h"
#include "fxx/objects/graph_object.h"

namespace fxx {
namespace {

py::tuple capture_program(py::handle model, const py::tuple& args, const py::dict& kwargs,
                          std::vector<std::string> positional, std::string rest) {
  Capture result = capture(model, args, kwargs, {std::move(positional), std::move(rest)});
  return py::make_tuple(std::move(result.program), result.state_dict, result.constants,
                        result.dropped_effects);
}

/// (kind, path, persistent) for each input that is state.
py::list describe_state(const Program& program) {
  constexpr std::array kKinds = {"PARAMETER", "BUFFER", "CONSTANT_TENSOR"};
  py::list rows;
  for (const Program::State& state : program.state) {
    rows.append(
        py::make_tuple(kKinds.at(static_cast<size_t>(state.kind)), state.path, state.persistent));
  }
  return rows;
}

/// The user's inputs that are not tensors, by position among the user's inputs.
py::dict constant_inputs(const Program& program) {
  py::dict constants;
  for (size_t i = 0; i < program.inputs.size(); ++i) {
    if (program.inputs[i].constant) constants[py::int_(i)] = program.inputs[i].constant;
  }
  return constants;
}

}  // namespace

void bind_program(py::module_& module) {
  py::class_<Program>(module, "Program")
      .def("graph",
           [](const Program& self) {
             py::object graph = new_graph();
             GraphObject::of(graph).copy_all(*self.graph, nullptr);
             return graph;
           })
      .def("state", describe_state)
      .def("constant_inputs", constant_inputs)
      .def_readonly("rebound", &Program::rebound)
      .def("populate", populate)
      .def("call_module", call_module)
      .def("call_graph", call_graph)
      .def("flatten_arguments", flatten_arguments)
      .def("finish_call", finish_call)
      .def("__deepcopy__", [](const py::object& self, const py::object&) { return self; })
      .def("__reduce__", [](const Program&) {
        throw py::type_error(
            "an exported program cannot be pickled; save the model's state_dict() and export it "
            "again");
      });
  module.def("capture", capture_program);
}

}  // namespace fxx
