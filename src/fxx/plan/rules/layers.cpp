#include "fxx/plan/rules/layers.h"

#include <algorithm>

#include "fxx/plan/rules/quantized.h"
#include "fxx/shape/tensors.h"

namespace fxx::plan {
namespace {

bool is_float(const at::Tensor& tensor) {
  return is_kernel_float(tensor.scalar_type()) && is_plannable(tensor);
}

at::Tensor dense(Builder& builder, const at::Tensor& tensor) {
  return builder.conform(tensor, Layout::contiguous(at::kFloat, tensor.sizes()));
}

std::optional<Op> activation_of(const Site::Follower& call) {
  if (call.path == "aten.gelu.default")
    return call.args[1].toStringView() == "tanh" ? Op::GeluTanh : Op::Gelu;
  if (call.path == "aten.hardtanh.default" && call.args[1].toScalar().equal(0) &&
      call.args[2].toScalar().equal(6))
    return Op::Relu6;
  for (const Op op :
       {Op::Relu, Op::Relu6, Op::Silu, Op::Sigmoid, Op::Tanh, Op::Hardswish, Op::Hardsigmoid}) {
    if (call.path == c10::str("aten.", info(op).name, ".default")) return op;
  }
  return std::nullopt;
}

/// The panels of a weight, if it has any. A large one that is held anyway is read where it lies.
at::Tensor find_panels(Weights& weights, const at::Tensor& weight) {
  constexpr int64_t kMostCopied = 1 << 16;
  if (Buffers::is_stand_in(weight) || weight.numel() > kMostCopied)
    return weights.panels_of(weight);
  return weights.derived("panels", {weight}, [&] { return pack(weight); });
}

/// Sets the filter of `task`, and gives the tensor for it.
at::Tensor prepare_filter(Site& site, kernels::Gemm& task, at::Tensor weight) {
  Builder& builder = site.builder;
  const c10::ScalarType dtype = weight.scalar_type();
  const bool in_pairs = dtype == at::kBFloat16 && task.method == kernels::Gemm::Method::BFloat16;
  task.filter = {weight.size(0), weight.size(1), c10::multiply_integers(weight.sizes().slice(2))};
  if (in_pairs) task.filter = {weight.size(0), task.filter.depth(), 1, {}, dtype};
  if (dtype == at::kFloat || in_pairs) {
    if (at::Tensor panels = find_panels(site.weights, weight); panels.defined()) return panels;
  }
  if (in_pairs && weight.dim() > 2) {
    weight = builder.conform(weight, Layout::channels_last(dtype, weight.sizes()))
                 .as_strided({weight.size(0), task.filter.depth()}, {task.filter.depth(), 1});
  } else if (dtype != at::kFloat && weight.dim() > 2) {
    if (!Buffers::is_stand_in(weight))
      return site.weights.derived("float panels", {weight},
                                  [&] { return pack(weight.to(at::kFloat)); });
    weight = dense(builder, weight);
  }
  const bool suits = weight.scalar_type() == at::kFloat
                         ? filter_of(weight).has_value()
                         : weight.stride(0) == 1 || weight.stride(1) == 1;
  if (!suits)
    weight = builder.conform(weight, Layout::contiguous(weight.scalar_type(), weight.sizes()));
  task.filter = *filter_of(weight);  // NOLINT(bugprone-unchecked-optional-access): it suits.
  return weight;
}

}  // namespace

bool is_float_layer(const Site& site) {
  return std::ranges::all_of(tensors_in(site.args), [&](const at::Tensor& tensor) {
    return is_float(tensor) && tensor.scalar_type() == site.recorded.dtype;
  });
}

bool suits_bfloat16_products(const at::Tensor& weight) {
  return weight.scalar_type() == at::kBFloat16 && is_packable(weight);
}

std::optional<ScaleAndShift> ScaleAndShift::of_batch_norm(Builder& builder, const Stack& args) {
  const std::vector<at::Tensor> given = tensors_in(c10::ArrayRef(args).slice(1));
  const auto has = [&](size_t i) { return args[i].isTensor() && args[i].toTensor().defined(); };
  const auto fits = [](const at::Tensor& tensor) { return is_float(tensor) && tensor.dim() == 1; };
  if (args[5].toBool() || !has(3) || !has(4) || !std::ranges::all_of(given, fits))
    return std::nullopt;
  const Layout layout = Layout::contiguous(at::kFloat, given[0].sizes());
  Fusion& fusion = builder.fuse(layout.sizes, std::nullopt, false, given);
  const auto load = [&](size_t i) {
    return Formula::load(fusion, args[i].toTensor(), layout.sizes != fusion.sizes);
  };
  Formula scale = (load(4) + args[7].toDouble())(Op::Rsqrt);
  if (has(1)) scale = scale * load(1);
  ScaleAndShift affine{builder.buffers.add(layout), builder.buffers.add(layout)};
  scale.store(affine.scale);
  ((has(2) ? load(2) : scale.number(0)) - (load(3) * scale)).store(affine.shift);
  return affine;
}

Epilogue Epilogue::absorb(Site& site, const at::Tensor& bias, const Layout& output,
                          int64_t channel_dim, bool takes_residual) {
  Epilogue epilogue{bias.defined() ? dense(site.builder, bias) : bias};
  std::optional<Site::Follower> next = site.follower();
  const auto take = [&] {
    site.absorb_follower();
    next = site.follower();
  };
  if (next && next->path == "aten.batch_norm.default" && next->args[0].isNone() &&
      channel_dim == 1) {
    epilogue.norm =
        ScaleAndShift::of_batch_norm(site.builder, next->args).value_or(ScaleAndShift{});
    if (epilogue.norm.scale.defined()) take();
  }
  if (takes_residual && next && next->path == "aten.add.Tensor" && next->args[2].isScalar() &&
      next->args[2].toScalar().equal(1)) {
    const c10::IValue& other = next->args[next->args[0].isTensor() ? 0 : 1];
    if (other.isTensor() && is_plannable(other.toTensor()) &&
        output.with(site.recorded.dtype).fits(other.toTensor())) {
      epilogue.residual = site.builder.conform(site.builder.widen(other.toTensor()), output);
      take();
    }
  }
  if (next) epilogue.activation = activation_of(*next);
  if (epilogue.activation) site.absorb_follower();
  return epilogue;
}

Epilogue Epilogue::narrow(int64_t first, int64_t count) const {
  const auto part = [&](const at::Tensor& tensor, int64_t dim) {
    return tensor.defined() ? tensor.narrow(dim, first, count) : tensor;
  };
  return {part(bias, 0), {part(norm.scale, 0), part(norm.shift, 0)}, part(residual, 1), activation};
}

kernels::Epilogue Epilogue::read_by(Step& step, Builder& builder) const {
  const auto read = [&](const at::Tensor& tensor) {
    return tensor.defined() ? std::optional(builder.read_by(step, tensor)) : std::nullopt;
  };
  return {read(bias), read(norm.scale), read(norm.shift), read(residual), activation};
}

void emit_layer(Site& site, kernels::Gemm task, const at::Tensor& input, const at::Tensor& weight,
                const Epilogue& epilogue, const at::Tensor& output) {
  Builder& builder = site.builder;
  Step step{.node = builder.node, .writes = {builder.buffers.id_of(output)}};
  const std::optional<Dequantized> quantized = Dequantized::find(builder, weight);
  const at::Tensor filter = prepare_filter(site, task, quantized ? quantized->codes : weight);
  if (quantized)
    task.quantization = quantized->read_by(step, builder, c10::multiply_integers(task.rows));
  task.input_dtype = input.scalar_type();
  task.input.place = builder.read_by(step, input);
  task.weight.place = builder.read_by(step, filter);
  task.epilogue = epilogue.read_by(step, builder);
  task.output.place = builder.buffers.place_of(output);
  step.task = std::move(task);
  builder.emit(std::move(step));
}

}  // namespace fxx::plan
