#include "fxx/export/python_host.h"

#include "fxx/export/python_values.h"

namespace fxx {

std::optional<c10::Scalar> PythonHost::symbolic_number(const at::Tensor& wrapped) {
  const py::handle object = python_object_of(wrapped);
  if (!object) return std::nullopt;
  const py::gil_scoped_acquire gil;
  const py::object number = py::getattr(object, "_wrapped_number", py::none());
  return is_symbolic_number(number) ? std::optional(to_ivalue(number).toScalar()) : std::nullopt;
}

c10::IValue PythonHost::unwrap_number(const c10::IValue& number) {
  const py::gil_scoped_acquire gil;
  return to_ivalue(to_python(number));
}

}  // namespace fxx
