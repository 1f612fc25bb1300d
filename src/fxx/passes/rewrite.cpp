#include "fxx/passes/rewrite.h"

#include <algorithm>

namespace fxx {
namespace {

size_t input_count(const Graph& graph) {
  size_t count = 0;
  for (const Node& node : graph.nodes()) count += node.opcode() == Opcode::Placeholder ? 1 : 0;
  return count;
}

std::span<const Argument> returned_by(const Graph& replacement) {
  const Node& output = *replacement.last();
  TORCH_CHECK_VALUE(output.opcode() == Opcode::Output && output.args().size() == 1,
                    "the replacement has no output");
  const Sequence* several = output.args()[0].sequence();
  return several != nullptr ? several->items : output.args();
}

}  // namespace

Rewriter::Rewriter(Graph& graph, const Graph& pattern, EffectAnalysis& effects)
    : graph_(graph), pattern_(pattern), effects_(effects), positions_(graph.id_limit()) {
  uint32_t position = 0;
  for (const Node& node : graph.nodes()) {
    positions_[node.id()] = ++position;
    if (effects.of(node).writes || changes_mode(node)) barriers_.push_back(&node);
  }
  positions_[graph.root()->id()] = position + 1;
}

bool Rewriter::is_before(const Node& a, const Node& b) const {
  const uint32_t position = positions_.at(a.id());
  if (position != positions_.at(b.id())) return position < positions_[b.id()];
  for (const Node* node = a.next(); positions_.at(node->id()) == position && node != graph_.root();
       node = node->next()) {
    if (node == &b) return true;
  }
  return false;
}

Rewriter::Extent Rewriter::extent_of(const Match& match) {
  Extent extent;
  match.for_each_covered([&](Node& node) {
    graph_.require_member(node);
    if (extent.first == nullptr || is_before(node, *extent.first)) extent.first = &node;
    if (extent.last == nullptr || is_before(*extent.last, node)) extent.last = &node;
    extent.writes = extent.writes || (!barriers_.empty() && effects_.of(node).writes);
    for (const Use& use : node.uses()) {
      if (match.covers(*use.user)) continue;
      if (extent.first_user == nullptr || is_before(*use.user, *extent.first_user))
        extent.first_user = use.user;
    }
  });
  return extent;
}

/// Whether something strictly between two nodes changes a mode, or writes to what the match reads.
bool Rewriter::is_disturbed(const Match& match, const Node& from, const Node& to) {
  const auto position_of = [this](const Node* node) { return positions_[node->id()]; };
  const auto begin = std::ranges::upper_bound(barriers_, position_of(&from), {}, position_of);
  const auto end = std::ranges::lower_bound(barriers_, position_of(&to), {}, position_of);
  const auto is_read = [&](const Node& alias) {
    return std::ranges::any_of(match.pairs, [&](const Match::Pair& pair) {
      bool read = false;
      pair.found.for_each_node([&](const Node* node) { read = read || node == &alias; });
      return read;
    });
  };
  return begin < end && std::any_of(
                            begin, end,
                            [&](const Node* barrier) {
                              if (match.covers(*barrier)) return false;
                              // What took the place of an erased barrier may write anywhere.
                              return barrier->erased() || changes_mode(*barrier) ||
                                     effects_.any_alias(written_by(*barrier), is_read);
                            });
}

bool Rewriter::can_replace(const Match& match) {
  const Extent extent = extent_of(match);
  if (is_disturbed(match, *extent.first, *extent.last)) return false;
  if (extent.first_user == nullptr || is_before(*extent.last, *extent.first_user)) return true;
  // One result is used before another is computed, so the replacement must run early.
  bool inputs_ready = !extent.writes;
  for (const auto& [pattern, found] : match.pairs) {
    if (pattern->opcode() != Opcode::Placeholder) continue;
    found.for_each_node([&](const Node* input) {
      inputs_ready = inputs_ready && is_before(*input, *extent.first_user);
    });
  }
  return inputs_ready;
}

void Rewriter::check_fits(const Graph& replacement) const {
  TORCH_CHECK_VALUE(&replacement != &graph_, "a graph cannot be a replacement in itself");
  replacement.verify();
  TORCH_CHECK_VALUE(input_count(replacement) == input_count(pattern_), "the pattern has ",
                    input_count(pattern_), " inputs, but the replacement has ",
                    input_count(replacement));
  TORCH_CHECK_VALUE(returned_by(replacement).size() == pattern_.last()->inputs().size(),
                    "the pattern has ", pattern_.last()->inputs().size(),
                    " results, but the replacement has ", returned_by(replacement).size());
}

std::vector<Node*> Rewriter::replace(Match& match, const Graph& replacement, Copy copy) {
  TORCH_CHECK(positions_.size() == graph_.id_limit(),
              "a filter or a callback added nodes to the graph being rewritten");
  const auto current = [this](Node* node) {
    const auto entry = replaced_.find(node);
    return entry != replaced_.end() ? entry->second : Argument(node);
  };
  for (auto& [pattern, found] : match.pairs) {
    if (pattern->opcode() == Opcode::Placeholder) found.substitute(current);
  }

  // The place before the first user is the one that torch.fx takes.
  const Extent extent = extent_of(match);
  Node* place = extent.first_user;
  if (place == nullptr || (is_before(*extent.last, *place) &&
                           (extent.writes || is_disturbed(match, *extent.last, *place)))) {
    place = extent.last->next();
  }
  const Inserting inserting(graph_, {place});

  std::vector<Argument> values(replacement.id_limit());
  const auto value_of = [&](Node* node) { return values[node->id()]; };
  std::vector<Node*> created;
  const Node* input = pattern_.root();
  for (const Node& node : replacement.nodes()) {
    if (node.opcode() == Opcode::Placeholder) {
      do input = input->next();
      while (input->opcode() != Opcode::Placeholder);
      values[node.id()] = *match.found_for(*input);
    } else if (node.opcode() != Opcode::Output) {
      values[node.id()] = created.emplace_back(copy(node, value_of));
    }
  }
  positions_.resize(graph_.id_limit(), uint32_t{positions_[place->id()]});

  const std::span<const Use> results = pattern_.last()->inputs();
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].value->opcode() == Opcode::Placeholder) continue;
    Argument value = returned_by(replacement)[i];
    value.substitute(value_of);
    const Node* old = match.found_for(*results[i].value)->node();
    graph_.replace_uses(*old, value);
    replaced_.emplace(old, std::move(value));
  }
  for (const Node& node : pattern_.nodes_backwards()) {
    if (node.opcode() != Opcode::Placeholder && node.opcode() != Opcode::Output)
      graph_.erase(*match.found_for(node)->node());
  }
  return created;
}

}  // namespace fxx
