// Collects a program's state: where each tensor lives in the exported module, and its value.
#pragma once

#include <unordered_map>

#include "fxx/export/capture.h"

namespace fxx {

class StateTable {
 public:
  explicit StateTable(Capture& capture);

  /// Makes the owners on the way to a tensor. Their order is that of the module's `state_dict()`.
  void reserve(const std::string& path) { owner_of(path); }
  /// Entries must be added in the order of their placeholders.
  void add(const ModuleTree::Tensor& tensor, const Node* placeholder);
  /// `wanted`, lengthened if that is needed to make it no other tensor's path.
  std::string free_path(std::string wanted) const;

 private:
  size_t owner_of(const std::string& path);

  Capture& capture_;
  std::unordered_map<std::string, size_t> owners_;
};

/// The name of the graph's input for a path: `layers.0.weight` gives `p_layers_0_weight`.
std::string placeholder_name(StateKind kind, std::string_view path);
/// The same for a leaf of the arguments: `batch['ids']` gives `batch_ids`.
std::string placeholder_name(std::string_view path);

}  // namespace fxx
