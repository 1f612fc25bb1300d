// A graph from PyTorch's JSON.
#pragma once

#include "fxx/archive/origin_text.h"
#include "fxx/archive/value_reader.h"

namespace fxx::archive {

class GraphReader {
 public:
  GraphReader(const Json& json, Graph& graph, ValueReader& values, OriginParser& origins)
      : json_(json), graph_(graph), values_(values), origins_(origins) {}

  /// Adds a placeholder for one of the graph's `inputs`. A constant is called `name`.
  Node* add_input(const Json& input, const std::string& name);
  /// Adds the nodes, and gives the results.
  Arguments add_nodes();

  Argument argument(const Json& json);
  /// What has this name in the graph, or in one of its blocks.
  Argument named(const std::string& name) const;

 private:
  Value value_of(const Json& reference);
  void define(const std::string& name, Argument value);
  Argument element(std::string_view tag, const Json& json);
  Argument subgraph(const Json& json);
  void add_node(const Json& json);
  Node* add_operator(const Operator& op, const Json& inputs, Name name);
  Node* add_call(const std::string& target, const Json& inputs, Name name);
  void add_block(const Json& json, bool is_autocast);
  void bind(Node& node, const Json& output);
  void bind_items(Node& node, const Json::array_t& outputs, bool are_tensors);
  Node* call(Target target, Arguments args);

  const Json& json_;
  Graph& graph_;
  ValueReader& values_;
  OriginParser& origins_;
  Origin origin_;
  std::unordered_map<std::string, Argument> named_;
  std::unordered_map<std::string, Argument> in_blocks_;
};

/// Adds the nodes for one of PyTorch's functions on numbers, and gives the last, which gets `name`.
/// A function that is no builtin is spelled out with those that are.
Node* add_arithmetic(Graph& graph, const std::shared_ptr<ExprPool>& pool, const Origin& origin,
                     const std::string& target, const Arguments& args, Name name);

/// PyTorch keeps its conditions on the inputs as Python text. This adds a check for each to
/// `graph`, which has only its placeholders so far.
void add_guards(const Json::array_t& guards, const Package& package, Graph& graph,
                ValueReader& values);

}  // namespace fxx::archive
