#pragma once

#include "fxx/cpython/python.h"
#include "fxx/ir/target.h"

namespace fxx {

/// A Python callable as the target of a node. It takes the GIL for each call.
class PythonFunction final : public HostFunction {
 public:
  /// The last arguments of a call are passed under the names in `keywords`.
  PythonFunction(py::object callable, std::string qualified_name, py::tuple keywords = py::tuple())
      : callable_(std::move(callable)),
        name_(std::move(qualified_name)),
        keywords_(std::move(keywords)) {}

  const py::object& callable() const { return callable_; }
  const std::string& qualified_name() const override { return name_; }
  c10::IValue call(Stack arguments) const override;

 private:
  py::object callable_;
  std::string name_;
  py::tuple keywords_;
};

}  // namespace fxx
