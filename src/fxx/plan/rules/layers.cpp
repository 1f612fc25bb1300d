#include "fxx/plan/rules/layers.h"

#include <ATen/ops/constant_pad_nd.h>

#include <algorithm>

#include "fxx/interpreter/storage.h"
#include "fxx/shape/tensors.h"

namespace fxx::plan {
namespace {

std::optional<Op> activation_of(const Site::Follower& call) {
  if (call.path == "aten.gelu.default")
    return call.args[1].toStringView() == "tanh" ? Op::GeluTanh : Op::Gelu;
  for (const Op op : {Op::Relu, Op::Silu, Op::Sigmoid, Op::Tanh, Op::Hardswish, Op::Hardsigmoid}) {
    if (call.path == c10::str("aten.", info(op).name, ".default")) return op;
  }
  return std::nullopt;
}

int64_t in_whole_panels(int64_t columns) {
  const int64_t width = kernels::best().panel_width;
  return (columns + width - 1) / width * width;
}

at::Tensor packed(const at::Tensor& weight) {
  const at::Tensor matrix = weight.reshape({weight.size(0), -1});
  const int64_t columns = matrix.size(0);
  const int64_t depth = matrix.size(1);
  at::Tensor panels = empty_on_pages({in_whole_panels(columns), depth}, matrix.options());
  kernels::best().pack(matrix.const_data_ptr<float>(), {matrix.stride(1), matrix.stride(0)}, depth,
                       columns, panels.mutable_data_ptr<float>());
  return panels;
}

}  // namespace

bool is_float_layer(const Site& site) {
  const std::vector<at::Tensor> tensors = tensors_in(site.args);
  return std::ranges::all_of(tensors, [](auto& t) { return t.scalar_type() == at::kFloat; }) &&
         std::ranges::none_of(std::span(tensors).subspan(1), Buffers::is_stand_in);
}

Epilogue Epilogue::absorb(Site& site, const Layout& output) {
  Epilogue epilogue;
  std::optional<Site::Follower> next = site.follower();
  if (next && next->path == "aten.add.Tensor" && next->args[2].isScalar() &&
      next->args[2].toScalar().equal(1)) {
    const c10::IValue& other = next->args[next->args[0].isTensor() ? 0 : 1];
    if (other.isTensor() && is_plannable(other.toTensor()) && output.fits(other.toTensor())) {
      epilogue.residual = other.toTensor();
      site.absorb_follower();
      next = site.follower();
    }
  }
  if (next) epilogue.activation = activation_of(*next);
  if (epilogue.activation) site.absorb_follower();
  return epilogue;
}

void emit_layer(Site& site, kernels::Gemm task, const at::Tensor& input, const at::Tensor& weight,
                const at::Tensor& bias, const Epilogue& epilogue, const at::Tensor& output) {
  Buffers& buffers = site.builder.buffers;
  Step step{.node = site.builder.node,
            .reads = {site.builder.read(input)},
            .writes = {buffers.id_of(output)}};
  task.columns = weight.size(0);
  task.input.place = buffers.place_of(input);
  task.output.place = buffers.place_of(output);
  task.weight.place =
      buffers.place_of(site.weights.derived("panels", {weight}, [&] { return packed(weight); }));
  if (bias.defined()) {
    task.bias = buffers.place_of(site.weights.derived("bias", {bias}, [&] {
      return at::constant_pad_nd(bias, {0, in_whole_panels(task.columns) - task.columns});
    }));
  }
  if (epilogue.residual.defined()) {
    step.reads.push_back(site.builder.read(epilogue.residual));
    task.residual = buffers.place_of(epilogue.residual);
  }
  task.activation = epilogue.activation;
  step.task = std::move(task);
  site.builder.emit(std::move(step));
}

}  // namespace fxx::plan
