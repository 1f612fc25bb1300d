// Operators that only move elements. Their copies join the fusion that computes the source.
#include <ATen/TensorUtils.h>
#include <ATen/ops/ones.h>
#include <c10/core/WrapDimMinimal.h>

#include <algorithm>

#include "fxx/plan/rule.h"
#include "fxx/shape/tensors.h"

namespace fxx::plan {
namespace {

at::Tensor reshape(Site& site) {
  const at::Tensor input = site.tensor(0);
  const Dims& sizes = site.recorded.sizes;
  if (input.numel() != site.recorded.numel()) return {};
  if (const auto strides = at::detail::computeStride(input.sizes(), input.strides(), sizes))
    return input.as_strided(sizes, *strides);
  return site.builder.conform(input, Layout::contiguous(input.scalar_type(), input.sizes()))
      .view(sizes);
}

/// A new tensor of the recorded sizes, with its dimensions in the order of `model`'s.
Layout like(const Site& site, const at::Tensor& model) {
  return Layout::dense(site.recorded.dtype, site.recorded.sizes, model.strides());
}

/// `cat((-x[..., half:], x[..., :half]), -1)`, as rotary positions have it. It joins the fusion
/// that goes on with it, where two copies would be passes of their own.
at::Tensor rotate_half(Builder& builder, const at::Tensor& negated, at::Tensor front) {
  constexpr int64_t kLongestHalf = 512;
  const at::Tensor back = builder.negated_in(negated);
  const int64_t half = front.size(-1);
  const c10::ScalarType dtype = front.scalar_type();
  if (back.defined() && back.scalar_type() != dtype) front = builder.widest(front);
  if (!back.defined() || !is_kernel_float(front.scalar_type()) ||
      back.scalar_type() != front.scalar_type() || half > kLongestHalf || front.stride(-1) != 1 ||
      storage_of(back) != storage_of(front) || !Layout::of(front).fits(back) ||
      back.storage_offset() != front.storage_offset() + half)
    return {};
  Dims sizes(front.sizes());
  sizes.back() *= 2;
  const at::Tensor whole = front.as_strided(sizes, front.strides());
  const at::Tensor signs = at::ones({2 * half}, at::kFloat);
  signs.narrow(0, 0, half).neg_();
  builder.read(whole);
  Fusion& fusion = builder.fuse(sizes, whole.dim() - 1, false, whole);
  at::Tensor result = builder.buffers.add(Layout::dense(dtype, sizes, whole.strides()));
  (Formula::load(fusion, whole, false).rounded(dtype)(Op::SwapHalves) *
   Formula::load(fusion, signs, false))
      .store(result);
  return result;
}

at::Tensor join(Site& site, bool adds_dimension) {
  std::vector<at::Tensor> parts = site.args[0].toTensorVector();
  const int64_t dim = c10::maybe_wrap_dim(site.args[1].toInt(), std::ssize(site.recorded.sizes));
  for (at::Tensor& part : parts) {
    if (part.scalar_type() != site.recorded.dtype) return {};
    if (adds_dimension) part = part.unsqueeze(dim);
  }
  if (parts.size() == 1) return parts[0];
  if (parts.size() == 2 && dim == parts[0].dim() - 1 && parts[0].sizes() == parts[1].sizes()) {
    if (at::Tensor rotated = rotate_half(site.builder, parts[0], parts[1]); rotated.defined())
      return rotated;
  }
  const at::Tensor& largest = *std::ranges::max_element(parts, {}, &at::Tensor::numel);
  at::Tensor result =
      site.builder.buffers.add(largest.size(dim) > 1 ? like(site, largest) : site.recorded);
  int64_t start = 0;
  for (const at::Tensor& part : parts) {
    site.builder.copy(part, result.narrow(dim, start, part.size(dim)));
    start += part.size(dim);
  }
  return result;
}

at::Tensor pad(Site& site, const c10::IValue& value) {
  at::Tensor input = site.tensor(0);
  const Dims widths = site.args[1].toDimVector();
  if (std::ranges::any_of(widths, [](int64_t width) { return width < 0; })) return {};
  if (input.sizes().equals(site.recorded.sizes)) return input;
  Dims before(input.dim(), 0);
  Dims after(input.dim(), 0);
  for (size_t i = 0; i < widths.size(); ++i)
    (i % 2 == 0 ? before : after)[input.dim() - 1 - (i / 2)] = widths[i];
  return site.builder.pad(input, before, after, value.isNone() ? 0 : value.toScalar(),
                          like(site, input));
}

/// It joins the fusion that adds other embeddings and normalizes their sum.
at::Tensor embed(Site& site) {
  // A float holds each position up to here exactly.
  constexpr int64_t kMostRows = 1 << 24;
  constexpr int64_t kLongestRow = 1 << 16;
  const at::Tensor table = site.tensor(0);
  const c10::ScalarType dtype = site.recorded.dtype;
  if (!is_kernel_float(dtype) || table.dim() != 2 || !table.is_contiguous() ||
      table.size(0) > kMostRows || table.size(1) == 1 || table.size(1) > kLongestRow)
    return {};
  const at::Tensor positions = site.tensor(1).unsqueeze(-1);
  Builder& builder = site.builder;
  builder.read(table);
  builder.read(positions);
  Fusion& fusion = builder.fuse(site.recorded.sizes, positions.dim() - 1, false, {});
  at::Tensor result = builder.buffers.add(Layout::contiguous(dtype, site.recorded.sizes));
  Formula::load(fusion, positions, true).gather(table).store(result);
  return result;
}

/// `tensor.copy_(source)`, once it is functional.
at::Tensor overwrite(Site& site) {
  const at::Tensor source = site.tensor(1);
  const bool fits = source.scalar_type() == site.recorded.dtype &&
                    source.dim() <= std::ssize(site.recorded.sizes);
  return fits ? source.expand(site.recorded.sizes) : at::Tensor();
}

/// A write to a slice, once it is functional. It is made in place if the old values are dead.
at::Tensor scatter(Site& site, c10::function_ref<at::Tensor(const at::Tensor&)> part_of) {
  at::Tensor whole = site.tensor(0);
  const at::Tensor source = site.tensor(1);
  if (source.scalar_type() != whole.scalar_type() || !part_of(whole).sizes().equals(source.sizes()))
    return {};
  if (!site.is_last_reader(whole) || storage_of(source) == storage_of(whole)) {
    const at::Tensor old = std::exchange(whole, site.builder.buffers.add(like(site, whole)));
    site.builder.copy(old, whole);
  }
  site.builder.overwrite(source, part_of(whole));
  return whole;
}

}  // namespace

void add_movement_rules(Rules& rules) {
  rules.add({"clone", "contiguous", "alias", "detach", "lift_fresh_copy"},
            [](Site& site) { return site.tensor(0); });
  rules.add({"view", "_unsafe_view", "reshape", "flatten.using_ints", "unflatten.int", "view_as",
             "reshape_as"},
            reshape);
  rules.add({"embedding"}, embed);
  rules.add({"copy"}, overwrite);
  rules.add({"select_scatter"}, [](Site& site) {
    return scatter(site, [&](const at::Tensor& whole) {
      return whole.select(site.args[2].toInt(), site.args[3].toInt());
    });
  });
  rules.add({"slice_scatter"}, [](Site& site) {
    return scatter(site, [&](const at::Tensor& whole) {
      return whole.slice(site.args[2].toInt(), site.args[3].toOptional<int64_t>(),
                         site.args[4].toOptional<int64_t>(), site.args[5].toInt());
    });
  });
  rules.add({"cat", "concat", "concatenate"}, [](Site& site) { return join(site, false); });
  rules.add({"stack"}, [](Site& site) { return join(site, true); });
  rules.add({"constant_pad_nd"}, [](Site& site) { return pad(site, site.args[2]); });
  rules.add({"pad"}, [](Site& site) {
    return site.args[2].toStringView() == "constant" ? pad(site, site.args[3]) : at::Tensor();
  });
}

}  // namespace fxx::plan
