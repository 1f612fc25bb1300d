// Finds the places where a graph computes what a small pattern graph does. The pattern's
// placeholders stand for any argument, and the inputs of its output are the results.
#pragma once

#include <functional>

#include "fxx/ir/graph.h"

namespace fxx {

struct MatchOptions {
  bool any_spelling = false;
  bool ignore_literals = false;
  bool match_output = false;       ///< The results must be the graph's own.
  bool match_placeholder = false;  ///< The pattern's inputs must be the graph's own.
  /// A node with this in its name passes for a result of the pattern, whatever it calls.
  std::string name_part;
  /// Compares a `get_attr` of the pattern with one of the graph.
  std::function<bool(Node&, Node&)> same_attribute = [](Node& a, Node& b) {
    return a.path() == b.path();
  };
};

struct Match {
  struct Pair {
    Node* pattern;
    Argument found;  ///< A node, unless `pattern` is a placeholder.
  };
  std::vector<Pair> pairs;  ///< The first is the anchor: a result of the pattern.

  /// Null if `pattern` has no counterpart.
  const Argument* found_for(const Node& pattern) const;
  /// Whether `node` is the counterpart of something that the pattern computes.
  bool covers(const Node& node) const;

  template <class F>
  void for_each_covered(const F& f) const {
    for (const auto& [pattern, found] : pairs) {
      if (pattern->opcode() != Opcode::Placeholder) f(*found.node());
    }
  }
};

/// The matches, in the order of their anchors, of which only the results are used elsewhere.
std::vector<Match> find_matches(const Graph& graph, const Graph& pattern,
                                const MatchOptions& options);

/// Drops each match that shares a computation with an earlier one.
void remove_overlaps(std::vector<Match>& matches, const Graph& graph);

}  // namespace fxx
