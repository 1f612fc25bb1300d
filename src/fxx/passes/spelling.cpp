#include "fxx/passes/spelling.h"

#include <ATen/core/function_schema.h>

#include <algorithm>

#include "fxx/ir/words.h"
#include "fxx/passes/effects.h"

namespace fxx {
namespace {

using Synonym = std::pair<std::string_view, std::string_view>;

constexpr auto kOperations = std::to_array<Synonym>({
    {"truediv", "div"},
    {"true_divide", "div"},
    {"divide", "div"},
    {"floordiv", "floor_divide"},
    {"mod", "remainder"},
    {"multiply", "mul"},
    {"subtract", "sub"},
    {"negative", "neg"},
    {"absolute", "abs"},
    {"clip", "clamp"},
    {"concat", "cat"},
    {"concatenate", "cat"},
    {"and_", "bitwise_and"},
    {"__and__", "bitwise_and"},
    {"or_", "bitwise_or"},
    {"__or__", "bitwise_or"},
    {"xor", "bitwise_xor"},
    {"__xor__", "bitwise_xor"},
    {"invert", "bitwise_not"},
    {"iadd", "add_"},
    {"isub", "sub_"},
    {"imul", "mul_"},
    {"itruediv", "div_"},
    {"greater", "gt"},
    {"greater_equal", "ge"},
    {"less", "lt"},
    {"less_equal", "le"},
    {"not_equal", "ne"},
    {"swapaxes", "transpose"},
    {"swapdims", "transpose"},
    {"linalg_matmul", "matmul"},
    {"special_expit", "sigmoid"},
});

constexpr auto kKeywords =
    std::to_array<Synonym>({{"input", "self"}, {"training", "train"}, {"axis", "dim"}});

/// Functions of `torch.nn.functional` that order their arguments unlike the operator.
constexpr Words kReordered("embedding embedding_bag batch_norm instance_norm");

std::string_view resolve(std::span<const Synonym> synonyms, std::string_view word) {
  const auto found = std::ranges::find(synonyms, word, &Synonym::first);
  return found != synonyms.end() ? found->second : word;
}

Argument default_of(const c10::IValue& value) {
  if (!value.isList()) return value;
  Sequence list{Sequence::Kind::List, {}};
  for (const c10::IValue& item : value.toListRef()) list.items.emplace_back(item);
  return list;
}

bool is_list(const c10::Argument& formal) {
  return formal.type()->kind() == c10::TypeKind::ListType;
}

/// Python's wrappers pass on keywords of their own, such as `inplace=False`.
bool means_nothing(const Keyword& keyword) {
  const c10::IValue* value = keyword.value.constant();
  return keyword.name == "_stacklevel" ||
         (value != nullptr &&
          (value->isNone() || (keyword.name == "inplace" && value->isSameIdentity(false))));
}

}  // namespace

std::string_view canonical_operation(const Node& node) {
  const std::string_view name = operation_of(node);
  if (node.opcode() == Opcode::CallMethod
          ? name == "where"
          : kReordered.contains(name) && qualified_name(node.target()).starts_with("torch.nn.")) {
    return {};
  }
  return resolve(kOperations, name);
}

std::optional<Arguments> bind_to_schema(const Node& node, const Operator& op) {
  const std::vector<c10::Argument>& formals = op.schema().arguments();
  const size_t positional =
      std::ranges::find_if(formals, &c10::Argument::kwarg_only) - formals.begin();
  Arguments values = node.args();
  // `x.view(2, 3)` means `x.view([2, 3])`.
  if (node.opcode() == Opcode::CallMethod && positional == 2 && is_list(formals[1]) &&
      values.size() >= 2 && (values.size() > 2 || values[1].constant() != nullptr)) {
    values = {values[0], Sequence{Sequence::Kind::List, {values.begin() + 1, values.end()}}};
  }
  if (values.size() > positional) return std::nullopt;

  Keywords unused = node.kwargs();
  for (const c10::Argument& formal : std::span(formals).subspan(values.size())) {
    const auto given = std::ranges::find_if(unused, [&](const Keyword& keyword) {
      return keyword.name == formal.name() || resolve(kKeywords, keyword.name) == formal.name();
    });
    if (given != unused.end()) {
      values.push_back(std::move(given->value));
      unused.erase(given);
    } else if (const std::optional<c10::IValue>& fallback = formal.default_value()) {
      values.push_back(default_of(*fallback));
    } else {
      return std::nullopt;
    }
  }
  return std::ranges::all_of(unused, means_nothing) ? std::optional(std::move(values))
                                                    : std::nullopt;
}

}  // namespace fxx
