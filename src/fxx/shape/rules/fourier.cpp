// Fourier transforms. Their meta kernels give the layouts of CUDA whatever the device.
#include <ATen/Context.h>
#include <c10/core/WrapDimMinimal.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "fxx/shape/rule.h"

namespace fxx {
namespace {

c10::DimVector transformed_dims(const BoundCall& call) {
  c10::DimVector dims;
  for (const c10::SymInt& dim : call.sizes("dim"))
    dims.push_back(c10::maybe_wrap_dim(fixed(dim), call.self().dim()));
  return dims;
}

/// The dimension along which one side of a real transform holds only half of the spectrum.
int64_t halved_dim(const BoundCall& call) {
  const c10::DimVector dims = transformed_dims(call);
  TORCH_CHECK(!dims.empty(), call.schema().name(), " must transform at least one dimension");
  return dims.back();
}

/// With MKL each signal is one block of memory, and the halved dimension is innermost in it.
/// Otherwise the dimensions keep the order that they have in the input.
Results transform(const BoundCall& call, const Sizes& sizes, c10::ScalarType dtype,
                  std::optional<int64_t> halved) {
  const at::Tensor& self = call.self();
  if (!at::hasMKL()) return {fresh(self, sizes, dtype)};

  const c10::DimVector signal = transformed_dims(call);
  c10::DimVector innermost_first(sizes.size());
  std::iota(innermost_first.begin(), innermost_first.end(), 0);
  std::ranges::sort(innermost_first, {}, [&](int64_t d) {
    const auto* place = std::ranges::find(signal, d);
    const bool is_batch = place == signal.end();
    return std::tuple(is_batch, d != halved, typical(self.sym_stride(d)), signal.end() - place, -d);
  });
  const Sizes strides = strides_in(innermost_first, sizes, /*empty_counts_as_one=*/false);
  return {fresh_strided(self, sizes, strides, dtype)};
}

Results real_to_complex(const BoundCall& call) {
  const int64_t halved = halved_dim(call);
  Sizes sizes(call.self().sym_sizes());
  if (call.flag("onesided")) sizes[halved] = sizes[halved] / 2 + 1;
  return transform(call, sizes, c10::toComplexType(call.self().scalar_type()), halved);
}

Results complex_to_real(const BoundCall& call) {
  const int64_t halved = halved_dim(call);
  Sizes sizes(call.self().sym_sizes());
  sizes[halved] = call["last_dim_size"].toSymInt();
  return transform(call, sizes, c10::toRealValueType(call.self().scalar_type()), halved);
}

Results complex_to_complex(const BoundCall& call) {
  if (call.sizes("dim").empty()) return {call.self().clone()};
  return transform(call, Sizes(call.self().sym_sizes()), call.self().scalar_type(), std::nullopt);
}

Results inverse_short_time(const BoundCall& call) {
  const at::Tensor& self = call.self();
  TORCH_CHECK(self.is_complex() && (self.dim() == 2 || self.dim() == 3),
              "istft expects a complex tensor with 2 or 3 dimensions");
  const int64_t width = call["n_fft"].toInt();
  const c10::SymInt hops =
      (self.sym_size(-1) - 1) * call.get<int64_t>("hop_length").value_or(width / 4);
  Sizes sizes(self.sym_sizes().slice(0, self.dim() - 2));
  sizes.push_back(
      call.get<c10::SymInt>("length").value_or(hops + (call.flag("center") ? width % 2 : width)));
  const c10::ScalarType dtype = c10::promoteTypes(
      self.scalar_type(), call.get<at::Tensor>("window").value_or(self).scalar_type());
  return {fresh(self, sizes, call.flag("return_complex") ? dtype : c10::toRealValueType(dtype))};
}

template <Rule kRule>
Results on_cpu(const BoundCall& call) {
  if (call.self().is_cpu()) return kRule(call);
  return {run_meta_kernel(Operator::named(call.schema().name()).handle(), call.arguments())[0]};
}

constexpr auto kFourierRules = std::to_array<RuleEntry>({
    {on_cpu<real_to_complex>, "_fft_r2c"},
    {on_cpu<complex_to_real>, "_fft_c2r"},
    {on_cpu<complex_to_complex>, "_fft_c2c"},
    {inverse_short_time, "istft"},
});

}  // namespace

Rules fourier_rules() { return kFourierRules; }

}  // namespace fxx
