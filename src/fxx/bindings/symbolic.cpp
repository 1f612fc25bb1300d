// torch.SymInt and its kin call methods on their node that torch's own binding of nodes lacks.
#include "fxx/shape/symbolic.h"

#include "fxx/bindings/bindings.h"

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

namespace fxx {

void bind_symbolic(py::module_& module) {
  py::class_<Symbolic, c10::SymNodeImpl, c10::intrusive_ptr<Symbolic>> node(module, "SymNode");
  for (const auto& [name, builtin] : {std::pair{"abs", Builtin::Abs},
                                      {"trunc", Builtin::Trunc},
                                      {"sym_int", Builtin::Trunc},
                                      {"sym_sqrt", Builtin::Sqrt}}) {
    node.def(name, [op = builtin](const Symbolic& self) { return self.apply(op); });
  }
  node.def("pos", &Symbolic::clone);
  node.def("round", [](Symbolic& self, const py::object& digits) {
    if (!digits.is_none()) self.guard_float(__FILE__, __LINE__);  // Refuses.
    return self.apply(Builtin::Round);
  });
}

}  // namespace fxx
