#include "fxx/plan/rules/attention.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <torch/library.h>

#include <algorithm>
#include <cmath>

#include "fxx/plan/rule.h"

namespace fxx::plan {
namespace {

using kernels::Attention;

struct AttentionCall {
  /// The task without its places. Nothing if the kernel does not suit the call.
  std::optional<Attention> task() const {
    const c10::ScalarType dtype = query.scalar_type();
    for (const at::Tensor* part : {&query, &key, &value}) {
      if (part->scalar_type() != dtype || part->dim() != 4 || part->size(0) != query.size(0) ||
          !is_plannable(*part))
        return std::nullopt;
    }
    const auto [heads, groups, keys] = std::array{query.size(1), key.size(1), key.size(2)};
    if (!is_kernel_float(dtype) || dropout != 0 || value.size(1) != groups ||
        value.size(2) != keys || key.size(3) != query.size(3) || heads % groups != 0 ||
        (!has_groups && groups != heads && groups != 1))
      return std::nullopt;
    auto masking = is_causal ? Attention::Masking::Causal : Attention::Masking::None;
    if (mask.defined()) {
      const bool is_bool = mask.scalar_type() == at::kBool;
      if (is_causal || mask.dim() < 2 || mask.size(-1) != keys || !is_plannable(mask) ||
          (!is_bool && mask.scalar_type() != dtype) ||
          !at::is_expandable_to(mask.sizes(), {query.size(0), heads, query.size(2), keys}))
        return std::nullopt;
      masking = is_bool ? Attention::Masking::Bool : Attention::Masking::Float;
    }
    return Attention{.dtype = dtype,
                     .batches = query.size(0),
                     .heads = heads,
                     .group = heads / groups,
                     .queries = query.size(2),
                     .keys = keys,
                     .depth = query.size(3),
                     .value_depth = value.size(3),
                     .scale = static_cast<float>(scale.value_or(1 / std::sqrt(query.size(3)))),
                     .masking = masking};
  }

  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  at::Tensor mask;
  double dropout;
  bool is_causal;
  std::optional<double> scale;
  bool has_groups;
};

/// Heads are joined next, and this layout makes that a view.
Layout output_layout(const Attention& task) {
  const int64_t row = task.heads * task.value_depth;
  return {task.dtype,
          {task.batches, task.heads, task.queries, task.value_depth},
          {task.queries * row, task.value_depth, row, 1}};
}

/// A mask may be broadcast.
Attention::Heads heads_of(const at::Tensor& tensor, kernels::BufferRef place) {
  const auto stride = [&](int64_t d) {
    return tensor.dim() >= -d && tensor.size(d) > 1 ? tensor.stride(d) : 0;
  };
  return {place, stride(-4), stride(-3), stride(-2)};
}

at::Tensor attention(Site& site) {
  const AttentionCall call{site.tensor(0),
                           site.tensor(1),
                           site.tensor(2),
                           site.tensor(3),
                           site.args[4].toDouble(),
                           site.args[5].toBool(),
                           site.args[6].toOptional<double>(),
                           site.args[7].toBool()};
  std::optional<Attention> task = call.task();
  if (!task) return {};
  const bool widens = !task->has_few_queries();
  constexpr int64_t kWorthPairing = 48;
  task->in_bfloat16 = widens && task->dtype == at::kBFloat16 && task->depth % 2 == 0 &&
                      std::min(task->queries, task->keys) >= kWorthPairing &&
                      kernels::has_bfloat16_products();
  if (widens) task->dtype = at::kFloat;
  Builder& builder = site.builder;
  const at::Tensor output = builder.buffers.add(output_layout(*task));
  Step step{.node = builder.node, .writes = {builder.buffers.id_of(output)}};
  const auto read = [&](const at::Tensor& given) {
    const at::Tensor tensor = builder.with_dense_rows(widens ? builder.widen(given) : given);
    return heads_of(tensor, builder.read_by(step, tensor));
  };
  task->query = read(call.query);
  task->key = read(call.key);
  task->value = read(call.value);
  if (call.mask.defined()) task->mask = read(call.mask);
  task->output = heads_of(output, builder.buffers.place_of(output));
  step.task = *task;
  builder.emit(std::move(step));
  return widens ? builder.narrow(output, site.recorded.dtype) : output;
}

at::Tensor attend(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                  const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                  std::optional<double> scale, bool has_groups) {
  const AttentionCall call{query,   key,       value, mask.value_or(at::Tensor()),
                           dropout, is_causal, scale, has_groups};
  const std::array inputs = {&query, &key, &value, &call.mask};
  const auto is_dense = [](const at::Tensor* part) {
    return !part->defined() || part->stride(-1) == 1;
  };
  std::optional<Attention> task = call.task();
  if (!task || (task->dtype != at::kFloat && !task->has_few_queries()) ||
      !std::ranges::all_of(inputs, is_dense))
    return at::scaled_dot_product_attention(query, key, value, mask, dropout, is_causal, scale,
                                            has_groups);
  at::Tensor output = output_layout(*task).allocate();
  c10::SmallVector<std::byte*, 5> addresses;
  const auto place = [&](const at::Tensor& tensor) {
    addresses.push_back(static_cast<std::byte*>(const_cast<void*>(tensor.const_data_ptr())));
    return heads_of(tensor, {static_cast<uint32_t>(addresses.size() - 1)});
  };
  task->query = place(query);
  task->key = place(key);
  task->value = place(value);
  if (call.mask.defined()) task->mask = place(call.mask);
  task->output = place(output);
  kernels::best().attention(*task, addresses.data());
  return output;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fxx, library) {
  library.def(
      "attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, "
      "bool is_causal, float? scale, bool enable_gqa) -> Tensor",
      attend);
}

const Operator* for_any_sizes(const Operator* op) {
  return op->path() == "aten.scaled_dot_product_attention.default"
             ? &Operator::named("fxx::attention")
             : op;
}

void add_attention_rules(Rules& rules) { rules.add({"scaled_dot_product_attention"}, attention); }

}  // namespace fxx::plan
