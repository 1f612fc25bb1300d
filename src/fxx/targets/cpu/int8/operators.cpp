// The operators of a quantized graph. Files name them, so their schemas may only gain optional
// arguments. docs/quantization.md says what they compute.
//
// Each one first checks its arguments and works out the sizes of its result. On the meta device
// that is all, so the shape functions cannot disagree with the kernels.
#include <ATen/ExpandUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/maximum.h>
#include <torch/library.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "fxx/targets/cpu/int8/layer.h"

namespace fxx::int8 {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Sizes = std::vector<c10::SymInt>;

/// The kernels call operators of their own, which the caller's modes must not touch.
struct PlainCalls {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

void check_dtype(const char* name, const Tensor& tensor, c10::ScalarType dtype) {
  TORCH_CHECK(tensor.scalar_type() == dtype, "the ", name, " of an int8 operator must be ", dtype,
              ", but is ", tensor.scalar_type(),
              ". A quantized module takes float32, outside autocast, and cannot be cast");
}

void check_each(const char* name, c10::IntArrayRef values, int64_t count, int64_t least) {
  TORCH_CHECK(std::ssize(values) == count &&
                  std::ranges::all_of(values, [&](int64_t value) { return value >= least; }),
              name, " must be ", count, " numbers of at least ", least, ", but is ", values);
}

bool is_finite(const Tensor& dense) {
  return std::ranges::all_of(std::span(dense.const_data_ptr<float>(), dense.numel()),
                             [](float number) { return std::isfinite(number); });
}

/// The sizes of `input` after a window has slid along its last dimensions.
Sizes slid(const Tensor& input, c10::SymIntArrayRef window, const Geometry& geometry) {
  const int64_t spatial = std::ssize(window);
  TORCH_CHECK(spatial >= 1 && spatial <= 3, "a window has 1 to 3 dimensions, not ", spatial);
  TORCH_CHECK(input.dim() == spatial + 1 || input.dim() == spatial + 2, "the input must have ",
              spatial + 1, " or ", spatial + 2, " dimensions, but has the sizes ",
              input.sym_sizes());
  check_each("stride", geometry.stride, spatial, 1);
  check_each("padding", geometry.padding, spatial, 0);
  check_each("dilation", geometry.dilation, spatial, 1);
  Sizes sizes = input.sym_sizes().vec();
  for (int64_t i = 0; i < spatial; ++i) {
    c10::SymInt& size = sizes[input.dim() - spatial + i];
    size = size + (2 * geometry.padding[i]) - ((window[i] - 1) * geometry.dilation[i]) - 1;
    TORCH_SYM_CHECK(size.sym_ge(0), "an input of the sizes ", input.sym_sizes(),
                    " is too small for the window ", window);
    size = (size / geometry.stride[i]) + 1;
  }
  return sizes;
}

Tensor empty_channels_last(Sizes sizes, int64_t spatial, const at::TensorOptions& options) {
  const int64_t channels = std::ssize(sizes) - spatial - 1;
  std::rotate(sizes.begin() + channels, sizes.begin() + channels + 1, sizes.end());
  return at::empty_symint(sizes, options).movedim(-1, channels);
}

/// The arguments that convolutions and linear layers have in common.
struct LayerCall {
  /// `sizes` are those of the result, before a residual is broadcast with it.
  template <class ToImage, class FromImage>
  Tensor run(const Sizes& sizes, Geometry geometry, ToImage to_image, FromImage from_image) const {
    const PlainCalls plain;
    check();
    const int64_t spatial = weight.dim() - 2;
    const at::TensorOptions options = input.options().dtype(output_grid ? at::kByte : at::kFloat);
    const Sizes all = residual ? at::infer_size_symint(sizes, residual->sym_sizes()) : sizes;
    if (input.is_meta()) return empty_channels_last(all, spatial, options);

    const Activation image{to_image(input), QParams::of(input_grid)};
    const Filter filter{weight, weight_scale.contiguous(), bias.contiguous(), std::move(geometry)};
    TORCH_CHECK(is_finite(filter.scale) && is_finite(filter.bias),
                "the scale and the bias of an int8 operator must be finite");
    Epilogue epilogue{.min = min, .max = max, .grid = grid_of(output_grid)};
    if (residual) epilogue.residual = {*residual, grid_of(residual_grid)};
    Tensor result;
    if (residual && residual->sym_sizes() != c10::SymIntArrayRef(sizes)) {
      result = finish(from_image(convolve(image, filter, {})), epilogue);
    } else {
      if (epilogue.residual) epilogue.residual->tensor = to_image(epilogue.residual->tensor);
      result = from_image(convolve(image, filter, epilogue));
    }
    return result.movedim(-spatial - 1, -1).contiguous().movedim(-1, -spatial - 1);
  }

  void check() const {
    check_dtype("input", input, at::kByte);
    check_dtype("weight", weight, at::kChar);
    for (const Tensor* numbers : {&weight_scale, &bias}) {
      check_dtype("scale or bias", *numbers, at::kFloat);
      TORCH_CHECK(numbers->dim() == 1 && numbers->sym_size(0) == weight.sym_size(0),
                  "a scale or a bias must have a number for each of the ", weight.sym_size(0),
                  " output channels, but has the sizes ", numbers->sym_sizes());
    }
    TORCH_CHECK(weight.sym_numel() > 0, "the weight of an int8 operator must not be empty");
    if (residual) check_dtype("residual", *residual, residual_grid ? at::kByte : at::kFloat);
  }

  static std::optional<QParams> grid_of(const OptionalTensor& stored) {
    return stored ? std::optional(QParams::of(*stored)) : std::nullopt;
  }

  Tensor input, input_grid, weight, weight_scale, bias;
  OptionalTensor residual, residual_grid;
  std::optional<double> min, max;
  OptionalTensor output_grid;
};

Tensor conv(const Tensor& input, const Tensor& input_grid, const Tensor& weight,
            const Tensor& weight_scale, const Tensor& bias, c10::IntArrayRef stride,
            c10::IntArrayRef padding, c10::IntArrayRef dilation, int64_t groups,
            const OptionalTensor& residual, const OptionalTensor& residual_grid,
            std::optional<double> min, std::optional<double> max,
            const OptionalTensor& output_grid) {
  TORCH_CHECK(weight.dim() > 2 && groups > 0 && weight.sym_size(0) % groups == 0,
              "a weight of the sizes ", weight.sym_sizes(), " cannot convolve ", groups, " groups");
  Geometry geometry{stride.vec(), padding.vec(), dilation.vec(), groups};
  Sizes sizes = slid(input, weight.sym_sizes().slice(2), geometry);
  const bool batched = input.dim() == weight.dim();
  c10::SymInt& channels = sizes[batched ? 1 : 0];
  TORCH_SYM_CHECK(channels.sym_eq(weight.sym_size(1) * groups), "the input must have ",
                  weight.sym_size(1) * groups, " channels, but has the sizes ", input.sym_sizes());
  channels = weight.sym_size(0);

  // A line is an image with one row.
  const bool is_line = weight.dim() == 3;
  if (is_line) geometry = {{1, stride[0]}, {0, padding[0]}, {1, dilation[0]}, groups};
  const auto to_image = [&](const Tensor& tensor) {
    const Tensor batch = batched ? tensor : tensor.unsqueeze(0);
    return is_line ? batch.unsqueeze(2) : batch;
  };
  const auto from_image = [&](const Tensor& image) {
    const Tensor batch = is_line ? image.squeeze(2) : image;
    return batched ? batch : batch.squeeze(0);
  };
  return LayerCall{input,    input_grid,    weight, weight_scale, bias,
                   residual, residual_grid, min,    max,          output_grid}
      .run(sizes, std::move(geometry), to_image, from_image);
}

Tensor linear(const Tensor& input, const Tensor& input_grid, const Tensor& weight,
              const Tensor& weight_scale, const Tensor& bias, const OptionalTensor& residual,
              const OptionalTensor& residual_grid, std::optional<double> min,
              std::optional<double> max, const OptionalTensor& output_grid) {
  TORCH_CHECK(weight.dim() == 2 && input.dim() > 0 && input.sym_size(-1) == weight.sym_size(1),
              "a weight of the sizes ", weight.sym_sizes(), " does not fit an input of the sizes ",
              input.sym_sizes());
  Sizes sizes = input.sym_sizes().vec();
  sizes.back() = weight.sym_size(0);

  // Each row is a pixel. The convolution is faster than oneDNN's own product of matrices.
  const auto to_image = [](const Tensor& rows) {
    const int64_t images = rows.numel() > 0 ? 1 : 0;
    const int64_t width = std::max<int64_t>(rows.numel() / rows.size(-1), 1);
    return rows.reshape({images, 1, width, rows.size(-1)}).permute({0, 3, 1, 2});
  };
  const auto from_image = [&](const Tensor& image) {
    return image.permute({0, 2, 3, 1}).reshape_symint(sizes);
  };
  return LayerCall{input,    input_grid,    weight, weight_scale, bias,
                   residual, residual_grid, min,    max,          output_grid}
      .run(sizes, {{1, 1}, {0, 0}, {1, 1}}, to_image, from_image);
}

/// Raises each element of `result` to the greatest in its window along one axis.
void take_maxima(const Tensor& result, const Tensor& input, int64_t axis, int64_t taps,
                 const Geometry& geometry) {
  const int64_t dim = input.dim() - std::ssize(geometry.stride) + axis;
  const int64_t step = geometry.stride[axis];
  for (int64_t k = 0; k < taps; ++k) {
    const int64_t offset = (k * geometry.dilation[axis]) - geometry.padding[axis];
    const int64_t first = offset < 0 ? (step - 1 - offset) / step : 0;
    const Tensor source = input.slice(dim, (first * step) + offset, std::nullopt, step);
    const int64_t count = std::min(source.size(dim), result.size(dim) - first);
    if (count <= 0) continue;
    Tensor part = result.narrow(dim, first, count);
    at::maximum_out(part, part, source.narrow(dim, 0, count));
  }
}

Tensor max_pool(const Tensor& input, c10::IntArrayRef kernel_size, c10::IntArrayRef stride,
                c10::IntArrayRef padding, c10::IntArrayRef dilation) {
  const PlainCalls plain;
  const int64_t spatial = std::ssize(kernel_size);
  check_dtype("input", input, at::kByte);
  check_each("kernel_size", kernel_size, spatial, 1);
  const Geometry geometry{stride.vec(), padding.vec(), dilation.vec()};
  const Sizes last = slid(input, c10::fromIntArrayRefSlow(kernel_size), geometry);
  if (input.is_meta()) return empty_channels_last(last, spatial, input.options());
  // One axis at a time takes fewer passes than the whole window, and over longer runs.
  Tensor result = input;
  Sizes sizes = input.sym_sizes().vec();
  for (int64_t axis = 0; axis < spatial; ++axis) {
    sizes.end()[axis - spatial] = last.end()[axis - spatial];
    const Tensor source =
        std::exchange(result, empty_channels_last(sizes, spatial, input.options()).zero_());
    take_maxima(result, source, axis, kernel_size[axis], geometry);
  }
  return result;
}

Tensor quantize_onto(const Tensor& input, const Tensor& grid, bool finite) {
  const PlainCalls plain;
  check_dtype("input", input, at::kFloat);
  return input.is_meta() ? at::empty_like(input, at::kByte)
                         : quantize(input, QParams::of(grid), finite);
}

}  // namespace

// Those of the namespace `fxx` have effects, and these have none.
TORCH_LIBRARY(fxx_int8, library) {
  const auto define = [&](const std::string& name, const std::string& arguments, auto* kernel) {
    library.def((name + "(" + arguments + ") -> Tensor").c_str());
    library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::CPU, kernel));
    library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Meta, kernel));
    library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Autograd,
                                               torch::CppFunction::makeFallthrough()));
  };
  const std::string product =
      "Tensor input, Tensor input_grid, Tensor weight, Tensor weight_scale, Tensor bias, ";
  const std::string epilogue =
      "*, Tensor? residual=None, Tensor? residual_grid=None, float? min=None, float? max=None, "
      "Tensor? output_grid=None";
  const std::string window = "int[] stride, int[] padding, int[] dilation";
  define("quantize", "Tensor input, Tensor grid, bool finite=False", quantize_onto);
  define("conv", product + window + ", int groups, " + epilogue, conv);
  define("linear", product + epilogue, linear);
  define("max_pool", "Tensor input, int[] kernel_size, " + window, max_pool);
}

}  // namespace fxx::int8
