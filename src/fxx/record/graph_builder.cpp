#include "fxx/record/graph_builder.h"

#include <algorithm>

#include "fxx/ir/refusal.h"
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

Argument GraphBuilder::argument(const c10::IValue& value) {
  if (std::optional<Argument> leaf = leaf_argument(value)) return std::move(*leaf);
  if (!value.isList() && !value.isTuple()) return value;
  return Sequence{value.isList() ? Sequence::Kind::List : Sequence::Kind::Tuple,
                  spell(elements_of(value))};
}

Arguments GraphBuilder::spell(c10::ArrayRef<c10::IValue> values) {
  Arguments args;
  args.reserve(values.size());
  for (const c10::IValue& value : values) args.push_back(argument(value));
  return args;
}

CallArguments GraphBuilder::spell(const Operator& op, c10::ArrayRef<c10::IValue> values) {
  return spell_call(op.schema(), values, [this](const c10::IValue& v) { return argument(v); });
}

Node* GraphBuilder::append(Target target, Arguments args, Keywords kwargs) {
  if (graph_.id_limit() > kMaxCapturedNodes) refuse(Reason::TooLong, "a million");
  Node* node = graph_.call(std::move(target), std::move(args), std::move(kwargs));
  node->origin = origin_;
  on_append(*node);
  return node;
}

void GraphBuilder::unpack(Node* node, const c10::IValue& items,
                          c10::function_ref<void(Node*, const c10::IValue&)> bind) {
  int64_t index = 0;
  for (const c10::IValue& item : elements_of(items))
    bind(append(Builtin::GetItem, {node, c10::IValue(index++)}), item);
}

}  // namespace fxx
