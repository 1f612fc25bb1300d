#include "fxx/record/operator_facts.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>

#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

bool gives_only_tensors(const c10::FunctionSchema& schema) {
  return std::ranges::all_of(schema.returns(), [](const c10::Argument& result) {
    const c10::TypePtr& type = result.type();
    const auto inner = type->containedTypes();
    return (inner.size() == 1 ? inner[0] : type)->kind() == c10::TypeKind::TensorType;
  });
}

/// As `x[mask] = 0` does. With two masks, their counts would have to agree.
bool fills_by_mask(c10::ArrayRef<c10::IValue> arguments) {
  const c10::ArrayRef<c10::IValue> indices = arguments[1].toListRef();
  return indices.size() == 1 && indices[0].isTensor() &&
         indices[0].toTensor().scalar_type() == at::kBool && arguments[2].toTensor().dim() == 0;
}

}  // namespace

OperatorFacts::OperatorFacts(const Operator& of) : op(&of) {
  const c10::OperatorHandle& handle = op->handle();
  const c10::FunctionSchema& schema = op->schema();
  const std::string_view path = op->path();
  const auto has = [&](Trait trait) { return has_trait(of, trait); };
  is_aten = path.starts_with("aten.");
  is_ignored = path.starts_with("profiler.");
  is_literal = path == "aten.lift_fresh.default";
  ignores_sizes = has(Trait::AsksType);
  is_query = ignores_sizes || has(Trait::AsksSize);
  counts_by_size = !has(Trait::FixedCount) && !path.starts_with("aten._foreach_") &&
                   schema.returns().size() == 1 &&
                   schema.returns()[0].type()->kind() == c10::TypeKind::ListType;
  ranks_by_size = has(Trait::RankedBySize);
  reads_data = !is_query && !gives_only_tensors(schema);
  is_random = handle.hasTag(at::Tag::nondeterministic_seeded);
  communicates = path.substr(0, path.find('.')).find("c10d") != std::string_view::npos;
  is_unset = has(Trait::GivesUnset);
  changes_shape = handle.hasTag(at::Tag::inplace_view) || path == "aten.requires_grad_.default";
  indexes_ = path.starts_with("aten.index.");
  sized_by_data_ = handle.hasTag(at::Tag::dynamic_output_shape) || has(Trait::SizedByData);
  may_write_ = schema.is_mutable() || has(Trait::UpdatesStatistics);
  const bool is_view =
      !may_write_ && !schema.returns().empty() && schema.returns()[0].alias_info() != nullptr;
  infallible_ = is_aten && !sized_by_data_ &&
                (is_view || changes_shape || handle.hasTag(at::Tag::pointwise) ||
                 handle.hasTag(at::Tag::reduction) || has(Trait::Infallible));
}

bool OperatorFacts::is_sized_by_data(c10::ArrayRef<c10::IValue> arguments) const {
  static const Operator& one_hot = Operator::named("aten::one_hot");
  if (op == &one_hot) return arguments[1].toInt() < 0;
  if (indexes_) {
    return any_tensor_in(arguments.slice(1, 1), [](const at::Tensor& index) {
      return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
    });
  }
  const std::optional<int> size =
      sized_by_data_ ? op->schema().argumentIndexWithName("output_size") : std::nullopt;
  return sized_by_data_ && (!size || arguments[*size].isNone());
}

bool OperatorFacts::is_sized_by(size_t position) const {
  c10::TypePtr type = op->schema().arguments()[position].type();
  while (type->containedTypes().size() == 1) type = type->containedType(0);
  const bool scales = op->schema().arguments()[position].name() == "scale_factors";
  return has_trait(*op, Trait::SizedByScalars) || scales ||
         (type->kind() == c10::TypeKind::IntType && !has_trait(*op, Trait::IndexesByNumber));
}

c10::ArrayRef<c10::IValue> OperatorFacts::sizing_arguments(
    c10::ArrayRef<c10::IValue> arguments) const {
  static const Operator& masked_scatter = Operator::named("aten::masked_scatter");
  if (op == &masked_scatter) return arguments.slice(0, 2);
  const c10::FunctionSchema& schema = op->schema();
  const bool gives_first =
      is_aten && schema.name().ends_with('_') && schema.is_mutable() && !changes_shape;
  return gives_first || (!schema.is_mutable() && has_trait(*op, Trait::SizedAsFirst))
             ? arguments.slice(0, 1)
             : arguments;
}

bool OperatorFacts::may_copy(c10::ArrayRef<c10::IValue> arguments) const {
  const std::optional<int> format = op->schema().argumentIndexWithName("memory_format");
  const bool converts = !op->schema().returns().empty() &&
                        op->schema().returns()[0].alias_info() != nullptr && format &&
                        !arguments[*format].isNone();
  // Many operators give an empty tensor back as it is.
  return has_trait(*op, Trait::ViewsOrCopies) || converts || arguments[0].toTensor().numel() == 0;
}

bool OperatorFacts::may_fail(c10::ArrayRef<c10::IValue> arguments) const {
  static const Operator& index_put = Operator::named("aten::index_put_");
  if (op == &index_put) return !fills_by_mask(arguments);
  return !infallible_ || (has_trait(*op, Trait::Divides) &&
                          !any_tensor_in(arguments, &at::Tensor::is_floating_point));
}

Positions OperatorFacts::written(c10::ArrayRef<c10::IValue> arguments) const {
  return may_write_ ? written_arguments(*op, arguments) : Positions();
}

}  // namespace fxx
