// Which node computes each symbolic number. Arithmetic becomes nodes only when a result is used.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <functional>
#include <memory>

#include "fxx/ir/graph.h"
#include "fxx/shape/expr.h"

namespace fxx {

/// A tensor among `nodes` that has the value of `number` as a size, and the dimension. Or null.
std::pair<Node*, int64_t> find_size(const Node& number, std::span<Node* const> nodes);
/// Adds a node that reads that size.
Node* read_size(Graph& graph, const Node& number, std::pair<Node*, int64_t> source);

class NumberNodes {
 public:
  using Append = std::function<Node*(Target, Arguments)>;
  NumberNodes(std::shared_ptr<ExprPool> pool, Append append)
      : pool_(std::move(pool)), append_(std::move(append)) {}

  /// `node` returns `number`.
  void bind(const c10::Scalar& number, Node* node);
  /// Reads from `node` those sizes of its result that nothing else can supply.
  void bind_sizes(c10::SymIntArrayRef sizes, Node* node);

  /// The same for an input, whose sizes may be the only source of a symbol, as in `2 * n + 1`.
  void bind_input_sizes(c10::SymIntArrayRef sizes, Node* node);
  /// Forgets the nodes from this id on.
  void forget_from(size_t id);

  /// Refuses a number that the graph cannot compute.
  Argument argument(const c10::Scalar& number);

  /// Adds a check for each condition that was assumed since the last call.
  /// Says whether there was any.
  bool check_assumptions();

 private:
  /// The parts of `expr` that lack a node, operands first. Nothing if one of them is a symbol.
  std::optional<std::vector<const Expr*>> missing_parts(const Expr* expr) const;
  std::optional<Argument> compute(const Expr* expr);
  Argument existing(const Expr* expr) const;

  std::shared_ptr<ExprPool> pool_;
  Append append_;
  ska::flat_hash_map<const Expr*, Node*> nodes_;
};

}  // namespace fxx
