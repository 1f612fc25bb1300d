// Gives each call of a submodule a graph of its own again.
//
// A graph takes the tensors that the call was given, and then any other value that it read from its
// caller. It returns the call's tensors, and then any other value that was read later. State comes
// from `get_attr` nodes, whose paths, like those of `call_module` nodes, start at the called module
// or else at one of the two names below. A call gives a tuple unless it has just one result.
#pragma once

#include <span>

#include "fxx/record/program.h"

namespace fxx {

constexpr std::string_view kRootAttribute = "_fxx_root";
constexpr std::string_view kOwnerAttribute = "_fxx_owner";

struct ModuleGraph {
  std::string path;
  std::string name;  ///< The path, with `@1` and so on for a later call that has another graph.
  /// Calls with equal graphs share one name. The graphs may still differ in their inputs' shapes.
  std::vector<std::shared_ptr<const Graph>> graphs;
  /// Its index among the program's calls, if its signature is preserved. Then it takes and gives
  /// every leaf, and always a tuple.
  std::optional<size_t> preserved;
  /// For the target of each `call_module` node, the index of what it calls.
  ska::flat_hash_map<Text, size_t> callees;
  bool reads_root = false;
  /// Which inputs and results must keep their sizes, since the model read sizes that follow from
  /// them.
  std::vector<bool> measured_inputs;
  std::vector<bool> measured_results;
  /// The submodules whose operators stand in its branches and loops.
  std::vector<Text> inlined;
};

/// The root comes last. `tensors` tells the state inputs apart: tied ones have the same entry.
/// `set_attribute` is called with a module, a name and a tensor.
std::vector<ModuleGraph> unflatten(const Program& program, std::span<const void* const> tensors,
                                   const Target& set_attribute);

}  // namespace fxx
