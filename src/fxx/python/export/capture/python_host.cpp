#include "fxx/python/export/capture/python_host.h"

#include "fxx/python/convert/values.h"
#include "fxx/python/cpython/checks.h"
#include "fxx/python/cpython/frames.h"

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

/// A wrong answer could not make the graph wrong, since the graph checks it.
std::optional<bool> PythonHost::asserted_truth() {
  const py::gil_scoped_acquire gil;
  Frame frame = Frame::current();
  // Symbolic numbers answer in Python.
  while (frame.raw != nullptr && frame.code.attr("co_name").cast<std::string>() == "__bool__")
    frame = frame.caller();
  if (frame.raw == nullptr) return std::nullopt;
  const Bytecode code(frame.code);
  const std::optional<Check> found = find_check(code, code.at(frame.offset));
  return found && found->join < 0 ? std::optional(found->truth) : std::nullopt;
}

}  // namespace fxx
