// Operators that work along dimensions: reductions, scans, softmax and sorting.
#include <ATen/WrapDimUtilsMulti.h>

#include <array>

#include "fxx/shape/rule.h"

namespace fxx {
namespace {

/// How the dtype of one result follows from the input's, unless the call names one.
enum class Gives : uint8_t { Same, Widened, Real, Floating, Truth, Index };

c10::ScalarType dtype_of(Gives gives, const BoundCall& call) {
  const std::optional<c10::ScalarType> asked = call.get<c10::ScalarType>("dtype");
  const c10::ScalarType input = asked.value_or(call.self().scalar_type());
  const bool integral = c10::isIntegralType(input, /*includeBool=*/true);
  switch (gives) {
    case Gives::Same: return input;
    case Gives::Widened: return integral && !asked ? c10::kLong : input;
    case Gives::Truth: return input == c10::kByte ? input : c10::kBool;
    case Gives::Index: return c10::kLong;
    case Gives::Real:
    case Gives::Floating: break;
  }
  TORCH_CHECK(!integral, call.schema().name(), " needs a floating point or complex input, but got ",
              input);
  return gives == Gives::Real ? c10::toRealValueType(input) : input;
}

Sizes reduced_sizes(const BoundCall& call) {
  const at::Tensor& self = call.self();
  const c10::IValue& dim = call["dim"];
  std::bitset<at::dim_bitset_size> reduced;
  if (dim.isInt()) {
    reduced.set(call.dim("dim"));
  } else if (dim.isList() &&
             (!dim.toListRef().empty() || call.schema().overload_name() == "dims")) {
    // An empty list means every dimension, except to `any` and `all`.
    reduced = at::dim_list_to_bitset(dim.toDimVector(), self.dim());
  } else {
    reduced.set();
  }
  Sizes sizes;
  for (int64_t d = 0; d < self.dim(); ++d) {
    if (!reduced.test(d)) {
      sizes.push_back(self.sym_size(d));
    } else if (call.flag("keepdim")) {
      sizes.emplace_back(1);
    }
  }
  return sizes;
}

template <Gives... kResults>
Results reduce(const BoundCall& call) {
  const Sizes sizes = reduced_sizes(call);
  return {fresh(call.self(), sizes, dtype_of(kResults, call))...};
}

template <Gives... kResults>
Results scan(const BoundCall& call) {
  call.dim("dim");  // Checks its range.
  return {fresh(call.self(), call.self().sym_sizes(), dtype_of(kResults, call))...};
}

Results softmax(const BoundCall& call) {
  call.dim("dim");
  const c10::ScalarType dtype =
      call.flag("half_to_float") ? c10::kFloat : dtype_of(Gives::Floating, call);
  return {fresh(call.self(), call.self().sym_sizes(), dtype)};
}

Results sort(const BoundCall& call) {
  const at::Tensor& self = call.self();
  const Sizes strides = copy_strides(self, c10::MemoryFormat::Preserve);
  return {fresh_strided(self, self.sym_sizes(), strides),
          fresh_strided(self, self.sym_sizes(), strides, c10::kLong)};
}

Results topk(const BoundCall& call) {
  const at::Tensor& self = call.self();
  Sizes sizes(self.sym_sizes());
  if (!sizes.empty()) {
    const c10::SymInt k = call["k"].toSymInt();
    c10::SymInt& size = sizes[call.dim("dim")];
    TORCH_CHECK(expect(k.sym_ge(0)) && expect(k.sym_le(size)), "selected index k out of range");
    size = k;
  }
  return {fresh(self, sizes), fresh(self, sizes, c10::kLong)};
}

Results histogram(const BoundCall& call) { return {fresh(call.self(), call.sizes("bins"))}; }

using enum Gives;

constexpr auto kReductionRules = std::to_array<RuleEntry>({
    {reduce<Widened>, "sum sum.dim_IntList nansum prod prod.dim_int"},
    {reduce<Floating>, "mean mean.dim"},
    {reduce<Same>, "amax amin max min median"},
    {reduce<Real>, "var.correction std.correction linalg_vector_norm"},
    {reduce<Truth>, "any any.dim any.dims all all.dim all.dims"},
    {reduce<Index>, "argmax argmin count_nonzero.dim_IntList"},
    {reduce<Same, Index>, "max.dim min.dim median.dim kthvalue mode"},
    {reduce<Same, Same>, "aminmax"},
    {reduce<Real, Same>, "var_mean.correction std_mean.correction"},
    {scan<Widened>, "cumsum cumprod"},
    {scan<Floating>, "_logcumsumexp"},
    {scan<Same, Index>, "cummax cummin"},
    {softmax, "_softmax _log_softmax"},
    {sort, "sort sort.stable"},
    {topk, "topk"},
    {histogram, "histc"},
});

}  // namespace

Rules reduction_rules() { return kReductionRules; }

}  // namespace fxx
