// An exported program: its graph, and how a module's state and a call's arguments feed it.
//
// The graph's inputs are the entries of `state` and then those of `inputs`. Its results are the new
// values of the state in `rebound`, and then the leaves of `output`.
#pragma once

#include "fxx/export/module_tree.h"
#include "fxx/export/pytree.h"
#include "fxx/ir/graph.h"
#include "fxx/record/modes.h"
#include "fxx/record/sensitivity.h"
#include "fxx/runtime/executor.h"

namespace fxx {

/// The names that `forward` gives to positional arguments.
struct PositionalNames {
  std::vector<std::string> named;
  std::string rest;  ///< Of `*args`.

  std::string at(size_t index) const {
    return index < named.size() ? named[index]
                                : rest + '[' + std::to_string(index - named.size()) + ']';
  }
};

struct Program {
  /// A submodule that holds state or leads to some. The first is the root; parents come first.
  struct Owner {
    size_t parent;
    py::str name;
  };
  struct State {
    StateKind kind;
    bool persistent;
    py::str path;
    size_t owner;
    py::str name;
    const Node* placeholder;
  };
  /// A leaf of the arguments.
  struct Input {
    std::string path;
    const Node* placeholder;
    py::object type;
    py::object constant;  ///< The value that it must have, unless it is a tensor.
  };

  std::shared_ptr<const Graph> graph;
  std::vector<Owner> owners;
  std::vector<State> state;
  std::vector<size_t> rebound;

  PositionalNames positional;
  std::vector<TreeSpec> arguments;  ///< Each has its parameter's name as its path.
  std::vector<Input> inputs;
  TreeSpec output;

  Sensitivity sensitivity;
  ModeStates modes;

  /// Made on first use, with the GIL held.
  const Executor& executor() const {
    if (!lazy_executor) lazy_executor = std::make_shared<Executor>(graph);
    return *lazy_executor;
  }
  mutable std::shared_ptr<const Executor> lazy_executor;
};

}  // namespace fxx
