// An int8 convolution with all that is fused into it. A linear layer is one with a 1x1 kernel.
#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "fxx/targets/cpu/int8/qparams.h"

namespace fxx::int8 {
namespace onednn {
struct Packed;
}  // namespace onednn

/// Bytes on a grid, or else floats.
struct Activation {
  at::Tensor floats() const { return grid ? dequantize(tensor, *grid) : tensor; }

  at::Tensor tensor;
  std::optional<QParams> grid;
};

/// Each list has an entry for each spatial dimension.
struct Geometry {
  bool operator==(const Geometry&) const = default;

  std::vector<int64_t> stride;
  std::vector<int64_t> padding;
  std::vector<int64_t> dilation;
  int64_t groups = 1;
};

struct Filter {
  /// The weight with as many spatial dimensions as the geometry. Those that it lacks come first.
  at::Tensor shaped_weight() const;

  at::Tensor weight;  ///< The very tensor that the module holds, by which its packed form is found.
  at::Tensor scale;   ///< For each output channel, like `bias`.
  at::Tensor bias;
  Geometry geometry;
};

/// What is done to the result of a convolution, in this order.
struct Epilogue {
  std::optional<Activation> residual;
  std::optional<double> min;
  std::optional<double> max;
  std::optional<QParams> grid;
};

/// The same numbers by way of floats, for any machine and any weights.
at::Tensor convolve_as_floats(const Activation& input, const Filter& filter);

/// Does the whole epilogue, one step at a time. It may write to `sums`.
at::Tensor finish(at::Tensor sums, const Epilogue& epilogue);

/// `input` is a batch of images or volumes, and a residual has the sizes of the result. Without a
/// packed weight it goes by way of floats.
at::Tensor convolve(const Activation& input, const Filter& filter, const onednn::Packed* packed,
                    const Epilogue& epilogue);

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
