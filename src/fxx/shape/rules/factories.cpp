// Operators that make or copy a tensor, and whose options say what it is like.
#include <c10/core/DefaultDtype.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <cmath>

#include "fxx/ir/refusal.h"
#include "fxx/shape/rule.h"

namespace fxx {
namespace {

/// Fills in the index that a real tensor would get.
c10::Device complete(c10::Device device) {
  if (device.is_cpu() || device.is_meta()) return device.type();
  return device.has_index() ? device : c10::impl::getDeviceGuardImpl(device.type())->getDevice();
}

/// The call's options override `dtype` and the device of its first argument, if that is a tensor.
Results build(const BoundCall& call, Sizes sizes, Sizes strides, c10::ScalarType dtype) {
  const c10::Layout layout = call.get<c10::Layout>("layout").value_or(c10::kStrided);
  if (layout == c10::kJagged) refuse(Reason::UnsupportedTensor, "a nested result");
  if (layout != c10::kStrided) strides.assign(sizes.size(), 0);
  for (const c10::SymInt& size : sizes) {
    TORCH_CHECK(expect(size.sym_ge(0)), "Trying to create tensor with negative dimension ", size);
  }
  const c10::Device inherited =
      call.arguments().front().isTensor() ? call.self().device() : c10::Device(c10::kCPU);
  return {make_fake({std::move(sizes),
                     std::move(strides),
                     0,
                     call.get<c10::ScalarType>("dtype").value_or(dtype),
                     complete(call.get<c10::Device>("device").value_or(inherited)),
                     false,
                     {layout}})};
}

Results build_sized(const BoundCall& call, c10::ScalarType dtype) {
  const Sizes sizes = call.sizes("size");
  const auto format =
      call.get<c10::MemoryFormat>("memory_format").value_or(c10::MemoryFormat::Contiguous);
  Sizes strides = call["stride"].isNone() ? dense_strides(sizes, format) : call.sizes("stride");
  return build(call, sizes, std::move(strides), dtype);
}

Results sized(const BoundCall& call) {
  return build_sized(call, c10::get_default_dtype_as_scalartype());
}

Results sized_like_self(const BoundCall& call) {
  return build_sized(call, call.self().scalar_type());
}

Results full(const BoundCall& call) {
  const c10::Scalar value = call["fill_value"].toScalar();
  if (value.isBoolean()) return build_sized(call, c10::kBool);
  if (value.isIntegral(/*includeBool=*/false)) return build_sized(call, c10::kLong);
  if (value.isComplex()) return build_sized(call, c10::get_default_complex_dtype().toScalarType());
  return sized(call);
}

Results like(const BoundCall& call) {
  const auto format =
      call.get<c10::MemoryFormat>("memory_format").value_or(c10::MemoryFormat::Preserve);
  const at::Tensor& self = call.self();
  return build(call, Sizes(self.sym_sizes()), copy_strides(self, format), self.scalar_type());
}

Results arange(const BoundCall& call) {
  const c10::Scalar start = call.get<c10::Scalar>("start").value_or(0);
  const c10::Scalar end = call["end"].toScalar();
  const c10::Scalar step = call.get<c10::Scalar>("step").value_or(1);
  const bool whole = start.isIntegral(true) && end.isIntegral(true) && step.isIntegral(true);
  c10::SymInt length;
  if (step.isSymbolic() || (!whole && (start.isSymbolic() || end.isSymbolic()))) {
    length = Inference::current()->unknown_size();
  } else {
    TORCH_CHECK(step.toDouble() != 0, "step must be nonzero");
    if (whole) {
      const int64_t sign = step.toLong() > 0 ? 1 : -1;
      const c10::SymInt span = (end.toSymInt() - start.toSymInt()) * sign;
      TORCH_CHECK(expect(span.sym_ge(0)),
                  "upper bound and lower bound inconsistent with step sign");
      length = (span + ((step.toLong() * sign) - 1)) / (step.toLong() * sign);
    } else if (call.get<c10::ScalarType>("dtype") == c10::kLong) {
      // How fractional bounds are rounded for an integer result differs between torch versions.
      const Stack bounds = {start, end, step, c10::kLong, {}, {}, {}};
      length = run_meta_kernel(Operator::named("aten::arange.start_step").handle(), bounds)
                   .front()
                   .toTensor()
                   .size(0);
    } else {
      const double steps = std::ceil((end.toDouble() - start.toDouble()) / step.toDouble());
      TORCH_CHECK(steps >= 0 && steps < 0x1p63, "arange: the bounds do not fit the step");
      length = static_cast<int64_t>(steps);
    }
  }
  return build(call, {length}, {1}, whole ? c10::kLong : c10::get_default_dtype_as_scalartype());
}

Results linspace(const BoundCall& call) {
  const bool complex = call["start"].isComplexDouble() || call["end"].isComplexDouble();
  const caffe2::TypeMeta dtype =
      complex ? c10::get_default_complex_dtype() : c10::get_default_dtype();
  return build(call, call.sizes("steps"), {1}, dtype.toScalarType());
}

Results eye(const BoundCall& call) {
  const c10::SymInt rows = call["n"].toSymInt();
  const Sizes sizes = {rows, call.get<c10::SymInt>("m").value_or(rows)};
  return build(call, sizes, dense_strides(sizes), c10::get_default_dtype_as_scalartype());
}

Results repeat(const BoundCall& call) {
  const at::Tensor& self = call.self();
  Sizes sizes = call.sizes("repeats");
  TORCH_CHECK(std::ssize(sizes) >= self.dim(),
              "Number of dimensions of repeat dims can not be smaller than number of dimensions "
              "of tensor");
  for (int64_t back = 1; back <= self.dim(); ++back) sizes.end()[-back] *= self.sym_size(-back);
  return build(call, sizes, dense_strides(sizes), self.scalar_type());
}

constexpr auto kFactoryRules = std::to_array<RuleEntry>({
    {sized, "empty.memory_format empty_strided zeros ones rand randn scalar_tensor"},
    {sized_like_self, "new_empty new_empty_strided new_zeros new_ones new_full"},
    {full, "full"},
    {like,
     "empty_like zeros_like ones_like full_like rand_like randn_like clone _to_copy flip "
     "rrelu_with_noise"},
    {arange, "arange arange.start arange.start_step"},
    {linspace, "linspace logspace"},
    {eye, "eye eye.m"},
    {repeat, "repeat"},
});

}  // namespace

Rules factory_rules() { return kFactoryRules; }

}  // namespace fxx
