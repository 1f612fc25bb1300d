// Linear and int8 layers, products of matrices, and attention.
#include <ATen/ops/ones.h>

#include <algorithm>
#include <cmath>

#include "fxx/plan/rules/formulas.h"
#include "fxx/plan/rules/layers.h"

namespace fxx::plan {
namespace {

at::Tensor with_dense_rows(Builder& builder, const at::Tensor& tensor) {
  if (tensor.size(-1) == 1 || tensor.stride(-1) == 1) return tensor;
  return builder.conform(tensor, Layout::contiguous(at::kFloat, tensor.sizes()));
}

at::Tensor linear(Site& site) {
  const at::Tensor weight = site.tensor(1);
  const at::Tensor bias = site.tensor(2);
  if (!is_float_layer(site) || weight.dim() != 2) return {};
  if (bias.defined() && !bias.sizes().equals({weight.size(0)})) return {};
  const at::Tensor input = with_dense_rows(site.builder, site.tensor(0));
  const size_t rank = input.dim() - 1;
  const Layout layout = Layout::contiguous(at::kFloat, site.recorded.sizes);
  at::Tensor output = site.builder.buffers.add(layout);
  emit_layer(site,
             {.rows = Dims(input.sizes().slice(0, rank)),
              .row_strides = Dims(input.strides().slice(0, rank)),
              .run_length = input.size(-1),
              .output_stride = weight.size(0)},
             input, weight, bias, Epilogue::absorb(site, layout), output);
  return output;
}

/// `output = a @ b`, with the batches broadcast. The rows of `output` must be dense.
void multiply(Builder& builder, const at::Tensor& a, const at::Tensor& b,
              const at::Tensor& output) {
  const c10::IntArrayRef batches = output.sizes().slice(0, output.dim() - 2);
  const auto matrices = [&](const at::Tensor& tensor) -> kernels::Gemm::Matrices {
    Dims sizes(batches);
    sizes.append({tensor.size(-2), tensor.size(-1)});
    const at::Tensor expanded = tensor.expand(sizes);
    return {builder.buffers.place_of(tensor), Dims(expanded.strides().slice(0, batches.size()))};
  };
  const at::Tensor input = with_dense_rows(builder, a);
  builder.emit({.node = builder.node,
                .task = kernels::Gemm{.batches = Dims(batches),
                                      .rows = {input.size(-2)},
                                      .columns = b.size(-1),
                                      .input = matrices(input),
                                      .row_strides = {input.stride(-2)},
                                      .run_length = input.size(-1),
                                      .weight = matrices(b),
                                      .weight_strides = {{b.stride(-2), b.stride(-1)}},
                                      .output = matrices(output),
                                      .output_stride = output.stride(-2)},
                .reads = {builder.read(input), builder.read(b)},
                .writes = {builder.buffers.id_of(output)}});
}

at::Tensor matmul(Site& site) {
  // Beyond this a BLAS call's setup is lost in its work.
  constexpr int64_t kLargest = 1 << 22;
  const at::Tensor a = site.tensor(0);
  const at::Tensor b = site.tensor(1);
  const auto fits = [](const at::Tensor& t) {
    return t.scalar_type() == at::kFloat && t.dim() >= 2;
  };
  if (site.recorded.dtype != at::kFloat || !fits(a) || !fits(b)) return {};
  if (a.size(-2) * a.size(-1) * b.size(-1) > kLargest) return {};
  at::Tensor output = site.builder.buffers.add(Layout::contiguous(at::kFloat, site.recorded.sizes));
  multiply(site.builder, a, b, output);
  return output;
}

at::Tensor attention_weights(Builder& builder, const at::Tensor& scores, double scale,
                             const at::Tensor& mask, bool is_causal) {
  std::vector<at::Tensor> inputs = {scores};
  if (mask.defined()) inputs.push_back(mask);
  Fusion& fusion = builder.fuse(scores.sizes(), scores.dim() - 1, false, inputs);
  Formula x = Formula::load(fusion, scores, false) * scale;
  if (mask.defined()) {
    const Formula given = Formula::load(fusion, mask, false);
    constexpr double kNever = -std::numeric_limits<double>::infinity();
    // As in ATen, a causal mask replaces a score, even a NaN. Any other is added to it.
    x = is_causal ? given(Op::Where, x, kNever)
                  : x + (mask.scalar_type() == at::kBool ? given(Op::Where, 0., kNever) : given);
  }
  at::Tensor weights = builder.buffers.add(Layout::of(scores));
  softmax(x, /*safe=*/true).store(weights);
  return weights;
}

/// ATen's causal kernel reads keys and values in bands of this many, as far as its queries reach.
constexpr int64_t kCausalBand = 512;

/// `output = weights @ value`. A weight of zero lets a NaN through, so it reads no more than ATen.
void multiply_causally(Builder& builder, const at::Tensor& weights, const at::Tensor& value,
                       const at::Tensor& output) {
  for (int64_t first = 0; first < output.size(-2); first += kCausalBand) {
    const int64_t end = first + kCausalBand;
    multiply(builder, weights.slice(-2, first, end).slice(-1, 0, end), value.slice(-2, 0, end),
             output.slice(-2, first, end));
  }
}

at::Tensor attention(Site& site) {
  // ATen's kernel never holds all the scores, which pays once they outgrow the caches.
  constexpr int64_t kMostScores = 1 << 20;
  const std::array parts = {site.tensor(0), site.tensor(1), site.tensor(2)};
  const auto& [query, key, value] = parts;
  const auto fits = [&](const at::Tensor& part) {
    return part.scalar_type() == at::kFloat && part.dim() == 4 && part.size(0) == parts[0].size(0);
  };
  if (!std::ranges::all_of(parts, fits) || site.args[4].toDouble() != 0) return {};
  const bool is_causal = site.args[5].toBool();
  const auto [batch, heads, length] = std::array{query.size(0), query.size(1), query.size(2)};
  const auto [groups, keys] = std::pair(key.size(1), key.size(2));
  if (value.size(1) != groups || heads % groups != 0 || keys == 1) return {};
  if (batch * heads * length * keys > kMostScores) return {};
  at::Tensor mask = site.tensor(3);
  if (is_causal) {
    if (mask.defined()) return {};
    mask = site.weights.derived(c10::str("causal ", length, ' ', keys), {}, [&] {
      return at::ones({parts[0].size(2), parts[1].size(2)}, at::kBool).tril();
    });
  }

  Builder& builder = site.builder;
  const auto grouped = [groups = groups](const at::Tensor& t) {
    return t.unflatten(1, {groups, -1});
  };
  const at::Tensor scores =
      builder.buffers.add(Layout::contiguous(at::kFloat, {batch, heads, length, keys}));
  multiply(builder, grouped(query), grouped(key).mT(), grouped(scores));
  const double scale =
      site.args[6].isNone() ? 1 / std::sqrt(query.size(3)) : site.args[6].toDouble();
  const at::Tensor weights = attention_weights(builder, scores, scale, mask, is_causal);
  // Heads are joined next, and this layout makes that a view.
  at::Tensor output =
      builder.buffers.add(Layout::contiguous(at::kFloat, {batch, length, heads, value.size(3)}))
          .transpose(1, 2);
  (is_causal ? multiply_causally : multiply)(builder, grouped(weights), grouped(value),
                                             grouped(output));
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
  rules.add({"linear"}, linear);
  rules.add({"linear", "conv"}, int8_layer, "fxx_int8");
  rules.add({"matmul", "mm", "bmm"}, matmul);
  rules.add({"scaled_dot_product_attention"}, attention);
}

}  // namespace fxx::plan
