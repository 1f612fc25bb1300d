// Size rules, for common operators whose kernels need the values of sizes.
#include <array>
#include <ranges>

#include "fxx/shape/rule.h"

namespace fxx {
namespace {

using Shapes = std::vector<Sizes>;

Shapes same(const BoundCall& call) { return {Sizes(call.self().sym_sizes())}; }

/// Values, and perhaps their indices.
template <size_t kSpatial>
Shapes pool(const BoundCall& call) {
  const Sizes sizes = pooled_sizes(call, kSpatial);
  return {sizes, sizes};
}

/// Pooling and interpolation to a given size, or by given factors.
Shapes resample(const BoundCall& call) {
  Sizes sizes(call.self().sym_sizes());
  Sizes last = call.sizes("output_size");
  if (const c10::IValue& factors = call["scale_factors"]; last.empty() && !factors.isNone()) {
    for (const double factor : factors.toDoubleVector()) {
      TORCH_CHECK(last.size() + 2 < sizes.size(), "too many scale factors");
      const c10::SymInt& size = sizes[last.size() + 2];
      const auto whole = static_cast<int64_t>(factor);
      const c10::Scalar scaled = evaluate_symbolic(Builtin::Mul, size, factor);
      last.push_back(static_cast<double>(whole) == factor
                         ? size * whole
                         : evaluate_symbolic(Builtin::Trunc, scaled).toSymInt());
    }
  }
  TORCH_CHECK(last.size() < sizes.size(), "the input has too few dimensions");
  std::ranges::copy_backward(last, sizes.end());
  return {sizes, sizes};
}

Shapes attention_sizes(const BoundCall& call) {
  const c10::SymIntArrayRef query = call.self().sym_sizes();
  const size_t own = call.flag("enable_gqa") ? 3 : 2;  // The rest are broadcast.
  TORCH_CHECK(query.size() >= own, "attention: too few dimensions");
  Sizes sizes(query.slice(0, query.size() - own));
  for (const std::string_view name : {"key", "value"}) {
    const c10::SymIntArrayRef other = call.tensor(name).sym_sizes();
    TORCH_CHECK(other.size() >= own, "attention: too few dimensions");
    sizes = broadcast(sizes, other.slice(0, other.size() - own));
  }
  sizes.append(query.end() - own, query.end() - 1);
  sizes.push_back(call.tensor("value").sym_size(-1));
  return {sizes};
}

Shapes recurrent(const BoundCall& call) {
  const c10::IValue& hidden = call["hx"];
  Shapes shapes = {Sizes(call.self().sym_sizes())};
  for (const at::Tensor& state :
       hidden.isTensor() ? std::vector{hidden.toTensor()} : hidden.toTensorVector()) {
    shapes.emplace_back(state.sym_sizes());
  }
  TORCH_CHECK(shapes.size() > 1 && shapes[0].size() == 3 && shapes[1].size() == 3, "bad ranks");
  shapes[0].back() = shapes[1].back() * (call.flag("bidirectional") ? 2 : 1);
  return shapes;
}

Shapes stack(const BoundCall& call) {
  const std::vector<at::Tensor> parts = call["tensors"].toTensorVector();
  TORCH_CHECK(!parts.empty(), "stack expects a non-empty TensorList");
  Sizes sizes(parts.front().sym_sizes());
  sizes.insert(sizes.begin() + c10::maybe_wrap_dim(call["dim"].toInt(), parts.front().dim() + 1),
               std::ssize(parts));
  return {sizes};
}

/// Only the first result is for users.
Shapes bag_sizes(const BoundCall& call) {
  const c10::SymInt offsets = call.tensor("offsets").sym_size(0);
  return {{offsets - (call.flag("include_last_offset") ? 1 : 0), call.self().sym_size(1)}};
}

/// The sizes of the input after a window has slid along its last dimensions.
Sizes slid(const BoundCall& call, c10::SymIntArrayRef window) {
  Sizes sizes(call.self().sym_sizes());
  const Sizes stride = call.sizes("stride");
  const Sizes padding = call.sizes("padding");
  const Sizes dilation = call.sizes("dilation");
  TORCH_CHECK(window.size() < sizes.size() && stride.size() == window.size() &&
                  padding.size() == window.size() && dilation.size() == window.size(),
              "bad ranks");
  for (size_t i = 0; i < window.size(); ++i) {
    c10::SymInt& size = sizes[sizes.size() - window.size() + i];
    size = ((size + (2 * padding[i]) - (dilation[i] * (window[i] - 1)) - 1) / stride[i]) + 1;
  }
  return sizes;
}

Shapes int8_pool(const BoundCall& call) { return {slid(call, call.sizes("kernel_size"))}; }

/// A linear layer is a convolution without a window.
Shapes int8_layer(const BoundCall& call) {
  const c10::SymIntArrayRef weight = call.tensor("weight").sym_sizes();
  Sizes sizes = slid(call, weight.slice(2));
  sizes[sizes.size() - weight.size() + 1] = weight[0];
  const c10::IValue& residual = call["residual"];
  return {residual.isNone() ? sizes : broadcast(sizes, residual.toTensor().sym_sizes())};
}

struct Entry {
  SizeRule rule;
  std::string_view operators;
  std::string_view space = "aten::";
};

constexpr auto kSizeRules = std::to_array<Entry>({
    {same,
     "batch_norm instance_norm group_norm _native_batch_norm_legit_no_training select_scatter "
     "slice_scatter diagonal_scatter as_strided_scatter copy index_put"},
    {pool<1>, "max_pool1d avg_pool1d max_pool1d_with_indices"},
    {pool<2>, "max_pool2d avg_pool2d max_pool2d_with_indices"},
    {pool<3>, "max_pool3d avg_pool3d max_pool3d_with_indices"},
    {resample,
     "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d "
     "adaptive_max_pool2d adaptive_max_pool3d upsample_nearest1d.vec upsample_nearest2d.vec "
     "upsample_nearest3d.vec upsample_linear1d.vec upsample_bilinear2d.vec upsample_bicubic2d.vec "
     "upsample_trilinear3d.vec"},
    {stack, "stack"},
    {attention_sizes, "scaled_dot_product_attention"},
    {recurrent, "lstm.input gru.input rnn_tanh.input rnn_relu.input"},
    {bag_sizes, "embedding_bag embedding_bag.padding_idx"},
    {same, "quantize", "fxx_int8::"},
    {int8_pool, "max_pool", "fxx_int8::"},
    {int8_layer, "conv linear", "fxx_int8::"},
});

}  // namespace

SizeRule find_size_rule(const Operator& op) {
  static const auto kByOperator = [] {
    ska::flat_hash_map<const Operator*, SizeRule> table;
    for (const auto& [rule, operators, space] : kSizeRules) {
      for (const auto& name : std::views::split(operators, ' '))
        table.emplace(&Operator::named(std::string(space).append(name.begin(), name.end())), rule);
    }
    return table;
  }();
  const auto found = kByOperator.find(&op);
  return found != kByOperator.end() ? found->second : nullptr;
}

}  // namespace fxx
