// Values between libtorch and Python. This keeps torch's headers for them, which are slow to
// compile, out of other files.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include <optional>

#include "fxx/ir/argument.h"
#include "fxx/ir/target.h"
#include "fxx/python/cpython/python.h"

namespace fxx {

py::handle tensor_type();
bool is_tensor(py::handle object);
const at::Tensor& as_tensor(py::handle tensor);
/// The Python object of a tensor, or null if it has none yet.
py::handle python_object_of(const at::Tensor& tensor);

py::object to_python(const at::Tensor& tensor);
/// For a tensor that has no Python object yet.
py::object to_python(const at::Tensor& tensor, py::handle type);
py::object to_python(const c10::IValue& value);
py::object to_python(c10::ScalarType dtype);
py::object to_python(c10::Layout layout);
py::object to_python(c10::MemoryFormat format);

/// Tensors, numbers, strings, generators, and tuples and lists of them become what they are in
/// C++. Anything else is kept as a Python object. `to_python` undoes it exactly.
c10::IValue to_ivalue(py::handle object);

/// The same for an argument of a node that is no container.
Argument to_constant(py::handle object);
py::object constant_to_python(const Argument& constant);

/// The Python object for a fake tensor, with the class and the attributes of `real`.
py::object python_twin(const at::Tensor& fake, py::handle real);

bool is_symbolic_number(py::handle object);
/// Whether a value is immutable and no tensor, so that a graph may hold on to it.
bool is_constant(py::handle object);

/// Runs `work` without the GIL, and turns libtorch's warnings into Python's.
void run_without_gil(c10::function_ref<void()> work);

/// A Python callable as the target of a node. It takes the GIL for each call.
class PythonFunction final : public HostFunction {
 public:
  /// The last arguments of `call` are passed under the names in `keywords`.
  explicit PythonFunction(py::object callable, py::tuple keywords = py::tuple())
      : callable_(std::move(callable)), keywords_(std::move(keywords)) {}

  const py::object& callable() const { return callable_; }
  const std::string& qualified_name() const override { return names().qualified; }
  std::string_view operation() const override { return names().operation; }
  bool equals(const HostFunction& other) const override;
  c10::IValue call(Stack arguments) const override;

 private:
  struct Names {
    std::string qualified;
    std::string operation;
  };
  const Names& names() const;

  py::object callable_;
  py::tuple keywords_;
  mutable std::optional<Names> names_;
};

}  // namespace fxx
