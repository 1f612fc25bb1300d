#include "fxx/python/compile/compile.h"

#include "fxx/python/bindings/bindings.h"

namespace fxx {

void bind_compile(py::module_& module) {
  module.attr("Compiled") = compile::define_compiled();
  module.def("call_strictly", compile::call_strictly);
  module.def("call_opaque", compile::call_opaque);
}

}  // namespace fxx
