// Convolutions and pooling. They keep the channels last, and so does all that follows
// them.
#include <ATen/Context.h>

#include <algorithm>

#include "fxx/ir/target.h"
#include "fxx/plan/rules/layers.h"

namespace fxx::plan {
namespace {

using kernels::Window;

/// One number for each dimension of an image, from a list that may give a single one for all.
Dims for_each_axis(const c10::IValue& list, size_t rank) {
  const Dims numbers = list.toDimVector();
  return numbers.size() == 1 ? Dims(rank, numbers[0]) : numbers;
}

/// How a window moves over the dimensions after the batch and the channels.
using Axes = c10::SmallVector<Window::Axis, 3>;

Axes axes_of(const Site& site, c10::IntArrayRef taps, const Dims& stride, const Dims& padding,
             const Dims& dilation) {
  Axes axes;
  for (size_t d = 0; d < taps.size(); ++d) {
    axes.push_back({site.tensor(0).sizes()[d + 2], site.recorded.sizes[d + 2], taps[d], stride[d],
                    padding[d], dilation[d]});
  }
  return axes;
}

at::Tensor dense_images(Site& site, size_t argument) {
  const at::Tensor given = site.tensor(argument);
  return site.builder.conform(site.builder.widen(given),
                              Layout::channels_last(at::kFloat, given.sizes()));
}

at::Tensor slide(Site& site, Window::Kind kind, const Axes& axes, const at::Tensor& weight = {},
                 const Epilogue& epilogue = {}) {
  Builder& builder = site.builder;
  const at::Tensor input = dense_images(site, 0);
  const at::Tensor output =
      builder.buffers.add(Layout::channels_last(at::kFloat, site.recorded.sizes));
  Step step{.node = builder.node, .writes = {builder.buffers.id_of(output)}};
  step.task = Window{.kind = kind,
                     .images = input.size(0),
                     .channels = input.size(1),
                     .height = axes.size() == 2 ? axes[0] : Window::Axis{1, 1, 1},
                     .width = axes.back(),
                     .input = builder.read_by(step, input),
                     .output = builder.buffers.place_of(output),
                     .weight = builder.read_by(step, weight.defined() ? weight : input),
                     .epilogue = epilogue.read_by(step, builder)};
  builder.emit(std::move(step));
  return builder.narrow(output, site.recorded.dtype);
}

at::Tensor depthwise(Site& site, const Axes& axes) {
  const at::Tensor weight = site.tensor(1);
  const auto by_tap = [&] {
    const at::Tensor moved = weight.movedim(0, -1);
    return site.builder.conform(moved, Layout::contiguous(at::kFloat, moved.sizes()));
  };
  const at::Tensor taps =
      Buffers::is_stand_in(weight) ? by_tap() : site.weights.derived("taps", {weight}, by_tap);
  return slide(site, Window::Kind::Weighted, axes, taps,
               Epilogue::absorb(site, site.tensor(2), site.recorded.with(at::kFloat), 1,
                                /*takes_residual=*/false));
}

at::Tensor depthwise_weight_gradient(Site& site) {
  Builder& builder = site.builder;
  const Dims& sizes = site.recorded.sizes;
  const at::Tensor gradient = dense_images(site, 0);
  const at::Tensor input = dense_images(site, 1);
  const auto axis = [&](int64_t d) {
    const auto number = [&](size_t i) { return for_each_axis(site.args[i], 2)[d]; };
    return Window::Axis{input.size(d + 2), gradient.size(d + 2), sizes[d + 2], number(3), number(4),
                        number(5)};
  };
  const at::Tensor by_tap =
      builder.buffers.add(Layout::contiguous(at::kFloat, {1, sizes[2], sizes[3], sizes[0]}));
  Step step{.node = builder.node, .writes = {builder.buffers.id_of(by_tap)}};
  step.task = Window{.kind = Window::Kind::WeightGradient,
                     .images = input.size(0),
                     .channels = input.size(1),
                     .height = axis(0),
                     .width = axis(1),
                     .input = builder.read_by(step, input),
                     .output = builder.buffers.place_of(by_tap),
                     .weight = builder.read_by(step, gradient)};
  builder.emit(std::move(step));
  return builder.narrow(by_tap, site.recorded.dtype).movedim(-1, 0);
}

at::Tensor winograd_weight_gradient(Site& site) {
  Builder& builder = site.builder;
  const std::array given = {dense_images(site, 0), dense_images(site, 1)};
  const at::Tensor output =
      builder.buffers.add(Layout::dense(at::kFloat, site.recorded.sizes, site.tensor(2).strides()));
  Step step{.node = builder.node, .writes = {builder.buffers.id_of(output)}};
  const auto read = [&](const at::Tensor& images) -> kernels::WeightGradient::Images {
    return {builder.read_by(step, images), images.size(2), images.size(3), images.size(1)};
  };
  const Dims padding = for_each_axis(site.args[4], 2);
  step.task = kernels::WeightGradient{
      .images = given[0].size(0),
      .gradient = read(given[0]),
      .input = read(given[1]),
      .padding = {padding[0], padding[1]},
      .output = builder.buffers.place_of(output),
      .output_strides = {output.stride(0), output.stride(1), output.stride(2), output.stride(3)}};
  builder.emit(std::move(step));
  return builder.narrow(output, site.recorded.dtype);
}

/// The arguments are the gradient, the input, the weight, the stride, the padding and the dilation.
at::Tensor weight_gradient(Site& site) {
  const Dims& sizes = site.recorded.sizes;
  const int64_t channels = site.tensor(1).size(1);
  if (!is_kernel_float(site.recorded.dtype)) return {};
  if (sizes[0] == channels && sizes[1] == 1 && sizes[3] <= Window::kMostGradientTaps)
    return depthwise_weight_gradient(site);
  const auto are_ones = [&](size_t i) { return for_each_axis(site.args[i], 2) == Dims{1, 1}; };
  const bool fits = sizes == Dims{sizes[0], channels, 3, 3} && are_ones(3) && are_ones(5);
  return fits ? winograd_weight_gradient(site) : at::Tensor();
}

at::Tensor padded_input(Site& site, const at::Tensor& input, const Axes& axes) {
  Dims sizes(input.sizes());
  Dims before(2, 0);
  Dims after(2, 0);
  for (const Window::Axis& axis : axes) {
    const int64_t reach = ((axis.output - 1) * axis.stride) + ((axis.taps - 1) * axis.dilation) + 1;
    before.push_back(axis.padding);
    after.push_back(std::max<int64_t>(reach - axis.padding - axis.input, 0));
    sizes[before.size() - 1] += before.back() + after.back();
  }
  return site.builder.pad(input, before, after, 0,
                          Layout::channels_last(input.scalar_type(), sizes));
}

/// With fewer channels or patches, the transforms cost what they save.
bool suits_winograd(const Axes& axes, int64_t images, int64_t channels, int64_t columns) {
  constexpr int64_t kLeastChannels = 32;
  constexpr int64_t kLeastPatches = 24;
  const auto fits = [](const Window::Axis& axis) {
    return axis.taps == 3 && axis.stride == 1 && axis.dilation == 1 && axis.output >= 4;
  };
  return axes.size() == 2 && std::ranges::all_of(axes, fits) &&
         std::min(channels, columns) >= kLeastChannels &&
         images * (axes[0].output / 2) * (axes[1].output / 2) >= kLeastPatches;
}

at::Tensor as_products(Site& site, const Axes& axes, int64_t groups) {
  Builder& builder = site.builder;
  const at::Tensor weight = site.tensor(1);
  const bool in_pairs = suits_bfloat16_products(weight);
  // A pixel that several taps read is better rounded once.
  const bool has_taps = weight.numel() > weight.size(0) * weight.size(1);
  const at::Tensor given = site.tensor(0);
  const at::Tensor input = padded_input(site,
                                        !in_pairs  ? builder.widen(given)
                                        : has_taps ? given
                                                   : builder.widest(given),
                                        axes);
  const Layout layout = Layout::channels_last(at::kFloat, site.recorded.sizes);
  kernels::Gemm task{
      .rows = {input.size(0)}, .row_strides = {input.stride(0)}, .output_stride = weight.size(0)};
  const kernels::Filter filter{.channels = weight.size(1),
                               .taps = c10::multiply_integers(weight.sizes().slice(2))};
  const bool has_whole_pixels =
      (in_pairs ? filter.channels : filter.block_channels()) == input.size(1);
  for (const Window::Axis& axis : axes) {
    const int64_t stride = input.strides()[task.rows.size() + 1];
    task.rows.push_back(axis.output);
    task.row_strides.push_back(stride * axis.stride);
    if (&axis == &axes.back() && has_whole_pixels && axis.dilation == 1) continue;
    for (const int64_t start : std::exchange(task.runs, {})) {
      for (int64_t tap = 0; tap < axis.taps; ++tap)
        task.runs.push_back(start + (tap * axis.dilation * stride));
    }
  }
  if (suits_winograd(axes, layout.sizes[0], filter.channels, weight.size(0) / groups))
    task.method = kernels::Gemm::Method::Winograd;
  if (in_pairs) task.method = kernels::Gemm::Method::BFloat16;
  const at::Tensor output = builder.buffers.add(layout);
  const Epilogue epilogue = Epilogue::absorb(site, site.tensor(2), layout, 1);
  const int64_t columns = weight.size(0) / groups;
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t first = group * columns;
    emit_layer(site, task, input.narrow(1, group * filter.channels, filter.channels),
               weight.narrow(0, first, columns), epilogue.narrow(first, columns),
               output.narrow(1, first, columns));
  }
  return builder.narrow(output, site.recorded.dtype);
}

/// oneDNN's kernel on a packed weight, where libtorch has it.
at::Tensor by_library(Site& site, const Axes& axes, int64_t groups) {
  if (!at::hasMKLDNN() || axes.size() != 2 || site.recorded.dtype != at::kFloat ||
      Buffers::is_stand_in(site.tensor(1)))
    return {};
  const auto each = [&](int64_t Window::Axis::* field) {
    return std::vector{axes[0].*field, axes[1].*field};
  };
  const at::Tensor input = site.builder.conform(
      site.tensor(0), Layout::channels_last(at::kFloat, site.tensor(0).sizes()));
  const auto [padding, stride, dilation] = std::tuple(
      each(&Window::Axis::padding), each(&Window::Axis::stride), each(&Window::Axis::dilation));
  const Stack packing = {site.tensor(1), padding, stride, dilation, groups, input.sizes()};
  const at::Tensor weight = site.weights.derived(
      c10::str("oneDNN ", groups, input.sizes()), {site.tensor(1)},
      [&] { return call_operator("mkldnn::_reorder_convolution_weight", packing).toTensor(); });
  return site.call("mkldnn::_convolution_pointwise",
                   {input, weight, site.args[2], padding, stride, dilation, groups, "none",
                    c10::List<std::optional<c10::Scalar>>(), ""},
                   Layout::channels_last(at::kFloat, site.recorded.sizes));
}

at::Tensor convolve(Site& site, int64_t groups) {
  // With fewer channels in a group, most of each vector would be idle.
  constexpr int64_t kLeastColumns = 8;
  const at::Tensor weight = site.tensor(1);
  if (!is_float_layer(site) || site.tensor(0).dim() != weight.dim()) return {};
  const size_t rank = weight.dim() - 2;
  const c10::IntArrayRef taps = weight.sizes().slice(2);
  const Dims dilation = for_each_axis(site.args[5], rank);
  const bool is_named = site.args[4].isString();
  Dims padding = is_named ? Dims(rank, 0) : for_each_axis(site.args[4], rank);
  if (is_named && site.args[4].toStringView() == "same") {
    for (size_t d = 0; d < rank; ++d) padding[d] = dilation[d] * (taps[d] - 1) / 2;
  }
  const Axes axes = axes_of(site, taps, for_each_axis(site.args[3], rank), padding, dilation);
  if (rank <= 2 && groups > 1 && groups == weight.size(0) && weight.size(1) == 1)
    return depthwise(site, axes);
  if (groups == 1 || weight.size(0) / groups >= kLeastColumns)
    return as_products(site, axes, groups);
  return is_named ? at::Tensor() : by_library(site, axes, groups);
}

/// A pool is not worth a change of layout.
bool is_channels_last_image(const at::Tensor& input) {
  return input.dim() == 4 && is_kernel_float(input.scalar_type()) &&
         Layout::channels_last(input.scalar_type(), input.sizes()).fits(input) &&
         input.size(1) >= 4;
}

at::Tensor pool(Site& site, Window::Kind kind, const Dims& dilation) {
  if (!is_channels_last_image(site.tensor(0))) return {};
  const Dims taps = for_each_axis(site.args[1], 2);
  const Dims stride = site.args[2].toListRef().empty() ? taps : for_each_axis(site.args[2], 2);
  return slide(site, kind, axes_of(site, taps, stride, for_each_axis(site.args[3], 2), dilation));
}

at::Tensor adaptive_mean(Site& site) {
  // A window adds the taps of each axis one by one, which is too coarse for more.
  constexpr int64_t kMostTaps = 64;
  const at::Tensor input = site.tensor(0);
  if (!is_channels_last_image(input)) return {};
  const Dims& sizes = site.recorded.sizes;
  const Dims taps = {input.size(2) / sizes[2], input.size(3) / sizes[3]};
  if (input.size(2) % sizes[2] != 0 || input.size(3) % sizes[3] != 0) return {};
  if (std::max(taps[0], taps[1]) > kMostTaps) return {};
  return slide(site, Window::Kind::Mean, axes_of(site, taps, taps, {0, 0}, {1, 1}));
}

}  // namespace

void add_image_rules(Rules& rules) {
  rules.add({"conv1d", "conv2d", "conv3d", "conv1d.padding", "conv2d.padding", "conv3d.padding"},
            [](Site& site) { return convolve(site, site.args[6].toInt()); });
  rules.add({"convolution"}, [](Site& site) {
    const bool is_transposed = site.args[6].toBool();
    return is_transposed ? at::Tensor() : convolve(site, site.args[8].toInt());
  });
  rules.add({"weight_gradient"}, weight_gradient, "fxx");
  rules.add({"max_pool2d"}, [](Site& site) {
    return pool(site, Window::Kind::Max, for_each_axis(site.args[4], 2));
  });
  rules.add({"avg_pool2d"}, [](Site& site) {
    const auto kind = site.args[5].toBool() ? Window::Kind::MeanWithPadding : Window::Kind::Mean;
    return site.args[6].isNone() ? pool(site, kind, {1, 1}) : at::Tensor();
  });
  rules.add({"adaptive_avg_pool2d", "_adaptive_avg_pool2d"}, adaptive_mean);
}

}  // namespace fxx::plan
