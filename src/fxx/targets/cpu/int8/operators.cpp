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
#include "fxx/targets/cpu/int8/onednn.h"

namespace fxx::int8 {
namespace {

using at::Tensor;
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

std::optional<QParams> grid_of(const std::optional<Tensor>& stored) {
  return stored ? std::optional(QParams::of(*stored)) : std::nullopt;
}

void call_layer(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const c10::IValue& residual = Layer::residual_among(arguments);
  Tensor result = Layer(arguments).run(arguments[0].toTensor(),
                                       residual.isTensor() ? residual.toTensor() : Tensor());
  torch::jit::drop(*stack, arguments.size());
  stack->emplace_back(std::move(result));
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

Layer::Layer(c10::ArrayRef<c10::IValue> arguments)
    : weight_(arguments[2].toTensor()),
      scale_(arguments[3].toTensor()),
      bias_(arguments[4].toTensor()),
      input_grid_(arguments[1].toTensor()),
      residual_grid_(arguments.end()[-4].toOptional<Tensor>()),
      output_grid_(arguments.end()[-1].toOptional<Tensor>()),
      min_(arguments.end()[-3].toOptional<double>()),
      max_(arguments.end()[-2].toOptional<double>()) {
  if (arguments[5].isList())
    geometry_ = {arguments[5].toIntVector(), arguments[6].toIntVector(), arguments[7].toIntVector(),
                 arguments[8].toInt()};
}

const c10::IValue& Layer::residual_among(c10::ArrayRef<c10::IValue> arguments) {
  return arguments.end()[-5];
}

void Layer::check(const Tensor& input, const Tensor& residual) const {
  check_dtype("input", input, at::kByte);
  check_dtype("weight", weight_, at::kChar);
  for (const Tensor* numbers : {&scale_, &bias_}) {
    check_dtype("scale or bias", *numbers, at::kFloat);
    TORCH_CHECK(numbers->dim() == 1 && numbers->sym_size(0) == weight_.sym_size(0),
                "a scale or a bias must have a number for each of the ", weight_.sym_size(0),
                " output channels, but has the sizes ", numbers->sym_sizes());
  }
  TORCH_CHECK(weight_.sym_numel() > 0, "the weight of an int8 operator must not be empty");
  if (residual.defined())
    check_dtype("residual", residual, residual_grid_ ? at::kByte : at::kFloat);
}

Sizes Layer::result_sizes(const Tensor& input) const {
  const c10::SymIntArrayRef weight = weight_.sym_sizes();
  if (!geometry_) {
    TORCH_CHECK(weight.size() == 2 && input.dim() > 0 && input.sym_size(-1) == weight[1],
                "a weight of the sizes ", weight, " does not fit an input of the sizes ",
                input.sym_sizes());
    Sizes sizes = input.sym_sizes().vec();
    sizes.back() = weight[0];
    return sizes;
  }
  const int64_t groups = geometry_->groups;
  TORCH_CHECK(weight.size() > 2 && groups > 0 && weight[0] % groups == 0, "a weight of the sizes ",
              weight, " cannot convolve ", groups, " groups");
  Sizes sizes = slid(input, weight.slice(2), *geometry_);
  c10::SymInt& channels = sizes.end()[1 - weight_.dim()];
  TORCH_SYM_CHECK(channels.sym_eq(weight[1] * groups), "the input must have ", weight[1] * groups,
                  " channels, but has the sizes ", input.sym_sizes());
  channels = weight[0];
  return sizes;
}

/// A line is an image with one row. Each row of a linear layer's input is a pixel, since the
/// convolution is faster than oneDNN's own product of matrices.
Tensor Layer::as_images(const Tensor& tensor) const {
  if (!geometry_) {
    const int64_t images = tensor.numel() > 0 ? 1 : 0;
    const int64_t width = std::max<int64_t>(tensor.numel() / tensor.size(-1), 1);
    return tensor.reshape({images, 1, width, tensor.size(-1)}).permute({0, 3, 1, 2});
  }
  const Tensor batch = tensor.dim() == weight_.dim() ? tensor : tensor.unsqueeze(0);
  return weight_.dim() == 3 ? batch.unsqueeze(2) : batch;
}

Filter Layer::image_filter() const {
  Geometry geometry = geometry_.value_or(Geometry());
  while (geometry.stride.size() < 2) {
    geometry.stride.insert(geometry.stride.begin(), 1);
    geometry.padding.insert(geometry.padding.begin(), 0);
    geometry.dilation.insert(geometry.dilation.begin(), 1);
  }
  return {weight_, scale_.contiguous(), bias_.contiguous(), std::move(geometry)};
}

Tensor Layer::run(const Tensor& input, const Tensor& residual) const {
  const PlainCalls plain;
  const Sizes sizes = result_sizes(input);
  check(input, residual);
  const int64_t channels = 1 - weight_.dim();
  const Sizes all = residual.defined() ? at::infer_size_symint(sizes, residual.sym_sizes()) : sizes;
  if (input.is_meta())
    return empty_channels_last(all, weight_.dim() - 2,
                               input.options().dtype(output_grid_ ? at::kByte : at::kFloat));

  const Activation images{as_images(input), grid_of(input_grid_)};
  const Filter filter = image_filter();
  TORCH_CHECK(is_finite(filter.scale) && is_finite(filter.bias),
              "the scale and the bias of an int8 operator must be finite");
  std::call_once(packing_, [&] { packed_ = onednn::pack(filter, images.tensor); });
  const auto convolved = [&](const Epilogue& epilogue) {
    const Tensor result = convolve(images, filter, packed_.get(), epilogue);
    return (geometry_ ? result : result.movedim(1, -1)).reshape_symint(sizes);
  };
  const bool broadcasts = residual.defined() && residual.sym_sizes() != c10::SymIntArrayRef(sizes);
  Epilogue epilogue{.min = min_, .max = max_, .grid = grid_of(output_grid_)};
  if (residual.defined())
    epilogue.residual = {broadcasts ? residual : as_images(residual), grid_of(residual_grid_)};
  const Tensor result = broadcasts ? finish(convolved({}), epilogue) : convolved(epilogue);
  return result.movedim(channels, -1).contiguous().movedim(-1, channels);
}

// Those of the namespace `fxx` have effects, and these have none.
TORCH_LIBRARY(fxx_int8, library) {
  const auto define = [&](const std::string& name, const std::string& arguments, auto kernel) {
    library.def((name + "(" + arguments + ") -> Tensor").c_str());
    library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::CPU, kernel()));
    library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Meta, kernel()));
    library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Autograd,
                                               torch::CppFunction::makeFallthrough()));
  };
  const auto layer = [] { return torch::CppFunction::makeFromBoxedFunction<call_layer>(); };
  const std::string product =
      "Tensor input, Tensor input_grid, Tensor weight, Tensor weight_scale, Tensor bias, ";
  const std::string epilogue =
      "*, Tensor? residual=None, Tensor? residual_grid=None, float? min=None, float? max=None, "
      "Tensor? output_grid=None";
  const std::string window = "int[] stride, int[] padding, int[] dilation";
  define("quantize", "Tensor input, Tensor grid, bool finite=False", [] { return quantize_onto; });
  define("conv", product + window + ", int groups, " + epilogue, layer);
  define("linear", product + epilogue, layer);
  define("max_pool", "Tensor input, int[] kernel_size, " + window, [] { return max_pool; });
}

}  // namespace fxx::int8
