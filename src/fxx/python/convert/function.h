#pragma once

#include <optional>

#include "fxx/ir/target.h"
#include "fxx/python/cpython/python.h"

namespace fxx {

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
