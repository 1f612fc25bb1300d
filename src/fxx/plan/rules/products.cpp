// Linear and int8 layers, and products of matrices.
#include <algorithm>

#include "fxx/plan/rules/layers.h"
#include "fxx/plan/rules/quantized.h"
#include "fxx/shape/tensors.h"

namespace fxx::plan {
namespace {

/// A kernel adds up its blocks one by one, which is too coarse for a longer sum.
constexpr int64_t kGreatestDepth = 1 << 15;

bool uses_bfloat16_products(const Site& site, int64_t rows, const at::Tensor& weight) {
  // With fewer rows, reading the weight where it lies takes less time than arranging it in pairs.
  constexpr int64_t kWorthPairing = 8;
  constexpr int64_t kWorthRounding = 32;
  if (weight.scalar_type() == at::kFloat) {
    return weight.size(1) % 2 == 0 && kernels::may_round_to_bfloat16() &&
           std::min({rows, weight.size(0), weight.size(1)}) >= kWorthRounding;
  }
  return suits_bfloat16_products(weight) &&
         (rows >= kWorthPairing || site.weights.panels_of(weight).defined());
}

/// As the gradient of a weight reads that of a result.
bool has_dense_columns(const at::Tensor& input) {
  return input.dim() == 2 && input.stride(0) == 1 && input.size(0) > 1 && input.stride(1) > 1 &&
         input.size(1) > 1;
}

/// Whether the product is large, and both factors are matrices of floats that BLAS can read.
bool suits_blas(Site& site, const at::Tensor& input, const at::Tensor& weight) {
  constexpr int64_t kLeastSide = 128;
  const auto is_matrix = [](const at::Tensor& t) {
    return t.scalar_type() == at::kFloat &&
           (t.is_contiguous() || (t.dim() == 2 && t.t().is_contiguous()));
  };
  const int64_t rows = input.numel() / weight.size(1);
  return kernels::is_blas_quicker() && is_matrix(input) && is_matrix(weight) &&
         std::min({rows, weight.size(0), weight.size(1)}) >= kLeastSide &&
         Buffers::is_stand_in(weight) && !site.weights.panels_of(weight).defined() &&
         !Dequantized::find(site.builder, weight);
}

at::Tensor emit_product(Site& site, const at::Tensor& given, const at::Tensor& weight,
                        c10::function_ref<Epilogue(const Layout&)> epilogue) {
  Builder& builder = site.builder;
  const bool rounds = uses_bfloat16_products(site, given.numel() / weight.size(1), weight);
  at::Tensor input = rounds ? builder.widest(given) : builder.widen(given);
  const bool transposes = !rounds && has_dense_columns(input);
  if (!transposes) input = builder.with_dense_rows(input);
  const int64_t rank = input.dim() - 1;
  const Layout layout = Layout::contiguous(at::kFloat, site.recorded.sizes);
  at::Tensor output = builder.buffers.add(layout);
  using enum kernels::Gemm::Method;
  emit_layer(site,
             {.method = rounds                            ? BFloat16
                        : suits_blas(site, input, weight) ? Blas
                                                          : Direct,
              .rows = Dims(input.sizes().slice(0, rank)),
              .row_strides = Dims(input.strides().slice(0, rank)),
              .input_step = transposes ? input.stride(1) : 1,
              .output_stride = weight.size(0)},
             input, weight, epilogue(layout), output);
  return output;
}

/// A band of such long rows would not stay in the cache, so each step adds a piece of the sum.
at::Tensor deep_product(Site& site, const at::Tensor& input, const at::Tensor& weight) {
  constexpr int64_t kPiece = 2048;
  at::Tensor sums;
  for (int64_t k = 0; k < weight.size(1); k += kPiece) {
    sums = emit_product(site, input.slice(-1, k, k + kPiece), weight.slice(1, k, k + kPiece),
                        [&](const Layout&) { return Epilogue{.residual = sums}; });
  }
  return site.builder.narrow(sums, site.recorded.dtype);
}

at::Tensor linear(Site& site, const at::Tensor& given, const at::Tensor& weight,
                  const at::Tensor& bias) {
  if (!is_float_layer(site) || weight.dim() != 2) return {};
  if (given.size(-1) != weight.size(1) ||
      (bias.defined() && !bias.sizes().equals({weight.size(0)})))
    return {};
  // Panels would cut the dense rows of such a weight into short reads, for little arithmetic.
  constexpr int64_t kFewRows = 4;
  constexpr int64_t kCachedWeight = 1 << 17;
  const int64_t rows = given.numel() / weight.size(1);
  if (!site.weights.panels_of(weight).defined() && weight.stride(1) != 1 &&
      weight.scalar_type() == at::kFloat && weight.numel() > kCachedWeight && rows <= kFewRows &&
      !Dequantized::find(site.builder, weight))
    return {};
  constexpr int64_t kDeep = 4096;
  const bool is_for_blas = suits_blas(site, given, weight);
  if (!is_for_blas && weight.size(1) > kDeep && weight.stride(0) == 1 && !bias.defined() &&
      rows > kFewRows && !site.weights.panels_of(weight).defined() &&
      !Dequantized::find(site.builder, weight))
    return deep_product(site, given, weight);
  if (!is_for_blas && weight.size(1) > kGreatestDepth) return {};
  const at::Tensor sums = emit_product(site, given, weight, [&](const Layout& layout) {
    return Epilogue::absorb(site, bias, layout, given.dim() - 1);
  });
  return site.builder.narrow(sums, site.recorded.dtype);
}

at::Tensor product_with_bias(Site& site) {
  const bool is_plain = site.args[3].toScalar().equal(1) && site.args[4].toScalar().equal(1);
  return is_plain ? linear(site, site.tensor(1), site.tensor(2).t(), site.tensor(0)) : at::Tensor();
}

at::Tensor matmul(Site& site) {
  at::Tensor b = site.tensor(1);
  if (b.dim() == 2) return linear(site, site.tensor(0), b.t(), {});
  if (!is_float_layer(site) || site.tensor(0).dim() < 2 || b.dim() < 2 ||
      b.size(-2) > kGreatestDepth)
    return {};
  Builder& builder = site.builder;
  const at::Tensor input = builder.with_dense_rows(builder.widen(site.tensor(0)));
  b = builder.widen(b);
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
  return builder.narrow(output, site.recorded.dtype);
}

at::Tensor int8_layer(Site& site) {
  const c10::IValue& residual = int8::Layer::residual_among(site.args);
  const auto is_settled = [&](const c10::IValue& value) {
    return &value == &residual || !value.isTensor() || !Buffers::is_stand_in(value.toTensor());
  };
  if (!std::ranges::all_of(std::span(site.args).subspan(1), is_settled)) return {};
  // No pointer writes to a constant, so its packed form needs no copy to be compared with.
  const at::Tensor& weight = site.args[2].toTensor();
  if (can_watch_writes(*storage_of(weight))) weight._lazy_clone();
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
}

}  // namespace fxx::plan
