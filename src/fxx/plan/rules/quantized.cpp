#include "fxx/plan/rules/quantized.h"

#include <algorithm>
#include <numeric>

#include "fxx/passes/dequantization.h"

namespace fxx::plan {
namespace {

/// `tensor`, broadcast to `model`, with the dimensions in the order in which that lies in memory.
at::Tensor in_order_of(const at::Tensor& model, const at::Tensor& tensor) {
  Dims order(model.dim());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(), [&](int64_t d) { return model.stride(d); });
  return tensor.expand(model.sizes()).permute(order);
}

/// For how many elements in a row each of the dense `numbers` stands. 0 if they are not dense.
int64_t group_of(at::Tensor numbers) {
  int64_t group = 1;
  while (numbers.dim() > 0 && (numbers.stride(-1) == 0 || numbers.size(-1) == 1)) {
    group *= numbers.size(-1);
    numbers = numbers.select(-1, 0);
  }
  const c10::ScalarType dtype = numbers.scalar_type();
  return numbers.is_contiguous() && (is_kernel_float(dtype) || is_code(dtype)) ? group : 0;
}

/// Its arguments are the codes, the sizes of a block, the scales and the zeros.
at::Tensor dequantize_affine(Site& site) {
  const at::Tensor codes = site.tensor(0);
  const Dims block = site.args[1].toDimVector();
  const c10::ScalarType dtype = site.recorded.dtype;
  if (!is_code(codes.scalar_type()) || !is_kernel_float(dtype) || codes.dim() != 2 ||
      block.size() != 2 || block[0] != 1 || block[1] < 1 || codes.size(1) % block[1] != 0)
    return {};
  std::vector<at::Tensor> parts;
  for (const at::Tensor& part : {codes, site.tensor(2), site.tensor(3)}) {
    if (!part.defined()) continue;
    const int64_t each = parts.empty() ? block[1] : 1;
    if (!part.is_contiguous() || part.numel() != codes.numel() / block[1] * each) return {};
    parts.push_back(part.view({codes.size(0), -1, each}));
    site.builder.read(part);
  }
  if (parts[1].scalar_type() != dtype || (parts.size() > 2 && !is_code(parts[2].scalar_type())))
    return {};
  Fusion& fusion = site.builder.fuse(parts[0].sizes(), std::nullopt, false, {});
  const auto load = [&](size_t i) { return Formula::load(fusion, parts[i], false); };
  const at::Tensor result = site.builder.buffers.add(Layout::contiguous(dtype, parts[0].sizes()));
  const Formula centered = parts.size() > 2 ? (load(0) - load(2)).rounded(dtype) : load(0);
  (centered * load(1)).rounded(dtype).store(result);
  return result.view(codes.sizes());
}

}  // namespace

std::optional<Dequantized> Dequantized::find(Builder& builder, const at::Tensor& weight) {
  constexpr int64_t kLeastGroup = 8;
  const Fusion* fusion = builder.formula_of(weight);
  if (fusion == nullptr || fusion->axis || weight.dim() != 2) return std::nullopt;
  const Fusion::Term& store = *fusion->store_into(weight);
  if (weight.numel() != store.tensor.numel() || !weight.is_non_overlapping_and_dense())
    return std::nullopt;
  const Fusion::Term* term = &fusion->operand(store, 0, weight.scalar_type());
  // Takes `op` and its second operand off the formula.
  const auto peel = [&](Op op) {
    if (term->op != op) return at::Tensor();
    const Fusion::Term& numbers = fusion->operand(*term, 1, weight.scalar_type());
    if (numbers.op != Op::Load) return at::Tensor();
    term = &fusion->operand(*term, 0, weight.scalar_type());
    return in_order_of(store.tensor, numbers.tensor);
  };
  Dequantized found{.scale = peel(Op::Mul)};
  if (found.scale.defined()) found.zero = peel(Op::Sub);
  if (term->op != Op::Load || !is_code(term->tensor.scalar_type()) ||
      !in_order_of(store.tensor, term->tensor).is_contiguous())
    return std::nullopt;
  found.codes = Layout::of(weight)
                    .with(term->tensor.scalar_type())
                    .on(term->tensor.storage(), term->tensor.storage_offset());
  if (!found.scale.defined()) return found;
  found.group = group_of(found.scale);
  const bool suits = weight.is_contiguous() && found.group >= kLeastGroup &&
                     weight.size(1) % found.group == 0 &&
                     (!found.zero.defined() || group_of(found.zero) == found.group);
  return suits ? std::optional(found) : std::nullopt;
}

std::optional<kernels::Quantization> Dequantized::read_by(Step& step, Builder& builder,
                                                          int64_t rows) const {
  if (!scale.defined()) return std::nullopt;
  const auto numbers = [&](const at::Tensor& tensor) {
    return kernels::Quantization::Numbers{builder.read_by(step, tensor), tensor.scalar_type()};
  };
  kernels::Quantization made{group, numbers(scale)};
  if (zero.defined()) made.zero = numbers(zero);
  const auto lasts = [&](const at::Tensor& tensor) {
    return !tensor.defined() || builder.buffers.may_pack(tensor);
  };
  if (rows <= kernels::Quantization::kMostNibbleRows && lasts(codes) && lasts(scale) && lasts(zero))
    made.nibbles =
        builder.read_by(step, builder.buffers.add({at::kByte, {1}, {1}}, Buffer::Kind::Given));
  return made;
}

void add_quantized_rules(Rules& rules) {
  rules.add({"dequantize_affine"}, dequantize_affine, "torchao");
}

}  // namespace fxx::plan
