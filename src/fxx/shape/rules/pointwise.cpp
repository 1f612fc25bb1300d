// Elementwise operators, in place or not.
//
// Hundreds of them differ in how they promote dtypes. Rather than keep a table that could drift
// from PyTorch, each new combination is tried once on the CPU with tensors that hold no elements.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/ones.h>
#include <c10/core/DefaultDtype.h>

#include <array>
#include <map>

#include "fxx/ir/target.h"
#include "fxx/shape/rule.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

using Dtypes = c10::SmallVector<c10::ScalarType, 2>;

/// Everything about the arguments that the result's dtype can depend on.
std::string promotion_key(const BoundCall& call) {
  std::string key(1, static_cast<char>(c10::get_default_dtype_as_scalartype()));
  for (const c10::IValue& value : call.arguments()) {
    if (value.isTensor() && value.toTensor().defined()) {
      const at::Tensor& tensor = value.toTensor();
      key += tensor.dim() > 0 ? 't' : (is_wrapped_number(tensor) ? 'w' : 'z');
      key += static_cast<char>(tensor.scalar_type());
    } else if (value.isScalar()) {
      key += {'s', static_cast<char>(value.toScalar().type())};
    } else {
      key += value.isString() ? value.toStringView() : "-";
    }
  }
  return key;
}

c10::IValue sample_of(const c10::IValue& value) {
  if (value.isSymInt()) return 1;
  if (value.isSymFloat()) return 1.0;
  if (value.isSymBool()) return true;
  return map_tensors(value, [](const at::Tensor& tensor) {
    const c10::DimVector sizes(tensor.dim() > 0 ? 1 : 0, 0);
    at::Tensor sample = at::ones(sizes, at::TensorOptions(c10::kCPU).dtype(tensor.dtype()));
    if (is_wrapped_number(tensor)) sample.unsafeGetTensorImpl()->set_wrapped_number(true);
    return sample;
  });
}

Dtypes try_on_samples(const c10::OperatorHandle& op, const BoundCall& call) {
  // No mode or transform of the caller's should see this call.
  const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set,
                                               c10::default_excluded_set);
  Stack stack;
  for (const c10::IValue& value : call.arguments()) stack.push_back(sample_of(value));
  op.callBoxed(stack);
  Dtypes dtypes;
  for (const c10::IValue& result : stack) dtypes.push_back(result.toTensor().scalar_type());
  return dtypes;
}

const Dtypes& result_dtypes(const BoundCall& call) {
  // ATen's schemas never move, so their addresses identify them.
  thread_local std::map<std::pair<const void*, std::string>, Dtypes> tried;
  Dtypes& dtypes = tried[{&call.schema(), promotion_key(call)}];
  if (dtypes.empty()) {
    const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(
        call.schema().name().c_str(), call.schema().overload_name().c_str());
    dtypes = try_on_samples(op, call);
  }
  return dtypes;
}

struct Operands {
  explicit Operands(const BoundCall& call) {
    for_each_tensor(call.arguments(), [&](const at::Tensor& tensor) {
      sizes = tensors.empty() ? Sizes(tensor.sym_sizes()) : broadcast(sizes, tensor.sym_sizes());
      tensors.push_back(tensor);
    });
  }

  /// A single number on the CPU may join tensors on any device.
  c10::Device device() const {
    std::optional<c10::Device> common;
    for (const at::Tensor& tensor : tensors) {
      if (tensor.is_cpu() && tensor.dim() == 0) continue;
      TORCH_CHECK(common.value_or(tensor.device()) == tensor.device(),
                  "Expected all tensors to be on the same device, but found at least two devices, ",
                  common.value_or(tensor.device()), " and ", tensor.device(), "!");
      common = tensor.device();
    }
    return common.value_or(c10::kCPU);
  }

  c10::SmallVector<at::Tensor, 3> tensors;
  Sizes sizes;
};

Results make_results(const BoundCall& call, const Operands& operands, const Sizes& strides) {
  Results results;
  for (const c10::ScalarType dtype : result_dtypes(call)) {
    results.emplace_back(make_fake({operands.sizes, strides, 0, dtype, operands.device()}));
  }
  return results;
}

Results contiguous_pointwise(const BoundCall& call) {
  const Operands operands(call);
  return make_results(call, operands, dense_strides(operands.sizes));
}

/// `rsub(a, b)` is `sub(b, a)`, and the first operand has the most say in the layout.
Results reversed_pointwise(const BoundCall& call) {
  Operands operands(call);
  std::ranges::reverse(operands.tensors);
  return make_results(call, operands, elementwise_strides(operands.sizes, operands.tensors));
}

/// `ldexp(a, b)` is `a * 2**b`, and that power is contiguous.
Results ldexp(const BoundCall& call) {
  Operands operands(call);
  operands.tensors.back() = fresh(operands.tensors.back(), operands.tensors.back().sym_sizes());
  return make_results(call, operands, elementwise_strides(operands.sizes, operands.tensors));
}

/// For a call whose arguments are numbers or tensors, and whose answer only the data decides.
Results unknown_truth(const BoundCall& /*call*/) {
  return {Inference::current()->unknown_number(NumberKind::Bool)};
}

Results nothing(const BoundCall& /*call*/) { return {}; }

constexpr auto kPointwiseRules = std::to_array<RuleEntry>({
    // PyTorch does not tag these as pointwise.
    {pointwise_rule,
     "hardswish floor_divide floor_divide.Scalar _prelu_kernel complex polar hardsigmoid gelu elu "
     "leaky_relu softplus hardtanh hardshrink softshrink threshold mish silu celu"},
    {contiguous_pointwise, "masked_fill.Scalar pow.Scalar"},
    {reversed_pointwise, "rsub.Tensor"},
    {ldexp, "ldexp.Tensor"},
    {unknown_truth, "equal allclose"},
    {in_place_rule, "copy_"},
    {nothing, "_assert_tensor_metadata"},
});

}  // namespace

Results pointwise_rule(const BoundCall& call) {
  const Operands operands(call);
  return make_results(call, operands, elementwise_strides(operands.sizes, operands.tensors));
}

Results in_place_rule(const BoundCall& call) { return {call.self()}; }

Rules pointwise_rules() { return kPointwiseRules; }

}  // namespace fxx
