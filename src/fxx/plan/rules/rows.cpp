// Reductions along one dimension, and the normalizations that are made of them.
#include <c10/core/WrapDimMinimal.h>

#include "fxx/plan/rules/formulas.h"

namespace fxx::plan {
namespace {

constexpr int64_t kLongestRow = 1 << 16;

using WriteRow = std::function<Formula(const Terms&, double length)>;

/// `axis` is a dimension or a list of them, of which only a single one is covered.
at::Tensor along(Site& site, const c10::IValue& axis, bool reduces, const WriteRow& write) {
  constexpr int64_t kWorthGathering = 1 << 12;
  const at::Tensor input = site.tensor(0);
  const c10::ScalarType dtype = site.recorded.dtype;
  const Dims dims = axis.isInt() ? Dims{axis.toInt()} : axis.isNone() ? Dims() : axis.toDimVector();
  if (dims.size() != 1 || input.dim() == 0 || !Terms::cover(dtype, site.args)) return {};
  const int64_t dim = c10::maybe_wrap_dim(dims[0], input.dim());
  const int64_t length = input.size(dim);
  if (length == 1 || length > kLongestRow) return {};
  if (input.stride(dim) != 1 && input.numel() > kWorthGathering) return {};

  const Terms terms(site, dtype, input.sizes(), dim);
  Dims sizes(input.sizes());
  if (reduces) sizes[dim] = 1;
  const at::Tensor result = terms.result(write(terms, static_cast<double>(length)), sizes);
  return site.recorded.sizes.size() < sizes.size() ? result.squeeze(dim) : result;
}

/// A sum or a mean over all dimensions but one, along which the elements lie side by side.
at::Tensor over_rows(Site& site, bool is_mean) {
  constexpr int64_t kLeastColumns = 8;
  const at::Tensor input = site.tensor(0);
  const c10::ScalarType dtype = site.recorded.dtype;
  if (site.args[1].isNone() || dtype == at::kDouble || !Terms::cover(dtype, site.args) ||
      input.scalar_type() != dtype)
    return {};
  Dims sizes(input.sizes());
  for (const int64_t dim : site.args[1].toDimVector()) {
    if (!sizes.empty()) sizes[c10::maybe_wrap_dim(dim, input.dim())] = 1;
  }
  const int64_t columns = c10::multiply_integers(site.recorded.sizes);
  const int64_t axis = std::ranges::find(sizes, columns) - sizes.begin();
  if (columns < kLeastColumns || columns > kLongestRow || axis == input.dim() ||
      input.stride(axis) != 1)
    return {};

  const Terms terms(site, dtype, input.sizes(), axis);
  const at::Tensor sums =
      site.builder.buffers.add(Layout::contiguous(at::kFloat, site.recorded.sizes));
  terms[0].store_sum(
      sums.view(sizes),
      is_mean ? static_cast<double>(columns) / static_cast<double>(input.numel()) : 1);
  return site.builder.narrow(sums, dtype);
}

/// `op` is `RowSum` or `RowMean`.
Rule total(Op op) {
  return [op](Site& site) {
    const at::Tensor sums = over_rows(site, op == Op::RowMean);
    return sums.defined()
               ? sums
               : along(site, site.args[1], true, [op](const Terms& x, double) { return x[0](op); });
  };
}

Rule over_argument(bool reduces, WriteRow write) {
  return [=, write = std::move(write)](Site& site) {
    return along(site, site.args[1], reduces, write);
  };
}

/// Its second argument is the sizes of the last dimensions.
Rule over_last(WriteRow write) {
  return [write = std::move(write)](Site& site) {
    return site.args[1].toListRef().size() == 1 ? along(site, -1, false, write) : at::Tensor();
  };
}

/// With `safe`, a row of nothing but minus infinity gives zeros.
Formula softmax(const Formula& x, bool safe) {
  const Formula top = x(Op::RowMax);
  if (!safe) {
    const Formula weights = (x - top)(Op::Exp);
    return weights * (x.number(1) / weights(Op::RowSum));
  }
  const Formula is_void = top(Op::Eq, -std::numeric_limits<double>::infinity());
  const Formula weights = (x - is_void(Op::Where, 0., top))(Op::Exp);
  return weights * is_void(Op::Where, 0., x.number(1) / weights(Op::RowSum));
}

Formula log_softmax(const Terms& x, double /*length*/) {
  const Formula shifted = x[0] - x[0](Op::RowMax);
  return shifted - shifted(Op::Exp)(Op::RowSum)(Op::Log);
}

Formula over_root_mean_square(const Formula& x, double length, double epsilon) {
  return x * ((x * x)(Op::RowSum) / length + epsilon)(Op::Rsqrt);
}

Formula layer_norm(const Terms& x, double length) {
  const Formula y = over_root_mean_square(x[0] - x[0](Op::RowMean), length, x.number(4));
  if (x.has(2) && x.has(3)) return y(Op::MultiplyAdd, x[2], x[3]);
  return x.has(2) ? y * x[2] : x.has(3) ? y + x[3] : y;
}

Formula rms_norm(const Terms& x, double length) {
  const double usual = x.dtype == at::kDouble ? std::numeric_limits<double>::epsilon()
                                              : std::numeric_limits<float>::epsilon();
  const Formula y = over_root_mean_square(x[0], length, x.has(3) ? x.number(3) : usual);
  return x.has(2) ? y * x[2] : y;
}

}  // namespace

void add_row_rules(Rules& rules) {
  rules.add({"sum.dim_IntList"}, total(Op::RowSum));
  rules.add({"mean.dim"}, total(Op::RowMean));
  rules.add({"amax"}, over_argument(true, [](const Terms& x, double) { return x[0](Op::RowMax); }));
  rules.add({"softmax.int", "_softmax"},
            over_argument(false, [](const Terms& x, double) { return softmax(x[0], false); }));
  rules.add({"_safe_softmax"},
            over_argument(false, [](const Terms& x, double) { return softmax(x[0], true); }));
  rules.add({"log_softmax.int", "_log_softmax"}, over_argument(false, log_softmax));
  rules.add({"layer_norm"}, over_last(layer_norm));
  rules.add({"rms_norm"}, over_last(rms_norm));
}

}  // namespace fxx::plan
