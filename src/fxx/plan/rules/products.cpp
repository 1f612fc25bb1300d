// Linear and int8 layers, products of matrices, and attention.
#include <algorithm>
#include <cmath>

#include "fxx/plan/rules/layers.h"

namespace fxx::plan {
namespace {

at::Tensor with_dense_rows(Builder& builder, const at::Tensor& tensor) {
  if (tensor.size(-1) == 1 || tensor.stride(-1) == 1) return tensor;
  return builder.conform(tensor, Layout::contiguous(tensor.scalar_type(), tensor.sizes()));
}

/// A kernel adds up its blocks one by one, which is too coarse for a longer sum.
constexpr int64_t kGreatestDepth = 1 << 15;

at::Tensor linear(Site& site, const at::Tensor& given, const at::Tensor& weight,
                  const at::Tensor& bias) {
  if (!is_float_layer(site) || weight.dim() != 2 || weight.size(1) > kGreatestDepth) return {};
  if (given.size(-1) != weight.size(1) ||
      (bias.defined() && !bias.sizes().equals({weight.size(0)})))
    return {};
  // Panels would cut the dense rows of such a weight into short reads, for little arithmetic.
  constexpr int64_t kFewRows = 4;
  constexpr int64_t kCachedWeight = 1 << 17;
  if (!site.weights.panels_of(weight).defined() && weight.stride(1) != 1 &&
      weight.numel() > kCachedWeight && given.numel() <= kFewRows * weight.size(1))
    return {};
  const at::Tensor input = with_dense_rows(site.builder, given);
  const int64_t rank = input.dim() - 1;
  const Layout layout = Layout::contiguous(at::kFloat, site.recorded.sizes);
  at::Tensor output = site.builder.buffers.add(layout);
  constexpr int64_t kWorthRounding = 32;
  const bool rounds =
      weight.size(1) % 2 == 0 && kernels::may_round_to_bfloat16() &&
      std::min({input.numel() / weight.size(1), weight.size(0), weight.size(1)}) >= kWorthRounding;
  emit_layer(site,
             {.method = rounds ? kernels::Gemm::Method::BFloat16 : kernels::Gemm::Method::Direct,
              .rows = Dims(input.sizes().slice(0, rank)),
              .row_strides = Dims(input.strides().slice(0, rank)),
              .output_stride = weight.size(0)},
             input, weight, Epilogue::absorb(site, bias, layout, rank), output);
  return output;
}

at::Tensor product_with_bias(Site& site) {
  const bool is_plain = site.args[3].toScalar().equal(1) && site.args[4].toScalar().equal(1);
  return is_plain ? linear(site, site.tensor(1), site.tensor(2).t(), site.tensor(0)) : at::Tensor();
}

at::Tensor matmul(Site& site) {
  const at::Tensor b = site.tensor(1);
  if (b.dim() == 2) return linear(site, site.tensor(0), b.t(), {});
  if (!is_float_layer(site) || site.tensor(0).dim() < 2 || b.dim() < 2 ||
      b.size(-2) > kGreatestDepth)
    return {};
  Builder& builder = site.builder;
  const at::Tensor input = with_dense_rows(builder, site.tensor(0));
  at::Tensor output = builder.buffers.add(Layout::contiguous(at::kFloat, site.recorded.sizes));
  const c10::IntArrayRef batches = output.sizes().slice(0, output.dim() - 2);
  const auto matrices = [&](const at::Tensor& tensor) -> kernels::Gemm::Matrices {
    Dims sizes(batches);
    sizes.append({tensor.size(-2), tensor.size(-1)});
    const at::Tensor expanded = tensor.expand(sizes);
    return {builder.buffers.place_of(tensor), Dims(expanded.strides().slice(0, batches.size()))};
  };
  builder.emit(
      {.node = builder.node,
       .task = kernels::Gemm{.batches = Dims(batches),
                             .rows = {input.size(-2)},
                             .input = matrices(input),
                             .row_strides = {input.stride(-2)},
                             .weight = matrices(b),
                             .filter = {b.size(-1), b.size(-2), 1, {{b.stride(-1), b.stride(-2)}}},
                             .output = matrices(output),
                             .output_stride = output.stride(-2)},
       .reads = {builder.read(input), builder.read(b)},
       .writes = {builder.buffers.id_of(output)}});
  return output;
}

at::Tensor attention(Site& site) {
  using kernels::Attention;
  const std::array parts = {site.tensor(0), site.tensor(1), site.tensor(2)};
  const auto& [query, key, value] = parts;
  const auto fits = [&](const at::Tensor& part) {
    return part.scalar_type() == at::kFloat && part.dim() == 4 && part.size(0) == parts[0].size(0);
  };
  if (!std::ranges::all_of(parts, fits) || site.args[4].toDouble() != 0) return {};
  const auto [batches, heads, queries] = std::array{query.size(0), query.size(1), query.size(2)};
  const auto [groups, keys] = std::pair(key.size(1), key.size(2));
  if (value.size(1) != groups || value.size(2) != keys || heads % groups != 0 ||
      key.size(3) != query.size(3))
    return {};
  const at::Tensor mask = site.tensor(3);
  auto masking = site.args[5].toBool() ? Attention::Masking::Causal : Attention::Masking::None;
  if (mask.defined()) {
    const bool is_bool = mask.scalar_type() == at::kBool;
    if (masking != Attention::Masking::None || mask.dim() == 0 || mask.size(-1) != keys ||
        (!is_bool && mask.scalar_type() != at::kFloat))
      return {};
    masking = is_bool ? Attention::Masking::Bool : Attention::Masking::Float;
  }

  Builder& builder = site.builder;
  // Heads are joined next, and this layout makes that a view.
  at::Tensor output =
      builder.buffers.add(Layout::contiguous(at::kFloat, {batches, queries, heads, value.size(3)}))
          .transpose(1, 2);
  Step step{.node = builder.node, .writes = {builder.buffers.id_of(output)}};
  const auto read = [&](const at::Tensor& tensor) -> Attention::Heads {
    return {builder.read_by(step, tensor), tensor.stride(0), tensor.stride(1), tensor.stride(2)};
  };
  const double scale =
      site.args[6].isNone() ? 1 / std::sqrt(query.size(3)) : site.args[6].toDouble();
  step.task = Attention{
      .batches = batches,
      .heads = heads,
      .group = heads / groups,
      .queries = queries,
      .keys = keys,
      .depth = query.size(3),
      .value_depth = value.size(3),
      .scale = static_cast<float>(scale),
      .masking = masking,
      .query = read(with_dense_rows(builder, query)),
      .key = read(with_dense_rows(builder, key)),
      .value = read(with_dense_rows(builder, value)),
      .mask = mask.defined()
                  ? read(with_dense_rows(builder, mask).expand({batches, heads, queries, keys}))
                  : Attention::Heads{},
      .output = {builder.buffers.place_of(output), output.stride(0), output.stride(1),
                 output.stride(2)}};
  builder.emit(std::move(step));
  return output;
}

at::Tensor int8_layer(Site& site) {
  const c10::IValue& residual = int8::Layer::residual_among(site.args);
  const auto is_settled = [&](const c10::IValue& value) {
    return &value == &residual || !value.isTensor() || !Buffers::is_stand_in(value.toTensor());
  };
  if (!std::ranges::all_of(std::span(site.args).subspan(1), is_settled)) return {};
  Buffers& buffers = site.builder.buffers;
  at::Tensor result = buffers.add(site.recorded, Buffer::Kind::Given);
  Step step{.node = site.builder.node, .writes = {buffers.id_of(result)}};
  const auto read = [&](const c10::IValue& value) {
    step.reads.push_back(site.builder.read(value.toTensor()));
    return buffers.view_of(value.toTensor());
  };
  step.task = Int8Call{std::make_shared<int8::Layer>(site.args), read(site.args[0]),
                       residual.isTensor() ? std::optional(read(residual)) : std::nullopt,
                       buffers.view_of(result)};
  site.builder.emit(std::move(step));
  return result;
}

}  // namespace

void add_product_rules(Rules& rules) {
  rules.add({"linear"}, [](Site& site) {
    return linear(site, site.tensor(0), site.tensor(1), site.tensor(2));
  });
  rules.add({"addmm"}, product_with_bias);
  rules.add({"linear", "conv"}, int8_layer, "fxx_int8");
  rules.add({"matmul", "mm", "bmm"}, matmul);
  rules.add({"scaled_dot_product_attention"}, attention);
}

}  // namespace fxx::plan
