#include "fxx/record/graph_builder.h"

#include "fxx/ir/limits.h"
#include "fxx/ir/refusal.h"
#include "fxx/shape/tensors.h"

namespace fxx {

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
