#include <pybind11/stl.h>

#include "fxx/python/bindings/bindings.h"
#include "fxx/python/compile/cache/compiled.h"
#include "fxx/python/compile/engine/strict.h"

namespace fxx {

void bind_compile(py::module_& module) {
  using compile::Compiled;
  using Type = NativeType<Compiled>;
  const py::handle type = Type::define("fxx._C.Compiled", "A function and its captured calls.");
  Members(type)
      .method("__init__",
              [](py::handle self, py::object function, py::object backend, bool fullgraph,
                 std::optional<bool> dynamic) {
                Type::of(self).initialize(std::move(function),
                                          {std::move(backend), fullgraph, dynamic});
              })
      .method("__call__",
              [](py::handle self, const py::args& args, const py::kwargs& kwargs) {
                return Type::of(self).call(args, kwargs);
              })
      .method("_report", [](py::handle self) { return Type::of(self).report(); })
      .method("_hits", [](py::handle self) { return Type::of(self).hits(); })
      .method("_reset", [](py::handle self) { Type::of(self).reset(); });
  module.attr("Compiled") = type;
  module.def("call_strictly", compile::call_strictly);
  module.def("call_opaque", compile::call_opaque);
}

}  // namespace fxx
