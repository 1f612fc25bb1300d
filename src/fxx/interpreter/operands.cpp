#include "fxx/interpreter/operands.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/function_schema.h>
#include <c10/util/overloaded.h>

#include <algorithm>

#include "fxx/record/recorder.h"

namespace fxx {
namespace {

c10::IValue wrapped(const c10::IValue& number) {
  const c10::Scalar scalar = number.toScalar();
  Recorder* recorder = scalar.isSymbolic() ? Recorder::listening() : nullptr;
  return recorder != nullptr ? recorder->wrap(scalar) : at::native::wrapped_scalar_tensor(scalar);
}

c10::TypePtr without_optional(const c10::TypePtr& type) {
  const auto* optional = type->castRaw<c10::OptionalType>();
  return optional != nullptr ? optional->getElementType() : type;
}

Operand plan_operand(const Argument& argument, const c10::TypePtr& declared);

Operand plan_sequence(const Sequence& sequence, const c10::TypePtr& type) {
  const auto* list = type->castRaw<c10::ListType>();
  const bool is_list = list != nullptr || sequence.kind == Sequence::Kind::List;
  Operand operand{.kind = is_list ? Operand::Kind::List : Operand::Kind::Tuple,
                  .item_type = list != nullptr ? list->getElementType() : c10::AnyType::get()};
  for (const Argument& item : sequence.items) {
    operand.items.push_back(plan_operand(item, operand.item_type));
  }
  const auto is_constant = [](const Operand& item) { return item.kind == Operand::Kind::Constant; };
  if (!std::ranges::all_of(operand.items, is_constant)) return operand;
  Stack no_slots;
  return {.constant = operand.load(no_slots)};
}

Operand plan_operand(const Argument& argument, const c10::TypePtr& declared) {
  const c10::TypePtr type = without_optional(declared);
  const bool takes_tensor = type->kind() == c10::TypeKind::TensorType;
  return argument.visit(c10::overloaded(
      [&](const c10::IValue& value) -> Operand {
        if (value.isNone() && declared->kind() == c10::TypeKind::TensorType) {
          return {.constant = at::Tensor()};
        }
        const bool is_number = value.isScalar() || value.isUnsigned();
        return {.constant = takes_tensor && is_number ? wrapped(value) : value};
      },
      [&](Node* node) -> Operand {
        return {.kind = Operand::Kind::Copy,
                .wrap_number = takes_tensor && node->value.number() != nullptr,
                .slot = node->id()};
      },
      [&](const Sequence& sequence) { return plan_sequence(sequence, type); },
      [](auto enumeration) -> Operand { return {.constant = enumeration}; }));
}

bool fits_type(const Operand& operand, const c10::TypePtr& type) {
  if (operand.kind == Operand::Kind::Tuple) return false;
  if (operand.kind != Operand::Kind::Constant)
    return std::ranges::all_of(
        operand.items, [&](const Operand& item) { return fits_type(item, operand.item_type); });
  const c10::IValue& value = operand.constant;
  const auto* list = without_optional(type)->castRaw<c10::ListType>();
  if (list != nullptr && value.isList()) {
    return std::ranges::all_of(value.toListRef(), [&](const c10::IValue& item) {
      return fits_type({.constant = item}, list->getElementType());
    });
  }
  return value.isTensor()
             ? without_optional(type)->kind() == c10::TypeKind::TensorType
             : !value.isPyObject() && !value.isCapsule() && value.type()->isSubtypeOf(*type);
}

}  // namespace

bool fits_schema(const Node& node) {
  const Operator* op = operator_of(node);
  // A number that an edit has added does not say that it is one, and so would not be wrapped.
  const auto is_untyped_number = [](const Use& use) {
    const Operator* source = operator_of(*use.value);
    const bool gives_number =
        source != nullptr
            ? !source->schema().returns().empty() &&
                  source->schema().returns()[0].type()->isSubtypeOf(*c10::NumberType::get())
            : builtin_of(*use.value).value_or(Builtin::GetItem) != Builtin::GetItem;
    return gives_number && use.value->value.number() == nullptr;
  };
  if (op == nullptr || std::ranges::any_of(node.inputs(), is_untyped_number)) return false;
  try {
    return std::ranges::equal(plan_operands(node), op->schema().arguments(),
                              [](const Operand& operand, const c10::Argument& formal) {
                                return fits_type(operand, formal.type());
                              });
  } catch (const c10::Error&) {
    return false;
  }
}

c10::IValue Operand::load_slowly(Stack& slots) const {
  if (wrap_number) return wrapped(slots[slot]);
  Stack values = load_each(items, slots);
  if (kind == Kind::Tuple) return c10::ivalue::Tuple::create(std::move(values));
  // Sizes are symbolic when this graph runs as part of a program that is being recorded.
  const bool symbolic = std::ranges::any_of(values, &c10::IValue::isSymInt);
  c10::impl::GenericList list(symbolic ? c10::SymIntType::get() : item_type);
  list.reserve(values.size());
  for (c10::IValue& value : values) list.push_back(std::move(value));
  return list;
}

Stack load_each(const std::vector<Operand>& operands, Stack& slots) {
  Stack values;
  values.reserve(operands.size());
  for (const Operand& operand : operands) values.push_back(operand.load(slots));
  return values;
}

std::vector<Operand> plan_operands(const Node& node) {
  std::vector<Operand> operands;
  const auto* op = std::get_if<const Operator*>(&node.target());
  if (op == nullptr) {
    TORCH_CHECK(node.kwargs().empty(), "the executor cannot pass keywords in node '",
                node.name().str(), "'");
    for (const Argument& arg : node.args())
      operands.push_back(plan_operand(arg, c10::AnyType::get()));
    return operands;
  }
  const std::vector<c10::Argument>& formals = (*op)->schema().arguments();
  operands.reserve(formals.size());
  size_t keywords = 0;
  for (const c10::Argument& formal : formals) {
    const Argument* keyword = find_keyword(node.kwargs(), formal.name());
    if (operands.size() < node.args().size()) {
      operands.push_back(plan_operand(node.args()[operands.size()], formal.type()));
    } else if (keyword != nullptr) {
      operands.push_back(plan_operand(*keyword, formal.type()));
      ++keywords;
    } else {
      TORCH_CHECK(formal.default_value(), "node '", node.name().str(), "' lacks the argument '",
                  formal.name(), "' of ", (*op)->schema());
      operands.push_back({.constant = formal.default_value().value_or(c10::IValue())});
    }
  }
  TORCH_CHECK(node.args().size() <= formals.size() && keywords == node.kwargs().size(), "node '",
              node.name().str(), "' has too many arguments for ", (*op)->schema());
  return operands;
}

}  // namespace fxx
