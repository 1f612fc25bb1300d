#include "fxx/record/call_arguments.h"

#include <ATen/core/Tensor.h>

#include <algorithm>

#include "fxx/ops/traits.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

bool is_default(const c10::Argument& formal, const c10::IValue& value) {
  const std::optional<c10::IValue>& fallback = formal.default_value();
  return fallback && same_constant(value, *fallback);
}

/// Gives an enumeration, which is boxed as an integer, its type back.
std::optional<Argument> as_enumeration(const c10::Argument& formal, const c10::IValue& value) {
  if (!value.isInt()) return std::nullopt;
  const c10::Type* type = formal.real_type().get();
  if (const auto* optional = type->castRaw<c10::OptionalType>()) {
    type = optional->getElementType().get();
  }
  switch (type->kind()) {
    case c10::TypeKind::ScalarTypeType: return value.toScalarType();
    case c10::TypeKind::LayoutType: return value.toLayout();
    case c10::TypeKind::MemoryFormatType: return value.toMemoryFormat();
    default: return std::nullopt;
  }
}

}  // namespace

CallArguments spell_call(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> values,
                         c10::function_ref<Argument(const c10::IValue&)> convert) {
  const std::vector<c10::Argument>& formals = schema.arguments();
  const auto spell = [&](size_t i) {
    std::optional<Argument> enumeration = as_enumeration(formals[i], values[i]);
    return enumeration ? std::move(*enumeration) : convert(values[i]);
  };
  const size_t positional =
      std::ranges::find_if(formals, &c10::Argument::kwarg_only) - formals.begin();
  size_t given = positional;
  while (given > 0 && is_default(formals[given - 1], values[given - 1])) --given;

  CallArguments call;
  call.args.reserve(given);
  for (size_t i = 0; i < given; ++i) call.args.push_back(spell(i));
  for (size_t i = positional; i < formals.size(); ++i) {
    if (!is_default(formals[i], values[i])) call.kwargs.push_back({formals[i].name(), spell(i)});
  }
  return call;
}

void for_each_written(const Operator& op, c10::ArrayRef<c10::IValue> values,
                      c10::function_ref<void(const at::Tensor&)> f) {
  for (const size_t position : written_arguments(op, values)) for_each_tensor(values[position], f);
}

}  // namespace fxx
