// torch.SymInt and its kin call methods on their node that torch's own binding of nodes lacks.
#include "fxx/shape/symbolic.h"

#include <pybind11/stl.h>

#include "fxx/python/bindings/bindings.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/shape/infer.h"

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
  node.def("is_integer",
           [](Symbolic& self) { return self.eq(self.apply(Builtin::Trunc)->sym_float()); });
  node.def("round", [](Symbolic& self, const py::object& digits) {
    if (digits.is_none()) return self.apply(Builtin::Round);
    return self.wrap_float(
        py::float_(self.fix().toDouble()).attr("__round__")(digits).cast<double>());
  });
  // Graphs have no nodes for these, so their operands are fixed.
  for (const auto& [name, method] : {std::pair{"bitwise_and", "__and__"},
                                     {"bitwise_or", "__or__"},
                                     {"bitwise_xor", "__xor__"}}) {
    node.def(name, [method = method](Symbolic& self, Symbolic& other) {
      return self.wrap_int(py::int_(self.int_()).attr(method)(other.int_()).cast<int64_t>());
    });
  }
  for (const auto& [name, builtin] :
       {std::pair{"lshift", Builtin::Mul}, {"rshift", Builtin::FloorDiv}}) {
    node.def(name, [op = builtin](Symbolic& self, const c10::SymNode& bits) {
      return self.apply(op, self.wrap_int(2)->pow(bits));
    });
  }
  node.def("sym_sum", [](Symbolic& self, const std::vector<c10::SymNode>& terms) {
    c10::SymNode sum = self.wrap_int(0);
    for (const c10::SymNode& term : terms) sum = sum->add(term);
    return sum;
  });
  node.def("has_hint", [](const Symbolic& self) { return self.expr()->example.has_value(); });
  node.def("known", [](const Symbolic& self) { return self.expr()->decide(); });
  for (const char* name : {"hint", "_hint"}) {
    node.def_property_readonly(
        name, [](const Symbolic& self) { return to_python(c10::IValue(self.expr()->example)); });
  }
  node.def_property_readonly("constant", [](const Symbolic& self) {
    return to_python(c10::IValue(self.expr()->constant));
  });
  // What `torch.fx.experimental.symbolic_shapes` asks of a node and of its environment.
  node.def_property_readonly("expr",
                             [](const py::object& self) { return hooks().Expression(self); });
  node.def_property_readonly("shape_env", [](const Symbolic&) { return hooks().ShapeEnvironment; });
  module.def("unknown_size", [](double low, double high) {
    if (Inference::current() == nullptr) throw py::value_error("no operator is being recorded");
    return to_python(c10::IValue(Inference::current()->unknown_size({low, high})));
  });
}

}  // namespace fxx
