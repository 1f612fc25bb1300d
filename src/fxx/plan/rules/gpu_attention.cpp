// Attention on a GPU stays with ATen, which would make an additive mask of a boolean one in every
// layer, with several kernels.
#include "fxx/ops/traits.h"
#include "fxx/plan/rule.h"

namespace fxx::plan {
namespace {

at::Tensor additive(Builder& builder, const at::Tensor& mask, c10::ScalarType dtype) {
  constexpr int64_t kAlignment = 16;  // Of the rows, or ATen would pad them.
  Dims padded(mask.sizes());
  padded.back() = (padded.back() + kAlignment - 1) / kAlignment * kAlignment;
  at::Tensor result =
      builder.buffers.add(Layout::contiguous(dtype, padded)).narrow(-1, 0, mask.size(-1));
  builder.read(mask);
  Fusion& fusion = builder.fuse(mask.sizes(), std::nullopt, false, mask);
  Formula::load(fusion, mask, false)(Op::Where, 0., -std::numeric_limits<double>::infinity())
      .store(result);
  return result;
}

at::Tensor masked_attention(Site& site) {
  constexpr size_t kMask = 3;
  const at::Tensor mask = site.tensor(kMask);
  if (!mask.defined() || mask.scalar_type() != at::kBool || mask.dim() == 0) return {};
  const c10::ScalarType dtype = site.recorded.dtype;
  // Those may go to cuDNN, for which some versions of torch hide a key by a finite number.
  if (c10::isReducedFloatingType(dtype)) return {};
  Builder& builder = site.builder;
  at::Tensor& made = builder.masks[{given_argument(*builder.node, kMask)->node(), dtype}];
  if (!made.defined()) made = additive(builder, mask, dtype);
  Stack arguments = site.args;
  for (size_t i = 0; i < kMask; ++i) arguments[i] = site.with_eager_strides(i);
  arguments[kMask] = made;
  return site.call("aten::scaled_dot_product_attention", arguments, site.recorded);
}

}  // namespace

void add_gpu_attention_rules(Rules& rules) {
  rules.add({"scaled_dot_product_attention"}, masked_attention);
}

}  // namespace fxx::plan
