#include "fxx/plan/fusion.h"

#include <algorithm>

#include "fxx/shape/tensors.h"

namespace fxx::plan {
namespace {

std::optional<Op> rounding_to(c10::ScalarType dtype) {
  if (!c10::isReducedFloatingType(dtype)) return std::nullopt;
  return dtype == at::kHalf ? Op::ToHalf : Op::ToBFloat16;
}

}  // namespace

const Fusion::Term& Fusion::operand(const Term& term, size_t index, c10::ScalarType dtype) const {
  const Term* found = &terms[term.operands[index]];
  while (found->op == rounding_to(dtype)) found = &terms[found->operands[0]];
  return *found;
}

const Fusion::Term* Fusion::store_into(const at::Tensor& tensor) const {
  const auto found = std::ranges::find_if(terms, [&](const Term& term) {
    return term.op == Op::Store && storage_of(term.tensor) == storage_of(tensor);
  });
  return found != terms.end() ? &*found : nullptr;
}

bool Fusion::sums_into(const at::Tensor& tensor) const {
  return std::ranges::any_of(terms, [&](const Term& term) {
    return term.op == Op::ColumnSum && storage_of(term.tensor) == storage_of(tensor);
  });
}

Dims Fusion::row_sizes() const {
  Dims reduced = sizes;
  if (axis) reduced[*axis] = 1;
  return reduced;
}

void Fusion::append(const Fusion& other) {
  const auto shift = static_cast<int16_t>(terms.size());
  for (Term term : other.terms) {
    for (int16_t& operand : term.operands) operand = static_cast<int16_t>(operand + shift);
    terms.push_back(std::move(term));
  }
  if (other.axis) axis = other.axis;
}

Formula::Formula(Fusion& fusion, Fusion::Term term)
    : Formula(fusion, static_cast<int16_t>(fusion.terms.size())) {
  fusion.terms.push_back(std::move(term));
}

Formula Formula::load(Fusion& fusion, const at::Tensor& tensor, bool per_row) {
  if (const Fusion::Term* store = fusion.store_into(tensor)) return {fusion, store->operands[0]};
  for (size_t i = 0; i < fusion.terms.size(); ++i) {
    const Fusion::Term& term = fusion.terms[i];
    if (term.op == Op::Load && term.per_row == per_row && same_view(term.tensor, tensor))
      return {fusion, static_cast<int16_t>(i)};
  }
  return {fusion, {.op = Op::Load, .per_row = per_row, .tensor = tensor}};
}

Formula Formula::constant(Fusion& fusion, double number) {
  return {fusion, {.op = Op::Constant, .constant = number}};
}

Formula Formula::spread() const {
  return term().per_row ? Formula(*fusion_, {.op = Op::Spread, .operands = {index_}}) : *this;
}

Formula Formula::gather(const at::Tensor& table) const {
  return {*fusion_,
          {.op = Op::Gather,
           .operands = {index_},
           .constant = static_cast<double>(table.size(0)),
           .tensor = table.select(0, 0)}};
}

Formula Formula::rounded(c10::ScalarType dtype) const {
  const std::optional<Op> rounding = rounding_to(dtype);
  return rounding ? (*this)(*rounding) : *this;
}

void Formula::store(const at::Tensor& tensor) const {
  const bool per_row = !tensor.sizes().equals(fusion_->sizes);
  const int16_t value = per_row ? index_ : spread().index_;
  fusion_->terms.push_back(
      {.op = Op::Store, .per_row = per_row, .operands = {value}, .tensor = tensor});
}

void Formula::store_sum(const at::Tensor& tensor, double scale) const {
  const int16_t value = spread().index_;
  fusion_->terms.push_back(
      {.op = Op::ColumnSum, .operands = {value}, .constant = scale, .tensor = tensor});
}

Formula Formula::apply(Op op, std::initializer_list<Formula> operands) const {
  const bool reduces = op >= Op::RowSum;
  const bool on_rows = !reduces && std::ranges::all_of(operands, [](const Formula& operand) {
    return operand.term().per_row || operand.term().op == Op::Constant;
  });
  Fusion::Term result{.op = op, .per_row = reduces || on_rows};
  std::ranges::transform(operands, result.operands.begin(), [&](const Formula& operand) {
    return on_rows ? operand.index_ : operand.spread().index_;
  });
  return {*fusion_, std::move(result)};
}

}  // namespace fxx::plan
