// Replaces matches of a pattern by copies of another graph.
//
// A match's nodes may lie far apart, and their replacement runs at one place. That is right only
// if nothing on the way writes to what they read, or changes grad mode or autocast.
#pragma once

#include "fxx/passes/effects.h"
#include "fxx/passes/match.h"

namespace fxx {

class Rewriter {
 public:
  using Copy = c10::function_ref<Node*(const Node& original, Graph::NodeMap map)>;

  Rewriter(Graph& graph, const Graph& pattern, EffectAnalysis& effects);

  /// Whether there is one place at which all of a match could run.
  bool can_replace(const Match& match);
  /// Throws unless `replacement` has the pattern's numbers of inputs and results.
  void check_fits(const Graph& replacement) const;
  /// Returns the new nodes, which `copy` makes. Updates the match's inputs, which an earlier
  /// replacement may have replaced.
  std::vector<Node*> replace(Match& match, const Graph& replacement, Copy copy);

 private:
  struct Extent {
    Node* first = nullptr;
    Node* last = nullptr;
    Node* first_user = nullptr;  ///< Outside the match. Null if there is none.
    bool writes = false;
  };
  Extent extent_of(const Match& match);
  bool is_before(const Node& a, const Node& b) const;
  bool is_disturbed(const Match& match, const Node& from, const Node& to);

  Graph& graph_;
  const Graph& pattern_;
  EffectAnalysis& effects_;
  /// By id. A new node shares the position of the one it was put before.
  std::vector<uint32_t> positions_;
  std::vector<const Node*> barriers_;
  ska::flat_hash_map<const Node*, Argument> replaced_;
};

}  // namespace fxx
