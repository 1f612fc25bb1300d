#include "fxx/python/codegen/codegen.h"

#include <pybind11/stl.h>

#include "fxx/passes/effects.h"
#include "fxx/python/bindings/bindings.h"
#include "fxx/record/modes.h"
#include "fxx/record/settings.h"

namespace fxx {

void bind_codegen(py::module_& module) {
  py::class_<Variables>(module, "Variables")
      .def(py::init<py::handle>())
      .def("is_local", &Variables::is_local)
      .def("assemble", assemble_function)
      .def("write", [](const Variables& self, const std::string& root, py::handle globals,
                       py::handle describe) {
        const Source source = write_source(self, root, globals, describe);
        return py::make_tuple(source.parameters, source.body, source.result,
                              source.return_annotation);
      });

  module.def("changes_modes", [](py::handle graph) {
    // NOLINTNEXTLINE(readability-use-anyofallof): a Chain is no standard range.
    for (const Node& node : GraphObject::of(graph).graph.nodes()) {
      if (changes_mode(node) || (operator_of(node) && changes_setting(*operator_of(node))))
        return true;
    }
    return false;
  });
  py::class_<ModeStates>(module, "ModeStates")
      .def(py::init<>())
      .def("restore", &ModeStates::restore);
}

}  // namespace fxx
