// The kernels behind normalization, pooling, padding, attention, embedding and recurrent layers.
#include <ATen/OpMathType.h>

#include <array>

#include "fxx/shape/infer.h"
#include "fxx/shape/rule.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

at::Tensor same_shape(const at::Tensor& input) {
  return fresh(input, input.sym_sizes(), std::nullopt, suggested_format(input));
}

/// On the CPU, statistics have the dtype of the parameters. Elsewhere they have full precision.
c10::ScalarType statistics_dtype(const BoundCall& call) {
  if (!call.self().is_cpu()) return at::toOpMathType(call.self().scalar_type());
  for (const std::string_view name : {"weight", "bias", "running_mean"}) {
    const std::optional<at::Tensor> parameter = call.get<at::Tensor>(name);
    if (parameter && parameter->defined()) return parameter->scalar_type();
  }
  return call.self().scalar_type();
}

Results with_statistics(const BoundCall& call, const at::Tensor& output,
                        c10::SymIntArrayRef sizes) {
  const c10::ScalarType dtype = statistics_dtype(call);
  return {output, fresh(output, sizes, dtype), fresh(output, sizes, dtype)};
}

Results batch_norm_results(const BoundCall& call, bool training) {
  const at::Tensor& input = call.self();
  const bool saved = training || !input.is_cpu();
  const bool contiguous = typical(input).is_contiguous();
  return with_statistics(call, contiguous ? fresh(input, input.sym_sizes()) : same_shape(input),
                         {saved ? input.sym_size(1) : 0});
}

Results batch_norm(const BoundCall& call) {
  return batch_norm_results(call, call.flag("training"));
}

/// The last result is a workspace, which only cuDNN fills.
template <bool kTraining>
Results batch_norm_with_reserve(const BoundCall& call) {
  Results results = batch_norm_results(call, kTraining);
  results.emplace_back(fresh(call.self(), {0}, c10::kByte));
  return results;
}

Results layer_norm(const BoundCall& call) {
  const at::Tensor& input = call.self();
  const Sizes normalized = call.sizes("normalized_shape");
  Sizes sizes(input.sym_sizes());
  for (size_t back = 1; back <= normalized.size(); ++back) {
    TORCH_CHECK(back <= sizes.size() &&
                    expect(sizes[sizes.size() - back].sym_eq(normalized[normalized.size() - back])),
                "Given normalized_shape=", c10::SymIntArrayRef(normalized),
                ", expected an input that ends in it, but got input of size ", input.sym_sizes());
    sizes[sizes.size() - back] = 1;
  }
  return with_statistics(call, fresh(input, input.sym_sizes()), sizes);
}

Results group_norm(const BoundCall& call) {
  const at::Tensor& input = call.self();
  return with_statistics(call, input.is_cpu() ? same_shape(input) : fresh(input, input.sym_sizes()),
                         {call["N"].toSymInt(), call["group"].toSymInt()});
}

Results weight_norm(const BoundCall& call) {
  const at::Tensor& g = call.tensor("g");
  return {fresh(call.self(), call.self().sym_sizes()),
          fresh(g, g.sym_sizes(), at::toOpMathType(g.scalar_type()))};
}

Results log_sigmoid(const BoundCall& call) {
  const at::Tensor& self = call.self();
  return {fresh(self, self.sym_sizes()),
          fresh(self, self.is_cpu() ? Sizes(self.sym_sizes()) : Sizes{0})};
}

Results shuffle(const BoundCall& call) { return {same_shape(call.self())}; }

/// Trades channels for pixels, or the reverse.
Results pixel_shuffle(const BoundCall& call) {
  const at::Tensor& self = call.self();
  const int64_t up = call.get<int64_t>("upscale_factor").value_or(1);
  const int64_t down = call.get<int64_t>("downscale_factor").value_or(1);
  TORCH_CHECK(self.dim() >= 3 && up > 0 && down > 0, call.schema().name(),
              " needs three dimensions or more and a positive factor");
  const auto scale = [&](c10::SymInt& size, int64_t times, int64_t by) {
    TORCH_CHECK(expect((size % by).sym_eq(0)), call.schema().name(), ": ", size,
                " is not divisible by ", by);
    size = size * times / by;
  };
  Sizes sizes(self.sym_sizes());
  scale(sizes.end()[-3], down * down, up * up);
  scale(sizes.end()[-2], up, down);
  scale(sizes.end()[-1], up, down);
  return {fresh(self, sizes, std::nullopt, suggested_format(self))};
}

Results glu(const BoundCall& call) {
  Sizes sizes(call.self().sym_sizes());
  TORCH_CHECK(!sizes.empty(), "glu does not support 0-dimensional tensors");
  c10::SymInt& halved = sizes[call.dim("dim")];
  TORCH_CHECK(expect((halved % 2).sym_eq(0)), "Halving dimension must be even, but is ", halved);
  halved = halved / 2;
  const at::Tensor half = fake_view(call.self(), sizes, call.self().sym_strides(), 0);
  return {fresh_strided(half, sizes, elementwise_strides(sizes, half))};
}

Results adaptive_pool(const BoundCall& call) {
  const at::Tensor& self = call.self();
  const Sizes output = call.sizes("output_size");
  TORCH_CHECK(self.dim() > std::ssize(output), call.schema().name(), ": an input of size ",
              self.sym_sizes(), " has too few dimensions");
  Sizes sizes(self.sym_sizes());
  std::ranges::copy_backward(output, sizes.end());
  const bool planar = output.size() == 2;
  return {fresh(self, sizes, std::nullopt,
                planar ? suggested_format(self) : c10::MemoryFormat::Contiguous)};
}

/// Pooling in two dimensions is structured, and has its shape function in C++.
template <size_t kSpatial>
Results max_pool(const BoundCall& call) {
  const at::Tensor& self = call.self();
  const Sizes sizes = pooled_sizes(call, kSpatial);
  const auto format = self.dim() == 5 ? suggested_format(self) : c10::MemoryFormat::Contiguous;
  Results results = {fresh(self, sizes, std::nullopt, format)};
  if (call.schema().returns().size() == 2)
    results.emplace_back(fresh(self, sizes, c10::kLong, format));
  return results;
}

Results pad(const BoundCall& call) {
  const at::Tensor& self = call.self();
  const Sizes amounts = call.sizes(call["pad"].isNone() ? "padding" : "pad");
  TORCH_CHECK(amounts.size() % 2 == 0 && std::ssize(amounts) <= 2 * self.dim(), "a padding of ",
              amounts.size(), " numbers does not fit a tensor of size ", self.sym_sizes());
  Sizes sizes(self.sym_sizes());
  bool grows = call["pad"].isNone();
  for (size_t i = 0; i < amounts.size(); ++i) {
    sizes[sizes.size() - 1 - (i / 2)] += amounts[i];
    grows = grows || !known(amounts[i].sym_le(0));
  }
  for (const c10::SymInt& size : sizes) {
    TORCH_CHECK(expect(size.sym_ge(0)), "the padding leaves a negative size, ", size);
  }
  if (grows) return {fresh(self, sizes, std::nullopt, suggested_format(self))};
  const at::Tensor cropped = fake_view(self, sizes, self.sym_strides(), 0);
  return {fresh_strided(self, sizes, copy_strides(cropped, c10::MemoryFormat::Preserve))};
}

Results attention(const BoundCall& call) {
  const at::Tensor& query = call.self();
  const c10::SymIntArrayRef sizes = query.sym_sizes();
  TORCH_CHECK(sizes.size() == 4, "attention needs a query of four dimensions");
  return {fresh_strided(query, sizes, copy_strides(query, c10::MemoryFormat::Preserve)),
          fresh_strided(query, sizes.slice(0, 3), {sizes[1] * sizes[2], 1, sizes[1]},
                        at::toOpMathType(query.scalar_type()))};
}

Results embedding(const BoundCall& call) {
  const at::Tensor& weight = call.self();
  const at::Tensor& indices = call.tensor("indices");
  TORCH_CHECK(weight.dim() == 2, "'weight' must be 2-D");
  TORCH_CHECK(indices.scalar_type() == c10::kLong || indices.scalar_type() == c10::kInt,
              "embedding needs indices of type Long or Int, but got ", indices.scalar_type());
  Sizes sizes(indices.sym_sizes());
  sizes.push_back(weight.sym_size(1));
  return {fresh(weight, sizes)};
}

/// Only the first result is for users. The sizes of the others vary with the kernel's path.
Results embedding_bag(const BoundCall& call) {
  const at::Tensor& weight = call.self();
  const at::Tensor& offsets = call.tensor("offsets");
  const c10::SymInt bags = offsets.sym_size(0) - (call.flag("include_last_offset") ? 1 : 0);
  const Sizes output = {bags, weight.sym_size(1)};
  constexpr int64_t kSum = 0;
  constexpr int64_t kMax = 2;
  const int64_t mode = call["mode"].toInt();
  const c10::SymInt lookups =
      mode == kSum && weight.is_cpu() ? 0 : call.tensor("indices").sym_size(0);
  return {fresh(weight, output), fresh(offsets, {lookups}), fresh(offsets, {bags}),
          fresh(offsets, mode == kMax ? output : Sizes{bags})};
}

// The meta kernels of the next three lay out their results in another way than the real ones.

Results normal(const BoundCall& call) {
  Sizes sizes;
  for_each_tensor(call.arguments(),
                  [&](const at::Tensor& t) { sizes = broadcast(sizes, t.sym_sizes()); });
  return {fresh(call.arguments()[call.arguments()[0].isTensor() ? 0 : 1].toTensor(), sizes)};
}

Results max_unpool(const BoundCall& call) {
  const at::Tensor& self = call.self();
  const Sizes output = call.sizes("output_size");
  TORCH_CHECK(output.size() == 2 && (self.dim() == 3 || self.dim() == 4),
              "max_unpool2d needs 3 or 4 dimensions, and 2 sizes");
  Sizes sizes(self.sym_sizes());
  std::ranges::copy_backward(output, sizes.end());
  return {fresh(self, sizes, std::nullopt, suggested_format(self))};
}

Results eig(const BoundCall& call) {
  const at::Tensor& self = call.self();
  TORCH_CHECK(self.dim() >= 2 && expect(self.sym_size(-1).sym_eq(self.sym_size(-2))),
              "linalg.eig: A must be batches of square matrices");
  const c10::ScalarType dtype = c10::toComplexType(self.scalar_type());
  Sizes strides = dense_strides(self.sym_sizes());
  std::swap(strides.end()[-1], strides.end()[-2]);
  return {fresh(self, self.sym_sizes().slice(0, self.dim() - 1), dtype),
          fresh_strided(self, self.sym_sizes(), strides, dtype)};
}

/// Its meta kernel gives a batch of one where there is no batch.
Results multilabel_loss(const BoundCall& call) {
  constexpr int64_t kNoReduction = 0;
  const at::Tensor& self = call.self();
  const bool per_row = call["reduction"].toInt() == kNoReduction && self.dim() == 2;
  return {fresh(self, per_row ? Sizes{self.sym_size(0)} : Sizes()),
          fresh(self, call.tensor("target").sym_sizes())};
}

Results lstm_layer(const BoundCall& call) {
  const at::Tensor& input = call.self();
  return {fresh(input, {input.sym_size(0), input.sym_size(1), call["hidden_size"].toSymInt()}),
          fresh(input, call.tensor("hx_").sym_sizes()),
          fresh(input, call.tensor("cx_").sym_sizes()), fresh(input, {0}, c10::kByte)};
}

/// Over packed sequences. The states keep their sizes.
Results packed_recurrent(const BoundCall& call) {
  const std::vector<at::Tensor> states = tensors_in(call["hx"]);
  TORCH_CHECK(call.self().dim() == 2 && !states.empty() && states[0].dim() == 3,
              "packed data has 2 dimensions, and a hidden state 3");
  const c10::SymInt width = states[0].sym_size(2) * (call.flag("bidirectional") ? 2 : 1);
  Results results = {fresh(call.self(), {call.self().sym_size(0), width})};
  for (const at::Tensor& state : states) results.emplace_back(fresh(state, state.sym_sizes()));
  return results;
}

Results unpack(const BoundCall& call) {
  const at::Tensor& steps = call.tensor("batch_sizes");
  const int64_t stated = call["total_length"].toInt();
  const c10::SymInt count = Inference::current()->unknown_size();
  Sizes sizes = {stated > 0 ? c10::SymInt(stated) : steps.sym_size(0), count};
  sizes.append(call.self().sym_sizes().begin() + 1, call.self().sym_sizes().end());
  Sizes strides = dense_strides(sizes);
  if (call.flag("batch_first")) {
    std::swap(sizes[0], sizes[1]);
    std::swap(strides[0], strides[1]);
  }
  return {fresh_strided(call.self(), sizes, strides), fresh(steps, {count})};
}

constexpr auto kLayerRules = std::to_array<RuleEntry>({
    {batch_norm, "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit.no_stats"},
    {batch_norm_with_reserve<true>, "_batch_norm_with_update"},
    {batch_norm_with_reserve<false>, "_batch_norm_no_update"},
    {layer_norm, "native_layer_norm"},
    {group_norm, "native_group_norm"},
    {weight_norm, "_weight_norm_interface"},
    {log_sigmoid, "log_sigmoid_forward"},
    {glu, "glu"},
    {pixel_shuffle, "pixel_shuffle pixel_unshuffle"},
    {shuffle, "channel_shuffle"},
    {adaptive_pool, "_adaptive_avg_pool2d _adaptive_avg_pool3d"},
    {max_pool<1>, "max_pool1d"},
    {max_pool<3>, "max_pool3d_with_indices"},
    {pad, "constant_pad_nd reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d"},
    {attention, "_scaled_dot_product_flash_attention_for_cpu"},
    {embedding, "embedding"},
    {embedding_bag, "_embedding_bag _embedding_bag_forward_only"},
    {multilabel_loss, "multilabel_margin_loss_forward"},
    {normal, "normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor"},
    {max_unpool, "max_unpool2d"},
    {eig, "linalg_eig"},
    {lstm_layer, "mkldnn_rnn_layer"},
    {packed_recurrent, "lstm.data gru.data rnn_tanh.data rnn_relu.data"},
    {unpack, "_pad_packed_sequence"},
});

}  // namespace

Sizes pooled_sizes(const BoundCall& call, size_t spatial) {
  Sizes sizes(call.self().sym_sizes());
  TORCH_CHECK(sizes.size() > spatial, "pooling: too few dimensions");
  const auto at = [&](std::string_view name, size_t d) {
    if (call[name].isNone()) return c10::SymInt(1);  // An average has no dilation.
    const Sizes given = call.sizes(call.sizes(name).empty() ? "kernel_size" : name);
    TORCH_CHECK(given.size() == 1 || given.size() == spatial, "pooling: bad length of ", name);
    return given[given.size() == 1 ? 0 : d];
  };
  for (size_t d = 0; d < spatial; ++d) {
    c10::SymInt& size = sizes[sizes.size() - spatial + d];
    const c10::SymInt stride = at("stride", d);
    const c10::SymInt padding = at("padding", d);
    const c10::SymInt slack =
        size + (padding * 2) - (at("dilation", d) * (at("kernel_size", d) - 1)) - 1;
    const c10::SymInt padded = call.flag("ceil_mode") ? slack + stride - 1 : slack;
    TORCH_CHECK(stride > 0 && expect(padded.sym_ge(0)), "pooling: the output would be empty");
    const c10::SymInt windows = padded / stride + 1;
    // No window may start beyond the input.
    size = call.flag("ceil_mode") ? windows.min((size + padding - 1) / stride + 1) : windows;
  }
  return sizes;
}

Rules layer_rules() { return kLayerRules; }

}  // namespace fxx
