#include "fxx/passes/match.h"

#include <algorithm>
#include <limits>
#include <unordered_set>

#include "fxx/passes/spelling.h"

namespace fxx {
namespace {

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
