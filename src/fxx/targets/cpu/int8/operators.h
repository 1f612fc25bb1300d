// The int8 layers of a quantized graph, for a plan that calls one many times.
#pragma once

#include <mutex>

#include "fxx/targets/cpu/int8/layer.h"

namespace fxx::int8 {

/// A call of `fxx_int8::conv` or `fxx_int8::linear`, less its input and its residual. The first run
/// finds the packed form of the weight, which must not change from then on.
class Layer {
 public:
  /// As the operator's schema lists them.
  explicit Layer(c10::ArrayRef<c10::IValue> arguments);

  static const c10::IValue& residual_among(c10::ArrayRef<c10::IValue> arguments);
  /// The residual is undefined if there is none.
  at::Tensor run(const at::Tensor& input, const at::Tensor& residual) const;

 private:
  void check(const at::Tensor& input, const at::Tensor& residual) const;
  /// Before a residual is broadcast with it.
  std::vector<c10::SymInt> result_sizes(const at::Tensor& input) const;
  /// The kernel knows only batches of images and volumes.
  at::Tensor as_images(const at::Tensor& tensor) const;
  Filter image_filter() const;

  at::Tensor weight_, scale_, bias_;
  std::optional<Geometry> geometry_;  ///< A linear layer has none.
  std::optional<at::Tensor> input_grid_, residual_grid_, output_grid_;
  std::optional<double> min_, max_;

  mutable std::once_flag packing_;
  mutable std::shared_ptr<const onednn::Packed> packed_;
};

}  // namespace fxx::int8
