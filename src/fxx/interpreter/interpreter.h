// Runs a graph one node at a time and keeps every value, for whoever needs to look or to step in.
#pragma once

#include <functional>

#include "fxx/ir/graph.h"

namespace fxx {

class Interpreter {
 public:
  Interpreter() = default;
  Interpreter(const Interpreter&) = delete;
  Interpreter& operator=(const Interpreter&) = delete;
  virtual ~Interpreter() = default;

  /// The value of a node. A placeholder's is for the caller to set.
  c10::IValue& operator[](const Node& node);
  /// The arguments of a node. For an operator they are as its schema lists them.
  virtual Stack operands(const Node& node);

  virtual void run(const Node& node);
  /// Runs a whole graph, with one of `inputs` for each placeholder.
  Stack run_graph(const Graph& graph, const Stack& inputs);

 protected:
  /// Runs a branch or the body of a loop.
  virtual Stack run_subgraph(const Graph& graph, const Stack& inputs);

 private:
  Stack slots_;
};

/// Several results come as a tuple, and none as None.
c10::IValue call_function(const Target& target, Stack arguments);

/// The value of a node that stands for a graph, for the builtins of control flow to call.
c10::IValue as_function(std::function<Stack(const Stack&)> function);

}  // namespace fxx
