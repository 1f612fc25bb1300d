// Norms with numbers for each channel. Those are worked out first, and applying them joins a
// fusion.
#include "fxx/plan/rules/layers.h"

namespace fxx::plan {
namespace {

/// Gives the terms of the `parts` to `write`. The first is the input, and others may be undefined.
at::Tensor normalize(Builder& builder, std::vector<at::Tensor> parts,
                     c10::function_ref<Formula(c10::function_ref<Formula(size_t)>)> write) {
  const at::Tensor input = parts[0];
  std::vector<at::Tensor> given = {input};
  for (at::Tensor& part : std::span(parts).subspan(1)) {
    if (!part.defined()) continue;
    for (int64_t d = 2; d < input.dim(); ++d) part = part.unsqueeze(-1);
    given.push_back(part);
  }
  Fusion& fusion = builder.fuse(input.sizes(), std::nullopt, false, given);
  at::Tensor output =
      builder.buffers.add(Layout::dense(input.scalar_type(), input.sizes(), input.strides()));
  write([&](size_t i) {
    return Formula::load(fusion, parts[i], !input.sizes().equals(fusion.sizes));
  })
      .rounded(input.scalar_type())
      .store(output);
  return output;
}

at::Tensor batch_norm(Site& site) {
  const auto norm = is_kernel_float(site.recorded.dtype)
                        ? ScaleAndShift::of_batch_norm(site.builder, site.args)
                        : std::nullopt;
  if (!norm) return {};
  return normalize(site.builder, {site.tensor(0), norm->scale, norm->shift},
                   [](auto term) { return term(0)(Op::MultiplyAdd, term(1), term(2)); });
}

/// ATen's is quick if the channels come first, and inaccurate if they come last.
at::Tensor group_norm(Site& site) {
  const at::Tensor input = site.tensor(0);
  if (!is_float_layer(site) || input.dim() < 3 ||
      !Layout::channels_last(input.scalar_type(), input.sizes()).fits(input))
    return {};
  Builder& builder = site.builder;
  const Layout each = Layout::contiguous(at::kFloat, input.sizes().slice(0, 2));
  const at::Tensor mean = builder.buffers.add(each);
  const at::Tensor scale = builder.buffers.add(each);
  const at::Tensor wide = builder.conform(input, Layout::channels_last(at::kFloat, input.sizes()));
  Step step{.node = builder.node,
            .writes = {builder.buffers.id_of(mean), builder.buffers.id_of(scale)}};
  step.task = kernels::Moments{.images = input.size(0),
                               .pixels = input.numel() / each.numel(),
                               .channels = input.size(1),
                               .groups = site.args[1].toInt(),
                               .epsilon = site.args[4].toDouble(),
                               .input = builder.read_by(step, wide),
                               .mean = builder.buffers.place_of(mean),
                               .scale = builder.buffers.place_of(scale)};
  builder.emit(std::move(step));
  return normalize(builder, {input, mean, scale, site.tensor(2), site.tensor(3)}, [&](auto term) {
    Formula value = (term(0) - term(1)) * term(2);
    if (site.tensor(2).defined()) value = value * term(3);
    return site.tensor(3).defined() ? value + term(4) : value;
  });
}

}  // namespace

void add_norm_rules(Rules& rules) {
  rules.add({"batch_norm"}, batch_norm);
  rules.add({"group_norm"}, group_norm);
}

}  // namespace fxx::plan
