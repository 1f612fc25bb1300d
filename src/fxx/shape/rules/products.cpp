// Matrix products and convolutions.
#include <ATen/native/ConvUtils.h>

#include <array>

#include "fxx/shape/rule.h"

namespace fxx {
namespace {

/// The last two tensors among the arguments are the factors.
Results matrix_product(const BoundCall& call) {
  c10::ArrayRef<c10::IValue> tensors = call.arguments();
  while (!tensors.back().isTensor()) tensors = tensors.slice(0, tensors.size() - 1);
  const at::Tensor& a = tensors.end()[-2].toTensor();
  const at::Tensor& b = tensors.back().toTensor();
  const int64_t rank = call.schema().name().ends_with("bmm") ? 3 : 2;
  TORCH_CHECK(a.dim() == rank && b.dim() == rank, call.schema().name(), " needs factors with ",
              rank, " dimensions, but got ", a.sym_sizes(), " and ", b.sym_sizes());
  TORCH_CHECK(expect(a.sym_size(-1).sym_eq(b.sym_size(-2))) &&
                  (rank == 2 || expect(a.sym_size(0).sym_eq(b.sym_size(0)))),
              "mat1 and mat2 shapes cannot be multiplied (", c10::Join("x", a.sym_sizes()), " and ",
              c10::Join("x", b.sym_sizes()), ")");
  TORCH_CHECK(a.scalar_type() == b.scalar_type(),
              "mat1 and mat2 must have the same dtype, but got ", a.scalar_type(), " and ",
              b.scalar_type());
  Sizes sizes(a.sym_sizes());
  sizes.back() = b.sym_size(-1);
  return {fresh(a, sizes)};
}

Results dot(const BoundCall& call) { return {fresh(call.self(), {})}; }

/// A parameter given once holds for every spatial dimension.
Sizes per_dimension(const BoundCall& call, std::string_view name, size_t count) {
  const Sizes given = call.sizes(name);
  TORCH_CHECK(given.size() == 1 || given.size() == count, "expected ", name, " to have 1 or ",
              count, " values, but got ", given.size());
  return given.size() == count ? given : Sizes(count, given[0]);
}

bool is_one_in_example(const c10::SymInt& size) {
  const Expr* expr = expr_of(size);
  return expr != nullptr && expr->example && expr->example->toLong() == 1;
}

/// Strides in the format `lone` for a batch of one, and in `usual` for a larger one.
Sizes strides_by_batch(const Sizes& sizes, c10::MemoryFormat lone, c10::MemoryFormat usual) {
  const c10::SymInt is_larger = sizes[0].max(1).min(2) - 1;
  const Sizes if_larger = dense_strides(sizes, usual);
  Sizes strides = dense_strides(sizes, lone);
  for (size_t d = 1; d < strides.size(); ++d) strides[d] += (if_larger[d] - strides[d]) * is_larger;
  return strides;
}

Results convolution(const BoundCall& call) {
  const at::Tensor& input = call.tensor("input");
  const at::Tensor& weight = call.tensor("weight");
  TORCH_CHECK(weight.dim() >= 3 && input.dim() == weight.dim(), "Expected ", weight.dim(),
              "-dimensional input for weight of size ", weight.sym_sizes(),
              ", but got input of size ", input.sym_sizes());
  const size_t spatial = weight.dim() - 2;
  const Sizes stride = per_dimension(call, "stride", spatial);
  const Sizes padding = per_dimension(call, "padding", spatial);
  const Sizes dilation = per_dimension(call, "dilation", spatial);
  const Sizes output_padding = per_dimension(call, "output_padding", spatial);
  const c10::SymInt groups = call["groups"].toSymInt();
  const bool transposed = call.flag("transposed");

  const c10::SymInt channels = transposed ? weight.sym_size(0) : weight.sym_size(1) * groups;
  expect(input.sym_size(1).sym_eq(channels));

  const at::Tensor usual_input = typical(input);
  const at::Tensor usual_weight = typical(weight);
  std::optional<at::Tensor> bias = call.get<at::Tensor>("bias");
  if (bias && bias->defined()) bias = typical(*bias);
  // One dimension is computed as two, on a contiguous input.
  const auto planar = [&](const at::Tensor& t) {
    if (spatial != 1) return t;
    const c10::SymIntArrayRef n = t.sym_sizes();
    const c10::SymIntArrayRef s = t.sym_strides();
    return fake_view(t, {n[0], n[1], 1, n[2]}, {s[0], s[1], n[2] * s[2], s[2]}, 0);
  };
  // This also validates the call, with eager's messages.
  const auto format_for = [&](const at::Tensor& batch) {
    const at::native::ConvBackend backend =
        at::native::select_conv_backend(batch, usual_weight, bias, stride, padding, dilation,
                                        transposed, output_padding, groups, std::nullopt);
    const at::Tensor given = spatial == 1 ? fresh(input, batch.sym_sizes()) : batch;
    return at::native::_determine_backend_memory_format(planar(given), planar(usual_weight),
                                                        backend);
  };
  const c10::MemoryFormat format = format_for(usual_input);

  Sizes sizes = {input.sym_size(0), transposed ? weight.sym_size(1) * groups : weight.sym_size(0)};
  for (size_t d = 0; d < spatial; ++d) {
    const c10::SymInt& size = input.sym_sizes()[d + 2];
    const c10::SymInt reach = dilation[d] * (weight.sym_sizes()[d + 2] - 1) + 1 - padding[d] * 2;
    if (!transposed) expect(size.sym_ge(reach));
    sizes.push_back(transposed ? (size - 1) * stride[d] + reach + output_padding[d]
                               : (size - reach) / stride[d] + 1);
  }
  if (spatial == 1 && format != c10::MemoryFormat::Contiguous)
    return {fresh_strided(input, sizes, {sizes[1] * sizes[2], 1, sizes[1]})};
  if (spatial == 3 && is_one_in_example(sizes[0])) {
    // A single small volume goes to another backend, which knows only one memory format.
    Sizes single(usual_input.sym_sizes());
    single[0] = 1;
    const c10::MemoryFormat lone =
        format_for(fake_view(input, single, usual_input.sym_strides(), 0));
    if (lone != format) return {fresh_strided(input, sizes, strides_by_batch(sizes, lone, format))};
  }
  return {fresh(input, sizes, std::nullopt, format)};
}

/// LAPACK's matrices have their columns together.
Results householder(const BoundCall& call) {
  const at::Tensor rows = call.self().mT();
  Sizes factors(rows.sym_sizes().slice(0, rows.dim() - 1));
  factors.back() = factors.back().min(rows.sym_size(-1));
  const at::Tensor reflectors = fresh(rows, rows.sym_sizes()).mT();
  return {fresh_strided(rows, reflectors.sym_sizes(), Sizes(reflectors.sym_strides())),
          fresh(rows, factors)};
}

constexpr auto kProductRules = std::to_array<RuleEntry>({
    {matrix_product, "mm addmm bmm baddbmm"},
    {dot, "dot vdot"},
    {householder, "geqrf"},
    {convolution, "convolution _convolution"},
});

}  // namespace

Rules product_rules() { return kProductRules; }

}  // namespace fxx
