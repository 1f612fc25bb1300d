// What is known about a node's result without running it.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/Scalar.h>
#include <c10/core/ScalarType.h>
#include <c10/core/SymIntArrayRef.h>

#include <variant>
#include <vector>

namespace at {
class TensorBase;
}

namespace fxx {

using Sizes = c10::SymDimVector;

/// Everything about a strided tensor but its data.
struct TensorSpec {
  Sizes sizes;
  Sizes strides;
  c10::SymInt storage_offset;
  c10::ScalarType dtype;
  c10::Device device;
  bool requires_grad = false;

  static TensorSpec of(const at::TensorBase& tensor);
};

/// Nothing, a tensor, a number that may be symbolic, or several of these.
struct Value {
  std::variant<std::monostate, TensorSpec, c10::Scalar, std::vector<Value>> held;

  const TensorSpec* tensor() const { return std::get_if<TensorSpec>(&held); }
  const c10::Scalar* number() const { return std::get_if<c10::Scalar>(&held); }
};

}  // namespace fxx
