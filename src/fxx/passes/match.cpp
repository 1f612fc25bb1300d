#include "fxx/passes/match.h"

#include <ATen/core/function_schema.h>

#include <algorithm>
#include <limits>
#include <unordered_set>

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

/// The name of the ATen operator that a call comes to: `matmul` for `a @ b`, `torch.matmul`,
/// `a.matmul` and `aten.matmul.default`. Empty if there is none, or if its arguments differ.
std::string_view canonical_operation(const Node& node) {
  const std::string_view name = operation_of(node);
  if (node.opcode() == Opcode::CallMethod
          ? name == "where"
          : kReordered.contains(name) && qualified_name(node.target()).starts_with("torch.nn.")) {
    return {};
  }
  return resolve(kOperations, name);
}

/// The value that a call gives to each parameter of `op`, with defaults filled in. Nothing if the
/// call does not fit.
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

bool is_list_or_tuple(const Sequence& sequence) {
  return sequence.kind == Sequence::Kind::List || sequence.kind == Sequence::Kind::Tuple;
}

/// A depth-first search. `current_` is its trail, and is cut back where an attempt fails.
class Matcher {
 public:
  Matcher(const Graph& graph, const Graph& pattern, const MatchOptions& options)
      : graph_(graph), pattern_(pattern), options_(options) {
    Node* output = pattern.last();
    TORCH_CHECK_VALUE(output->opcode() == Opcode::Output, "the pattern has no output");
    for (const Node& node : pattern.nodes()) {
      TORCH_CHECK_VALUE(&node == output || !node.uses().empty(), "the pattern does not use its ",
                        node.opcode() == Opcode::Placeholder ? "input '" : "dead code '",
                        node.name().str(), '\'');
    }
    // The other results are reached from these.
    for (const Use& use : output->inputs()) {
      if (use.value->user_count() == 1 && use.value->opcode() != Opcode::Placeholder)
        anchors_.push_back(use.value);
    }
    if (options.match_output) anchors_ = {output};
    TORCH_CHECK_VALUE(!anchors_.empty(), "the pattern computes nothing");
  }

  std::vector<Match> run() {
    search(0);
    return std::move(matches_);
  }

 private:
  void search(size_t anchor) {
    if (anchor == anchors_.size()) {
      if (is_contained() && !feeds_itself()) matches_.push_back(current_);
      return;
    }
    const size_t depth = current_.pairs.size();
    for (Node* candidate : candidates_for(*anchors_[anchor])) {
      if (match_node(*anchors_[anchor], *candidate)) search(anchor + 1);
      current_.pairs.resize(depth);
    }
  }

  /// An anchor that reads something already matched can only be among the users of that.
  std::vector<Node*> candidates_for(const Node& anchor) const {
    std::vector<Node*> candidates;
    for (const Use& input : anchor.inputs()) {
      const Argument* found = current_.found_for(*input.value);
      if (found == nullptr || found->node() == nullptr) continue;
      for (const Use& use : found->node()->uses()) candidates.push_back(use.user);
      std::ranges::sort(candidates, {},
                        [this](const Node* node) { return graph_.position(*node); });
      return candidates;
    }
    for (Node& node : graph_.nodes()) candidates.push_back(&node);
    return candidates;
  }

  bool is_contained() const {
    return std::ranges::all_of(current_.pairs, [this](const Match::Pair& pair) {
      if (pair.pattern->opcode() == Opcode::Placeholder) return true;
      if (std::ranges::count(pattern_.last()->inputs(), pair.pattern, &Use::value) > 0) return true;
      // NOLINTNEXTLINE(readability-use-anyofallof): a Chain is no standard range.
      for (const Use& use : pair.found.node()->uses()) {
        if (!current_.covers(*use.user)) return false;
      }
      return true;
    });
  }

  /// Whether an input is computed from a result, so that no one call could take their place.
  bool feeds_itself() const {
    uint32_t first = std::numeric_limits<uint32_t>::max();
    current_.for_each_covered([&](const Node& node) {
      if (node.is_call()) first = std::min(first, graph_.position(node));
    });
    std::vector<const Node*> sources;
    for (const auto& [wanted, found] : current_.pairs) {
      if (wanted->opcode() == Opcode::Placeholder)
        found.for_each_node([&](const Node* input) { sources.push_back(input); });
    }
    std::unordered_set<const Node*> seen;
    while (!sources.empty()) {
      const Node& source = *sources.back();
      sources.pop_back();
      if (graph_.position(source) < first || !seen.insert(&source).second) continue;
      if (source.is_call() && current_.covers(source)) return true;
      for (const Use& use : source.inputs()) sources.push_back(use.value);
    }
    return false;
  }

  bool match_node(Node& wanted, Node& node) {
    if (const Argument* found = current_.found_for(wanted)) return found->node() == &node;
    const bool same_call =
        wanted.opcode() == node.opcode() && same_target(wanted.target(), node.target());
    if (!is_alike(wanted, node, same_call)) return false;
    if (std::ranges::count(current_.pairs, &node, [](auto& pair) { return pair.found.node(); }) > 0)
      return false;
    current_.pairs.push_back({&wanted, &node});
    if (wanted.opcode() == Opcode::Placeholder) return true;

    const bool same_form = wanted.args().size() == node.args().size() &&
                           wanted.kwargs().size() == node.kwargs().size();
    const bool by_schema =
        options_.any_spelling || std::holds_alternative<const Operator*>(wanted.target());
    const size_t depth = current_.pairs.size();
    if (same_form && (same_call || !options_.any_spelling) && match_as_written(wanted, node))
      return true;
    current_.pairs.resize(depth);
    return by_schema && !(same_form && same_call && wanted.kwargs().empty()) &&
           match_by_schema(wanted, node);
  }

  bool is_alike(Node& wanted, Node& node, bool same_call) const {
    if (wanted.opcode() == Opcode::Placeholder)
      return !options_.match_placeholder || node.opcode() == Opcode::Placeholder;
    if (wanted.opcode() == Opcode::GetAttr)
      return node.opcode() == Opcode::GetAttr && options_.same_attribute(wanted, node);
    if (same_call) return true;
    if (!options_.name_part.empty() && std::ranges::count(anchors_, &wanted) > 0 &&
        node.name().str().find(options_.name_part) != std::string::npos) {
      return true;
    }
    if (!options_.any_spelling) return false;
    const std::string_view operation = canonical_operation(wanted);
    return !operation.empty() && operation == canonical_operation(node);
  }

  bool match_as_written(const Node& wanted, const Node& node) {
    return match_each(wanted.args(), node.args()) &&
           std::ranges::all_of(wanted.kwargs(), [&](const Keyword& keyword) {
             const Argument* given = find_keyword(node.kwargs(), keyword.name);
             return given != nullptr && match_argument(keyword.value, *given);
           });
  }

  /// The first schema that both calls fit decides.
  bool match_by_schema(const Node& wanted, const Node& node) {
    const auto* op = std::get_if<const Operator*>(&node.target());
    if (op == nullptr) op = std::get_if<const Operator*>(&wanted.target());
    for (const Operator* schema :
         op != nullptr ? std::vector{*op} : Operator::overloads(canonical_operation(wanted))) {
      const std::optional<Arguments> a = bind_to_schema(wanted, *schema);
      const std::optional<Arguments> b = bind_to_schema(node, *schema);
      if (a && b) return match_each(*a, *b);
    }
    return false;
  }

  bool match_each(const Arguments& wanted, const Arguments& given) {
    return std::ranges::equal(wanted, given,
                              [this](auto& a, auto& b) { return match_argument(a, b); });
  }

  bool match_argument(const Argument& wanted, const Argument& given) {
    if (Node* node = wanted.node()) {
      if (given.node() != nullptr) return match_node(*node, *given.node());
      if (node->opcode() != Opcode::Placeholder || options_.match_placeholder) return false;
      if (const Argument* found = current_.found_for(*node)) return same_argument(*found, given);
      current_.pairs.push_back({node, given});
      return true;
    }
    const Sequence* a = wanted.sequence();
    const Sequence* b = given.sequence();
    if (a != nullptr && b != nullptr &&
        (a->kind == b->kind || (is_list_or_tuple(*a) && is_list_or_tuple(*b)))) {
      return match_each(a->items, b->items);
    }
    bool has_nodes = false;
    wanted.for_each_node([&](Node*) { has_nodes = true; });
    return same_argument(wanted, given) || (options_.ignore_literals && !has_nodes);
  }

  const Graph& graph_;
  const Graph& pattern_;
  const MatchOptions& options_;
  std::vector<Node*> anchors_;
  Match current_;
  std::vector<Match> matches_;
};

}  // namespace

const Argument* Match::found_for(const Node& pattern) const {
  const auto pair = std::ranges::find(pairs, &pattern, &Pair::pattern);
  return pair != pairs.end() ? &pair->found : nullptr;
}

bool Match::covers(const Node& node) const {
  return std::ranges::any_of(pairs, [&](const Pair& pair) {
    return pair.found.node() == &node && pair.pattern->opcode() != Opcode::Placeholder;
  });
}

std::vector<Match> find_matches(const Graph& graph, const Graph& pattern,
                                const MatchOptions& options) {
  pattern.verify();
  return Matcher(graph, pattern, options).run();
}

void remove_overlaps(std::vector<Match>& matches, const Graph& graph) {
  std::vector<bool> taken(graph.id_limit());
  std::vector<Match> kept;
  for (Match& match : matches) {
    bool overlaps = false;
    match.for_each_covered([&](const Node& node) { overlaps = overlaps || taken[node.id()]; });
    if (overlaps) continue;
    match.for_each_covered([&](const Node& node) { taken[node.id()] = true; });
    kept.push_back(std::move(match));
  }
  matches = std::move(kept);
}

}  // namespace fxx
