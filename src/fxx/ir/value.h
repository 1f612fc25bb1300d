// What is known about a node's result without running it.
#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/core/Device.h>
#include <c10/core/Scalar.h>
#include <c10/core/ScalarType.h>
#include <c10/core/SymIntArrayRef.h>

#include <memory>
#include <variant>
#include <vector>

#include "fxx/ir/format.h"

namespace fxx {

class Graph;
using Sizes = c10::SymDimVector;

/// Everything about a tensor but its data.
struct TensorSpec {
  Sizes sizes;
  Sizes strides;
  c10::SymInt storage_offset;
  c10::ScalarType dtype;
  c10::Device device;
  bool requires_grad = false;
  Format format{};  ///< Strides are 0 unless it is strided.

  static TensorSpec of_formatted(const at::TensorBase& tensor);
  static TensorSpec of(const at::TensorBase& tensor) {
    if (tensor.layout() != c10::kStrided) return of_formatted(tensor);
    return {Sizes(tensor.sym_sizes()),
            Sizes(tensor.sym_strides()),
            tensor.sym_storage_offset(),
            tensor.scalar_type(),
            tensor.device(),
            tensor.requires_grad()};
  }
};

/// Nothing, a tensor, a number that may be symbolic, several of these, or a graph. Copies are
/// cheap.
class Value {
 public:
  using Held =
      std::variant<TensorSpec, c10::Scalar, std::vector<Value>, std::shared_ptr<const Graph>>;

  Value() = default;
  explicit Value(Held held) : held_(std::make_shared<const Held>(std::move(held))) {}

  /// Each of these is null if the value is anything else.
  const TensorSpec* tensor() const { return std::get_if<TensorSpec>(held_.get()); }
  const c10::Scalar* number() const { return std::get_if<c10::Scalar>(held_.get()); }
  const std::vector<Value>* items() const { return std::get_if<std::vector<Value>>(held_.get()); }
  const std::shared_ptr<const Graph>* graph() const {
    return std::get_if<std::shared_ptr<const Graph>>(held_.get());
  }

 private:
  std::shared_ptr<const Held> held_;
};

}  // namespace fxx
