#include "fxx/training/fused_formulas.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/where.h>
#include <c10/core/WrapDimMinimal.h>

#include <numeric>
#include <unordered_map>

#include "fxx/training/convolutions.h"

namespace fxx::training {
namespace {

using at::Tensor;

/// Undefined for None.
Tensor given(const c10::IValue& value) { return value.isTensor() ? value.toTensor() : Tensor(); }

Tensor cast(const Tensor& tensor, c10::ScalarType dtype) {
  return tensor.scalar_type() == dtype ? tensor : tensor.to(dtype);
}

/// ATen's kernels compute in float too, and round once.
Tensor wide(const c10::IValue& value) {
  const Tensor tensor = given(value);
  const bool is_narrow = tensor.defined() && c10::isReducedFloatingType(tensor.scalar_type());
  return is_narrow ? tensor.to(at::kFloat) : tensor;
}

/// `kSlope` gives the result for the gradient and the saved tensor, which are the first arguments.
template <Tensor (*kSlope)(const Tensor&, const Tensor&, const Stack&)>
Stack pointwise(const Stack& args) {
  const Tensor& gradient = args[0].toTensor();
  if (!gradient.is_floating_point() || gradient.dtype() != args[1].toTensor().dtype()) return {};
  return {cast(kSlope(wide(args[0]), wide(args[1]), args), gradient.scalar_type())};
}

/// Likewise along the dimension that the third argument names, if a plan can fuse that.
template <Tensor (*kSlope)(const Tensor&, const Tensor&, const Stack&)>
Stack along_rows(const Stack& args) {
  const Tensor& saved = args[1].toTensor();
  const bool suits = saved.dim() > 0 && saved.stride(args[2].toInt()) == 1 &&
                     args[3].toScalarType() == saved.scalar_type();
  return suits ? pointwise<kSlope>(args) : Stack();
}

Tensor threshold(const Tensor& g, const Tensor& x, const Stack& args) {
  return at::where(x <= args[2].toScalar(), 0, g);
}
Tensor hardtanh(const Tensor& g, const Tensor& x, const Stack& args) {
  return at::where((x > args[2].toScalar()).logical_and(x < args[3].toScalar()), g, 0);
}
Tensor hardswish(const Tensor& g, const Tensor& x, const Stack& /*args*/) {
  return at::where(x <= -3, 0, at::where(x < 3, g * ((x / 3) + 0.5), g));
}
Tensor hardsigmoid(const Tensor& g, const Tensor& x, const Stack& /*args*/) {
  return at::where(x.abs() < 3, g * (1. / 6), 0);
}
Tensor leaky_relu(const Tensor& g, const Tensor& x, const Stack& args) {
  return at::where(x > 0, g, g * args[2].toScalar());
}
Tensor sigmoid(const Tensor& g, const Tensor& y, const Stack& /*args*/) {
  return g * y * (y.neg() + 1);
}
Tensor tanh(const Tensor& g, const Tensor& y, const Stack& /*args*/) {
  return g * ((y * y).neg() + 1);
}
Tensor silu(const Tensor& g, const Tensor& x, const Stack& /*args*/) {
  const Tensor gate = x.sigmoid();
  return g * gate * ((x * (gate.neg() + 1)) + 1);
}

Tensor softmax(const Tensor& g, const Tensor& y, const Stack& args) {
  return y * (g - (g * y).sum(args[2].toInt(), /*keepdim=*/true));
}
Tensor log_softmax(const Tensor& g, const Tensor& y, const Stack& args) {
  // Apart, so that a recording frees the exponentials first. They are a language model's peak.
  const Tensor shares = y.exp() * g.sum(args[2].toInt(), /*keepdim=*/true);
  return g - shares;
}

/// The arguments are the gradient, the scores, the classes, their weights, the reduction, the class
/// to ignore, and the total weight. The result joins the pass of the softmax before it.
Stack nll_loss_backward(const Stack& args) {
  constexpr int64_t kMostClasses = 1 << 24;  // A float holds each exactly.
  const Tensor& scores = args[1].toTensor();
  if (scores.dim() != 2 || scores.size(1) > kMostClasses || given(args[3]).defined()) return {};
  const Tensor classes = args[2].toTensor().unsqueeze(1);
  const Tensor chosen = at::where(classes == args[5].toInt(), -1, classes.to(at::kFloat));
  Tensor each = wide(args[0]).neg();
  if (args[4].toInt() == at::Reduction::Mean) each = each / wide(args[6]);
  const Tensor is_chosen = at::arange(scores.size(1), at::kFloat) == chosen;
  return {cast(at::where(is_chosen, each.reshape({-1, 1}), 0), scores.scalar_type())};
}

bool has_rows(const Tensor& input, const c10::IValue& normalized) {
  return normalized.toListRef().size() == 1 && input.dim() > 1 && input.size(-1) > 1 &&
         input.stride(-1) == 1 && input.numel() > 0;
}

/// The arguments are the input, the sizes, the weight, the bias and the epsilon.
Stack layer_norm(const Stack& args) {
  if (!has_rows(args[0].toTensor(), args[1])) return {};
  const Tensor x = wide(args[0]);
  const Tensor mean = x.mean(-1, /*keepdim=*/true);
  const Tensor centered = x - mean;
  const Tensor scale =
      (((centered * centered).sum(-1, /*keepdim=*/true) / x.size(-1)) + args[4].toDouble()).rsqrt();
  Tensor y = centered * scale;
  if (given(args[2]).defined()) y = y * wide(args[2]);
  return {given(args[3]).defined() ? y + wide(args[3]) : y, mean, scale};
}

/// The gradient, the input, the sizes, the mean, the scale, the weight, the bias, and what is
/// wanted.
Stack layer_norm_backward(const Stack& args) {
  if (!has_rows(args[1].toTensor(), args[2])) return {};
  const c10::List<bool> wanted = args[7].toBoolList();
  const Tensor g = wide(args[0]);
  const Tensor scale = wide(args[4]);
  const Tensor normal = (wide(args[1]) - wide(args[3])) * scale;
  c10::DimVector rows(g.dim() - 1);
  std::iota(rows.begin(), rows.end(), 0);
  const auto like = [&](const Tensor& value, size_t i) {
    return cast(value, args[i].toTensor().scalar_type());
  };
  Stack results(3, Tensor());
  const Tensor for_weight = wanted[1] ? g * normal : Tensor();
  if (wanted[0]) {
    const Tensor h = given(args[5]).defined() ? g * wide(args[5]) : g;
    const double share = 1 / static_cast<double>(h.size(-1));
    const Tensor slope = (h * normal).sum(-1, true) * share;
    const Tensor shift = h.sum(-1, true) * share;
    results[0] = like((h - ((normal * slope) + shift)) * scale, 1);
  }
  if (wanted[1]) results[1] = like(for_weight.sum(rows), 5);
  if (wanted[2]) results[2] = like(g.sum(rows), 6);
  return results;
}

/// The numbers of each channel of an image or a matrix that has the channels last.
class Channels {
 public:
  static bool suit(const Tensor& input) {
    return input.stride(1) == 1 && input.numel() > input.size(1);
  }

  explicit Channels(const Tensor& input)
      : count(static_cast<double>(input.numel()) / static_cast<double>(input.size(1))),
        others_(input.dim()),
        shape_(input.dim(), 1) {
    std::iota(others_.begin(), others_.end(), 0);
    others_.erase(others_.begin() + 1);
    shape_[1] = input.size(1);
  }

  Tensor sum(const Tensor& x) const { return x.sum(others_); }
  Tensor mean(const Tensor& x) const { return x.mean(others_); }
  Tensor spread(const Tensor& each) const { return each.reshape(shape_); }

  const double count;

 private:
  c10::DimVector others_;
  c10::DimVector shape_;
};

/// The input, the weight, the bias, the running mean and variance, whether it trains, the momentum
/// and the epsilon. Subtracting the mean again costs less than keeping the difference.
Stack batch_norm(const Stack& args) {
  const Tensor& input = args[0].toTensor();
  if (!Channels::suit(input) || given(args[3]).defined() != given(args[4]).defined()) return {};
  const Channels channels(input);
  const bool trains = args[5].toBool();
  const Tensor mean = trains ? channels.mean(wide(args[0])) : wide(args[3]);
  const auto centered = [&] { return wide(args[0]) - channels.spread(mean); };
  const Tensor variance = trains ? channels.mean(centered().pow(2)) : wide(args[4]);
  const Tensor scale = (variance + args[7].toDouble()).rsqrt();
  const Tensor gain = channels.spread(given(args[1]).defined() ? scale * wide(args[1]) : scale);
  Tensor y = centered() * gain;
  if (given(args[2]).defined()) y = y + channels.spread(wide(args[2]));
  if (!trains) return {y, mean.new_zeros({0}), mean.new_zeros({0})};
  if (!given(args[3]).defined()) return {y, mean, scale};
  const auto updated = [&, momentum = args[6].toDouble()](size_t i, const Tensor& now) {
    return cast((wide(args[i]) * (1 - momentum)) + (now * momentum),
                args[i].toTensor().scalar_type());
  };
  return {y, mean, scale, updated(3, mean),
          updated(4, variance * (channels.count / (channels.count - 1)))};
}

/// The gradient, the input, the weight, the running mean and variance, the batch's mean and scale,
/// whether to use those, the epsilon, and what is wanted.
Stack batch_norm_backward(const Stack& args) {
  const Tensor& input = args[1].toTensor();
  if (!Channels::suit(input)) return {};
  const Channels channels(input);
  const bool trains = args[7].toBool();
  const Tensor mean = channels.spread(wide(args[trains ? 5 : 3]));
  const Tensor scale = trains ? wide(args[6]) : (wide(args[4]) + args[8].toDouble()).rsqrt();
  const Tensor g = wide(args[0]);
  const Tensor weighted = g * (wide(args[1]) - mean);
  const Tensor for_bias = channels.sum(g);
  const Tensor for_weight = channels.sum(weighted) * scale;

  const Tensor weight = given(args[2]);
  const c10::List<bool> wanted = args[9].toBoolList();
  Stack results(3, Tensor());
  if (wanted[0]) {
    const Tensor gain = channels.spread(weight.defined() ? scale * wide(args[2]) : scale);
    const Tensor slope = channels.spread(for_weight * scale / channels.count);
    const Tensor shift = channels.spread(for_bias / channels.count);
    const Tensor h = trains ? g - (((wide(args[1]) - mean) * slope) + shift) : g;
    results[0] = cast(h * gain, input.scalar_type());
  }
  const c10::ScalarType dtype =
      (weight.defined() ? weight : given(args[trains ? 5 : 3])).scalar_type();
  if (wanted[1]) results[1] = cast(for_weight, dtype);
  if (wanted[2]) results[2] = cast(for_bias, dtype);
  return results;
}

/// The gradient, the sizes of the whole, the dimension, the start, the end and the step.
Stack slice_backward(const Stack& args) {
  const Tensor& part = args[0].toTensor();
  if (args[5].toInt() != 1 || part.numel() == 0) return {};
  const int64_t dim = c10::maybe_wrap_dim(args[2].toInt(), part.dim());
  const int64_t size = args[1].toDimVector()[dim];
  const int64_t start =
      args[3].toInt() < 0 ? std::max<int64_t>(args[3].toInt() + size, 0) : args[3].toInt();
  c10::DimVector widths(2 * (part.dim() - 1 - dim), 0);
  widths.append({start, size - start - part.size(dim)});
  return {at::constant_pad_nd(part, widths)};
}

}  // namespace

FusedFormula find_formula(const Operator& op) {
  static const std::unordered_map<std::string_view, FusedFormula> formulas = {
      {"aten.threshold_backward.default", pointwise<threshold>},
      {"aten.hardtanh_backward.default", pointwise<hardtanh>},
      {"aten.hardswish_backward.default", pointwise<hardswish>},
      {"aten.hardsigmoid_backward.default", pointwise<hardsigmoid>},
      {"aten.leaky_relu_backward.default", pointwise<leaky_relu>},
      {"aten.sigmoid_backward.default", pointwise<sigmoid>},
      {"aten.tanh_backward.default", pointwise<tanh>},
      {"aten.silu_backward.default", pointwise<silu>},
      {"aten._softmax_backward_data.default", along_rows<softmax>},
      {"aten._log_softmax_backward_data.default", along_rows<log_softmax>},
      {"aten.nll_loss_backward.default", nll_loss_backward},
      {"aten.native_layer_norm.default", layer_norm},
      {"aten.native_layer_norm_backward.default", layer_norm_backward},
      {"aten.native_batch_norm.default", batch_norm},
      {"aten.native_batch_norm_backward.default", batch_norm_backward},
      {"aten.convolution_backward.default", convolution_backward},
      {"aten.slice_backward.default", slice_backward}};
  const auto found = formulas.find(op.path());
  return found != formulas.end() ? found->second : nullptr;
}

}  // namespace fxx::training
