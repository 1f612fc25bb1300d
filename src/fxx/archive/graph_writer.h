// A graph as PyTorch's JSON.
#pragma once

#include "fxx/archive/aliases.h"
#include "fxx/archive/expression_text.h"
#include "fxx/archive/json_text.h"
#include "fxx/archive/origin_text.h"
#include "fxx/ir/regions.h"

namespace fxx::archive {

/// Checkpointing saves the random state, for a backward pass that the graph does not have.
bool is_left_out(const Node& node);

class GraphWriter {
 public:
  std::string root(const Graph& graph);
  /// `declared` is the type in the operator's schema, if there is one.
  std::string argument(const Argument& argument, const c10::Type* declared = nullptr);
  /// A result of the root, and the name of one that is a node.
  std::string result(const Argument& result);
  std::string result_name(const Node& node) const;

  NodeSet copied;  ///< For PyTorch, the root returns copies of these.
  std::unordered_map<const Node*, Argument> constants;  ///< The inputs that may not vary.
  ExpressionPrinter expressions;
  OriginPrinter origins;

 private:
  /// The members of one JSON graph.
  struct Body {
    Items nodes;
    std::array<Items, 4> values;  ///< Tensors, and then numbers by kind.
  };
  using Nodes = std::span<Node* const>;

  enum class Role : uint8_t {
    Root,
    Inner,
    Bare,  ///< It has one result, and no tuple around it.
  };

  std::string graph(const Graph& graph, Role role);
  std::string graph(Nodes inputs, Nodes nodes, const Arguments& results, Role role);
  std::string declare(Body& body, const std::string& name, const Value& value);
  std::string number(const c10::Scalar& value);
  std::string list(const Arguments& items, const c10::Type* declared);
  std::string inputs(const Node& node, const Operator* op);
  std::string items(Body& body, const Node* whole, const std::string& stem,
                    const std::vector<Value>& parts, bool is_list);
  std::string outputs(Body& body, const Node& node);
  void add_node(Body& body, const Node& node);
  void add_copies(Body& body, const Arguments& results);
  void add_block(Body& body, const Node& entry, Nodes nodes);

  size_t blocks_ = 0;
  bool ints_stay_ints_ = false;  ///< Whether that matters to the call that is being written.
};

}  // namespace fxx::archive
