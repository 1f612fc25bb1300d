#include "fxx/targets/cpu/int8/layer.h"

#include <ATen/ops/convolution.h>

#include "fxx/targets/cpu/int8/onednn.h"

namespace fxx::int8 {
namespace {

/// Whether the ends of the grid do the clamping, since the bounds round to them.
bool saturates(const Epilogue& epilogue) {
  if (!epilogue.grid) return false;
  const QParams grid = *epilogue.grid;
  const auto is_end = [&](std::optional<double> bound, uint8_t end) {
    return !bound || grid.code(static_cast<float>(*bound)) == end;
  };
  return is_end(epilogue.min, 0) && is_end(epilogue.max, 255);
}

}  // namespace

at::Tensor Filter::shaped_weight() const {
  at::Tensor shaped = weight;
  while (shaped.dim() < std::ssize(geometry.stride) + 2) shaped = shaped.unsqueeze(2);
  return shaped;
}

at::Tensor convolve_as_floats(const Activation& input, const Filter& filter) {
  const auto& [stride, padding, dilation, groups] = filter.geometry;
  std::vector<int64_t> by_channel(input.tensor.dim(), 1);
  by_channel[0] = -1;
  const at::Tensor weight = filter.shaped_weight().mul(filter.scale.view(by_channel));
  return at::convolution(input.floats(), weight, filter.bias, stride, padding, dilation,
                         /*transposed=*/false, std::vector<int64_t>(stride.size()), groups);
}

at::Tensor finish(at::Tensor sums, const Epilogue& epilogue) {
  if (epilogue.residual) sums = sums.add(epilogue.residual->floats());
  if ((epilogue.min || epilogue.max) && !saturates(epilogue))
    sums.clamp_(epilogue.min, epilogue.max);
  return epilogue.grid ? quantize(sums, *epilogue.grid) : sums;
}

at::Tensor convolve(const Activation& input, const Filter& filter, const onednn::Packed* packed,
                    const Epilogue& epilogue) {
  if (packed == nullptr || input.tensor.numel() == 0 ||
      !onednn::is_right_for(input, filter, *packed))
    return finish(convolve_as_floats(input, filter), epilogue);

  const std::optional<Activation>& residual = epilogue.residual;
  if ((residual || epilogue.min) && input.tensor.dim() != 4)  // libtorch fuses only for images.
    return finish(convolve(input, filter, packed, {}), epilogue);
  // The kernel adds its result to the residual's own memory, so both are bytes or neither is.
  if (saturates(epilogue) && (!residual || residual->grid))
    return onednn::convolve(input, filter, *packed, residual, /*relu=*/false, epilogue.grid);
  // The kernel's ReLU makes zero of a NaN, which a float residual may bring.
  const bool relu = epilogue.min == 0 && (!residual || residual->grid);
  return finish(
      onednn::convolve(input, filter, *packed, residual, relu, std::nullopt),
      {.min = relu ? std::nullopt : epilogue.min, .max = epilogue.max, .grid = epilogue.grid});
}

}  // namespace fxx::int8
