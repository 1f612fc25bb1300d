// Runs a graph as a list of boxed dispatcher calls. They are the calls that eager PyTorch made, so
// results and gradients are eager's bit for bit, on any device.
#pragma once

#include <functional>
#include <memory>
#include <stdexcept>
#include <variant>
#include <vector>

#include "fxx/ir/graph.h"

namespace fxx {

/// Says which node failed. The node's own exception is nested in it.
class NodeError : public std::runtime_error {
 public:
  explicit NodeError(const Node& node);

  /// With the user's line, which the host language may have to look up.
  std::string describe() const;

  uint32_t node_id;
  Origin origin;
};

/// Serves the `get_attr` and `call_module` nodes of a graph.
class Environment {
 public:
  virtual ~Environment() = default;
  virtual c10::IValue attribute(const Node& node) = 0;
  virtual c10::IValue call_module(const Node& node, Stack arguments) = 0;
};

/// Immutable, so any number of threads may run it at once.
class Executor {
 public:
  /// Takes the place of some nodes. It replaces the values of its inputs by those of its outputs.
  struct Stage {
    std::vector<Node*> inputs;
    std::vector<Node*> outputs;
    std::function<void(Stack&)> run;
  };
  /// What runs, in order. It has no placeholders, and ends in the output node.
  using Schedule = std::vector<std::variant<const Node*, Stage>>;
  /// Sees the results of each call.
  using Observer = c10::function_ref<void(const Node&, const Stack&)>;

  explicit Executor(const std::shared_ptr<const Graph>& graph);
  Executor(std::shared_ptr<const Graph> graph, Schedule schedule);
  ~Executor();

  /// One input for each placeholder gives one value for each result. An intermediate value is
  /// freed by the call that reads it last. Grad mode and autocast stay as the graph leaves them.
  Stack run(const Stack& inputs, Environment* environment = nullptr,
            Observer observer = nullptr) const;

 private:
  struct Step;

  std::shared_ptr<const Graph> graph_;
  std::vector<Step> steps_;
  std::vector<std::pair<size_t, uint32_t>> input_slots_;
  size_t input_count_ = 0;
};

}  // namespace fxx
