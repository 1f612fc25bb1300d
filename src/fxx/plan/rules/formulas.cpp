#include "fxx/plan/rules/formulas.h"

#include <algorithm>

#include "fxx/shape/tensors.h"

namespace fxx::plan {
namespace {

std::vector<at::Tensor> proper_tensors(c10::ArrayRef<c10::IValue> args) {
  std::vector<at::Tensor> tensors = tensors_in(args);
  std::erase_if(tensors, is_wrapped_number);
  return tensors;
}

std::vector<at::Tensor> sources(Builder& builder, const Stack& args) {
  std::vector<at::Tensor> tensors = proper_tensors(args);
  for (at::Tensor& tensor : tensors) {
    // Rounding a kernel's result once more takes less time than a step that stores it.
    const Fusion* fusion = builder.formula_of(tensor);
    if (fusion != nullptr && !same_view(fusion->store_into(tensor)->tensor, tensor) &&
        builder.formula_of(builder.widest(tensor)) == nullptr)
      tensor = builder.widest(tensor);
  }
  return tensors;
}

int64_t distinct_elements(const at::Tensor& tensor) {
  int64_t count = 1;
  for (int64_t d = 0; d < tensor.dim(); ++d) count *= tensor.stride(d) != 0 ? tensor.size(d) : 1;
  return count;
}

std::optional<c10::Scalar> number_in(const c10::IValue& value) {
  if (!value.isTensor()) return value.toScalar();
  if (is_wrapped_number(value.toTensor())) return value.toTensor().item();
  return std::nullopt;
}

}  // namespace

Terms::Terms(Site& site, c10::ScalarType dtype, c10::IntArrayRef sizes, std::optional<int64_t> axis)
    : dtype(dtype),
      site_(site),
      args_(site.args),
      inputs_(sources(site.builder, site.args)),
      fusion_(site.builder.fuse(sizes, axis, dtype == at::kDouble, inputs_)),
      per_row_(!sizes.equals(fusion_.sizes)) {}

bool Terms::cover(c10::ScalarType dtype, const Stack& args) {
  if (!c10::isReducedFloatingType(dtype)) return c10::isFloatingType(dtype);
  return std::ranges::all_of(proper_tensors(args), [&](const at::Tensor& tensor) {
    return tensor.scalar_type() == dtype || tensor.scalar_type() == at::kBool;
  });
}

bool Terms::has(size_t index) const {
  return index < args_.size() && !args_[index].isNone() &&
         (!args_[index].isTensor() || args_[index].toTensor().defined());
}

Formula Terms::unrounded(size_t index) const {
  if (const auto number = number_in(args_[index])) return constant(number->toDouble());
  const at::Tensor& source = inputs_[proper_tensors(c10::ArrayRef(args_).slice(0, index)).size()];
  const Formula value = Formula::load(fusion_, source, per_row_);
  const c10::ScalarType given = args_[index].toTensor().scalar_type();
  return source.scalar_type() == given ? value : value.rounded(given);
}

Formula Terms::operator[](size_t index) const {
  const std::optional<c10::Scalar> number = number_in(args_[index]);
  if (!number || !c10::isReducedFloatingType(dtype)) return unrounded(index);
  const auto value = static_cast<float>(number->toDouble());
  return constant(dtype == at::kHalf ? float{c10::Half(value)} : float{c10::BFloat16(value)});
}

at::Tensor Terms::result(Formula value, c10::IntArrayRef sizes) const {
  const c10::ScalarType stored = site_.recorded.dtype;
  value = value.rounded(stored);
  // What is only broadcast says nothing about the order of the dimensions.
  const auto model = std::ranges::max_element(inputs_, {}, [&](const at::Tensor& input) {
    return std::pair(input.dim() == std::ssize(sizes) ? distinct_elements(input) : 0,
                     Buffers::is_stand_in(input));
  });
  const bool has_model = model->dim() == std::ssize(sizes) &&
                         distinct_elements(*model) >= c10::multiply_integers(sizes);
  const c10::IntArrayRef strides =
      has_model ? model->strides() : c10::IntArrayRef(site_.recorded.strides);
  at::Tensor tensor = site_.builder.buffers.add(strides.size() == sizes.size()
                                                    ? Layout::dense(stored, sizes, strides)
                                                    : Layout::contiguous(stored, sizes));
  value.store(tensor);
  return tensor;
}

}  // namespace fxx::plan
