// What the tests of the recorder, the rules and the executor share.
#pragma once

#include <ATen/TensorOperators.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "fxx/record/recorder.h"

namespace fxx::testing {

using Tensors = std::vector<at::Tensor>;
using Function = std::function<at::Tensor(const Tensors&)>;

/// The graph of `function` on tensors like `examples`.
inline std::shared_ptr<Graph> record(const Function& function, const Tensors& examples) {
  auto graph = std::make_shared<Graph>();
  Host host;
  Recorder recorder(*graph, host);
  Tensors fakes;
  for (const at::Tensor& example : examples) fakes.push_back(recorder.add_input("x", example));
  recorder.finish({function(fakes)});
  return graph;
}

inline const Node& result_of(const Graph& graph) { return *graph.last()->inputs().front().value; }

/// The names of the nodes that call something, separated by spaces.
inline std::string calls(const Graph& graph) {
  std::string names;
  for (const Node& node : graph.nodes()) {
    if (node.opcode() == Opcode::CallFunction)
      names += (names.empty() ? "" : " ") + node.name().str();
  }
  return names;
}

}  // namespace fxx::testing
