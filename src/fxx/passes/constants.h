// The passes that need the values of the weights, and the graph that they work on. It is
// functional, and each of its nodes has a value.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <unordered_map>

#include "fxx/ir/graph.h"
#include "fxx/passes/effects.h"

namespace fxx {

/// A graph, and the tensors of those of its inputs that never change.
struct GraphWithConstants {
  /// Undefined unless the argument is such an input.
  at::Tensor find(const Argument& argument) const;
  /// It takes one of the `known` tensors instead, if that has the same bytes.
  Node* add(std::string_view name, const at::Tensor& tensor);
  /// Adds a call before `place`, with its origin, and with its value unless one is given.
  Node* call_before(Node& place, std::string_view op, Arguments args, const Value* value = nullptr);

  Graph& graph;
  std::unordered_map<const Node*, at::Tensor> tensors;
  std::span<const at::Tensor> known;  ///< The constants of other variants of the program.
};

/// The argument at a position of the operator's schema, wherever the call has it, or its default.
Argument argument_at(const Node& node, size_t position);
bool is_none(const Argument& argument);

/// By id, the nodes that give the same on every run. `is_constant` is asked about the others in
/// order, once all their inputs are: about inputs and attributes, and about pure calls.
std::vector<bool> find_constants(const Graph& graph, EffectAnalysis& effects,
                                 c10::function_ref<bool(const Node&)> is_constant);

/// A batch norm in inference is `(x - mean) * scale + bias`, for each channel.
struct BatchNorm {
  at::Tensor weight;  ///< It and the bias may be undefined.
  at::Tensor bias;
  at::Tensor mean;
  at::Tensor variance;
  double epsilon;

  at::Tensor scale() const;
  /// The bias of a layer that has taken in the norm. Its own may be undefined.
  at::Tensor folded_bias(const at::Tensor& layer_bias) const;
};

/// Computes the pure calls whose inputs are all constants.
void fold_constants(GraphWithConstants& program);
/// Gives each operation that has several spellings the one that later passes know.
void canonicalize(GraphWithConstants& program);
/// Folds each batch norm into the layer before it, or else makes it a product and a sum.
void fold_batch_norms(GraphWithConstants& program);
/// Makes one wide linear layer of those that read the same input.
void merge_linears(GraphWithConstants& program);

}  // namespace fxx
