#include "fxx/training/convolutions.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/mm.h>
#include <torch/library.h>

#include "fxx/targets/cpu/tasks.h"

namespace fxx::training {
namespace {

using at::Tensor;

constexpr size_t kAxes = 2;

struct Convolution {
  /// From ATen, that of the input or that of the weight.
  Tensor library_gradient(const Tensor& g, bool of_input) const {
    // ATen would rearrange the weight, even where it needs only its sizes.
    const Tensor filters = of_input ? weight : weight.new_zeros({}).expand(weight.sizes());
    const auto [for_input, for_weight, for_bias] =
        at::convolution_backward(g, input, filters, std::nullopt, stride, padding, dilation, false,
                                 {0, 0}, groups, {of_input, !of_input, false});
    return of_input ? for_input : for_weight;
  }

  bool is_depthwise() const {
    return groups > 1 && groups == weight.size(0) && weight.size(1) == 1;
  }
  bool has_unit_stride() const { return stride == c10::DimVector{1, 1}; }
  bool is_product() const {
    return groups == 1 && has_unit_stride() && padding == c10::DimVector{0, 0} &&
           weight.size(2) * weight.size(3) == 1;
  }

  Tensor input;
  Tensor weight;
  c10::DimVector stride;
  c10::DimVector padding;
  c10::DimVector dilation;
  int64_t groups;
};

/// Of the operator `fxx::weight_gradient`, where no plan runs it.
Tensor library_weight_gradient(const Tensor& g, const Tensor& input, const Tensor& weight,
                               c10::IntArrayRef stride, c10::IntArrayRef padding,
                               c10::IntArrayRef dilation) {
  return Convolution{input,
                     weight,
                     c10::DimVector(stride),
                     c10::DimVector(padding),
                     c10::DimVector(dilation),
                     input.size(1) / weight.size(1)}
      .library_gradient(g, /*of_input=*/false);
}

/// A row for each pixel.
Tensor as_rows(const Tensor& images) { return images.permute({0, 2, 3, 1}).flatten(0, 2); }

Tensor input_gradient(const Convolution& layer, const Tensor& g) {
  const auto& [input, weight, stride, padding, dilation, groups] = layer;
  if (layer.is_product()) {
    const Tensor rows = at::mm(as_rows(g), weight.flatten(1));
    return rows.reshape({input.size(0), input.size(2), input.size(3), -1}).permute({0, 3, 1, 2});
  }
  c10::DimVector border;
  for (size_t d = 0; d < kAxes; ++d)
    border.push_back((dilation[d] * (weight.sizes()[d + 2] - 1)) - padding[d]);
  if (!layer.has_unit_stride() || std::ranges::min(border) < 0 ||
      (groups > 1 && !layer.is_depthwise()))
    return layer.library_gradient(g, /*of_input=*/true);
  const auto convolve = [&](const Tensor& images, const Tensor& filters) {
    return at::convolution(images, filters, {}, layer.stride, border, layer.dilation, false, {0, 0},
                           layer.groups);
  };
  if (layer.is_depthwise()) return convolve(g, weight.flip({2, 3}));
  // Mirroring the images moves whole pixels, and is quicker than mirroring the filters.
  return convolve(g.flip({2, 3}), weight.transpose(0, 1)).flip({2, 3});
}

/// The product of the gradient with a copy of all patches. ATen would spend more time rearranging a
/// large weight.
Tensor weight_gradient_of_patches(const Convolution& layer, const Tensor& g) {
  const auto& [input, weight, stride, padding, dilation, groups] = layer;
  Tensor patches = at::constant_pad_nd(input, {padding[1], padding[1], padding[0], padding[0]});
  for (int64_t d = 0; d < 2; ++d) {
    const int64_t reach = (dilation[d] * (weight.size(d + 2) - 1)) + 1;
    patches = patches.unfold(d + 2, reach, stride[d]).slice(-1, 0, reach, dilation[d]);
  }
  const Tensor rows = as_rows(g).t();
  // The taps must come last in the weight. That takes a slow copy, so the smaller tensor has it.
  const bool has_taps_last = weight.stride(1) > 1 && rows.size(1) < rows.size(0);
  patches =
      has_taps_last ? patches.permute({0, 2, 3, 1, 4, 5}) : patches.permute({0, 2, 3, 4, 5, 1});
  const Tensor sums =
      at::mm(rows, patches.reshape({rows.size(1), -1})).unflatten(1, patches.sizes().slice(3));
  return has_taps_last ? sums : sums.movedim(-1, 1);
}

/// With fewer channels or pixels, the transforms cost what they save. The processor's own products
/// of bfloat16 are quicker still.
bool suits_winograd(const Convolution& layer, const Tensor& g) {
  constexpr int64_t kLeastChannels = 16;
  constexpr int64_t kLeastPixels = 256;
  const Tensor& weight = layer.weight;
  const bool is_float = g.scalar_type() == at::kFloat ||
                        (g.scalar_type() == at::kBFloat16 && !kernels::has_bfloat16_products());
  return is_float && layer.groups == 1 && layer.has_unit_stride() &&
         layer.dilation == c10::DimVector{1, 1} && weight.sizes().slice(2).equals({3, 3}) &&
         std::min(weight.size(0), weight.size(1)) >= kLeastChannels &&
         std::min(g.size(2), g.size(3)) >= 4 && g.numel() / g.size(1) >= kLeastPixels;
}

Tensor weight_gradient(const Convolution& layer, const Tensor& g) {
  const auto& [input, weight, stride, padding, dilation, groups] = layer;
  if (layer.is_product()) return at::mm(as_rows(g).t(), as_rows(input)).reshape(weight.sizes());
  if (layer.is_depthwise() || suits_winograd(layer, g)) {
    return call_operator("fxx::weight_gradient",
                         {g, input, weight, c10::IntArrayRef(stride), c10::IntArrayRef(padding),
                          c10::IntArrayRef(dilation)})
        .toTensor();
  }
  constexpr int64_t kMostCopied = 3 << 20;
  const int64_t copied = g.numel() / g.size(1) * (weight.numel() / weight.size(0));
  return groups == 1 && copied <= kMostCopied ? weight_gradient_of_patches(layer, g)
                                              : layer.library_gradient(g, /*of_input=*/false);
}

}  // namespace

Stack convolution_backward(const Stack& arguments) {
  const auto numbers = [&](size_t i) {
    c10::DimVector each = arguments[i].toDimVector();
    each.resize(kAxes, each.front());
    return each;
  };
  const Tensor& g = arguments[0].toTensor();
  const bool is_transposed = arguments[7].toBool();
  if (g.dim() != kAxes + 2 || is_transposed || g.numel() == 0 ||
      arguments[1].toTensor().numel() == 0)
    return {};
  const Convolution layer{
      arguments[1].toTensor(), arguments[2].toTensor(), numbers(4), numbers(5), numbers(6),
      arguments[9].toInt()};
  const c10::List<bool> wanted = arguments[10].toBoolList();
  return {wanted[0] ? input_gradient(layer, g) : Tensor(),
          wanted[1] ? weight_gradient(layer, g) : Tensor(),
          wanted[2] ? g.sum({0, 2, 3}) : Tensor()};
}

TORCH_LIBRARY_FRAGMENT(fxx, library) {
  library.def(
      "weight_gradient(Tensor grad, Tensor input, Tensor weight, int[] stride, int[] padding, "
      "int[] dilation) -> Tensor",
      torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, library_weight_gradient));
}

}  // namespace fxx::training
