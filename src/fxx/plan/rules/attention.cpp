#include "fxx/plan/rules/attention.h"

#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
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
Layout joined_layout(c10::ScalarType dtype, const Dims& sizes) {
  const int64_t row = sizes[1] * sizes[3];
  return {dtype, sizes, {sizes[2] * row, sizes[3], row, 1}};
}

Layout output_layout(const Attention& task) {
  return joined_layout(task.dtype, {task.batches, task.heads, task.queries, task.value_depth});
}

/// A mask may be broadcast.
Attention::Heads heads_of(const at::Tensor& tensor, kernels::BufferRef place) {
  const auto stride = [&](int64_t d) {
    return tensor.dim() >= -d && tensor.size(d) > 1 ? tensor.stride(d) : 0;
  };
  return {place, stride(-4), stride(-3), stride(-2)};
}

/// The step for either pass, in the making.
class AttentionStep {
 public:
  AttentionStep(Builder& builder, const Attention& task)
      : builder_(builder),
        dtype_(task.dtype),
        widens_(!task.has_few_queries()),
        trains_(task.logsumexp.has_value()) {}

  Attention::Heads read(const at::Tensor& given) {
    const at::Tensor tensor =
        builder_.with_dense_rows(widens_ ? builder_.widen(as_saved(given)) : given);
    return heads_of(tensor, builder_.read_by(step_, tensor));
  }

  void read_inputs(const AttentionCall& call, Attention& task) {
    if (trains_) task.weight_dtype = dtype_;
    if (widens_) task.dtype = at::kFloat;
    task.query = read(call.query);
    task.key = read(call.key);
    task.value = read(call.value);
    if (call.mask.defined()) task.mask = read(call.mask);
  }

  at::Tensor write(const Layout& layout, Attention::Heads& heads) {
    at::Tensor tensor = builder_.buffers.add(layout);
    step_.writes.push_back(builder_.buffers.id_of(tensor));
    heads = heads_of(tensor, builder_.buffers.place_of(tensor));
    return tensor;
  }

  void emit(const auto& task) {
    step_.task = task;
    builder_.emit(std::move(step_));
  }

  /// For what the step has written.
  at::Tensor result(const at::Tensor& tensor) {
    return widens_ ? as_saved(builder_.narrow(tensor, dtype_)) : tensor;
  }

 private:
  /// Both passes must see the same numbers, and only the rounded ones are saved.
  at::Tensor as_saved(const at::Tensor& tensor) {
    return trains_ ? builder_.as_rounded(tensor) : tensor;
  }

  Builder& builder_;
  c10::ScalarType dtype_;
  bool widens_;
  bool trains_;
  Step step_{builder_.node};
};

bool gains_by_bfloat16(const Attention& task, int64_t least_length) {
  return task.dtype == at::kBFloat16 && std::min(task.queries, task.keys) >= least_length &&
         kernels::has_bfloat16_products();
}

at::Tensor forward(Site& site, const AttentionCall& call, bool trains) {
  std::optional<Attention> task = call.task();
  if (!task) return {};
  if (trains) task->logsumexp.emplace();
  constexpr int64_t kWorthPairing = 48;
  task->in_bfloat16 = task->depth % 2 == 0 && gains_by_bfloat16(*task, kWorthPairing);
  AttentionStep step(site.builder, *task);
  step.read_inputs(call, *task);
  const at::Tensor output = step.write(output_layout(*task), task->output);
  if (task->logsumexp) {
    const Layout layout = joined_layout(at::kFloat, {task->batches, task->heads, task->queries, 1});
    site.later_results = {step.write(layout, *task->logsumexp).squeeze(-1)};
  }
  step.emit(*task);
  return step.result(output);
}

at::Tensor attention(Site& site) {
  return forward(
      site,
      {site.tensor(0), site.tensor(1), site.tensor(2), site.tensor(3), site.args[4].toDouble(),
       site.args[5].toBool(), site.args[6].toOptional<double>(), site.args[7].toBool()},
      /*trains=*/false);
}

/// Both of ATen's passes end in the dropout, whether it is causal, the mask and the scale.
AttentionCall flash_call(const Site& site, size_t query) {
  const size_t options = site.args.size() - 4;
  return {site.tensor(query),
          site.tensor(query + 1),
          site.tensor(query + 2),
          site.tensor(options + 2),
          site.args[options].toDouble(),
          site.args[options + 1].toBool(),
          site.args[options + 3].toOptional<double>(),
          /*has_groups=*/true};
}

at::Tensor flash_attention(Site& site) {
  return forward(site, flash_call(site, 0), /*trains=*/true);
}

/// The arguments begin with the gradient, the query, the key, the value, the output and the
/// logarithms.
at::Tensor flash_attention_backward(Site& site) {
  // From this length on, ATen's blocks are large enough for the processor's own products.
  constexpr int64_t kLong = 256;
  const AttentionCall call = flash_call(site, 1);
  const std::optional<Attention> attention = call.task();
  if (!attention || gains_by_bfloat16(*attention, kLong)) return {};
  // The kernel gives each head of keys to one thread.
  if (2 * call.key.size(0) * call.key.size(1) < at::get_num_threads()) return {};
  kernels::AttentionBackward task{*attention};
  task.forward.logsumexp.emplace();
  AttentionStep step(site.builder, task.forward);
  step.read_inputs(call, task.forward);
  task.output = step.read(site.tensor(0));
  task.forward.output = step.read(site.tensor(4));
  task.forward.logsumexp = step.read(site.tensor(5).unsqueeze(-1));
  const auto gradient_of = [&](const at::Tensor& input, Attention::Heads& heads) {
    return step.write(joined_layout(at::kFloat, Dims(input.sizes())), heads);
  };
  const at::Tensor query = gradient_of(call.query, task.query);
  const at::Tensor key = gradient_of(call.key, task.key);
  const at::Tensor value = gradient_of(call.value, task.value);
  step.emit(task);
  site.later_results = {step.result(key), step.result(value)};
  return step.result(query);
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

void add_attention_rules(Rules& rules) {
  rules.add({"scaled_dot_product_attention"}, attention);
  rules.add({"_scaled_dot_product_flash_attention_for_cpu"}, flash_attention);
  rules.add({"_scaled_dot_product_flash_attention_for_cpu_backward"}, flash_attention_backward);
}

}  // namespace fxx::plan
