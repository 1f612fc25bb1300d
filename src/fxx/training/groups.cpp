#include "fxx/training/groups.h"

#include <c10/core/Contiguity.h>

#include <algorithm>
#include <ranges>

#include "fxx/ops/traits.h"

namespace fxx::training {
namespace {

/// A group hands over all its gradients at once. With this many bytes of them, the size of a bucket
/// of `DistributedDataParallel`, communication still overlaps with the rest of the backward pass.
constexpr size_t kMostGradientBytes = size_t{25} << 20;
constexpr size_t kNoGroup = -1;

bool can_be_result(const Node& node) {
  const Operator* op = operator_of(node);
  const TensorSpec* spec = node.value.tensor();
  return op != nullptr && !may_alias(*op) && !op->schema().is_mutable() && spec != nullptr &&
         spec->storage_offset == 0 &&
         c10::_compute_non_overlapping_and_dense(c10::asIntArrayRefUnchecked(spec->sizes),
                                                 c10::asIntArrayRefUnchecked(spec->strides));
}

size_t gradient_bytes(const Node& node) {
  size_t bytes = 0;
  for (const Use& use : node.inputs()) {
    const TensorSpec* spec = use.value->value.tensor();
    if (!use.value->is_call() && spec != nullptr && spec->requires_grad)
      bytes += c10::multiply_integers(c10::asIntArrayRefUnchecked(spec->sizes)) *
               c10::elementSize(spec->dtype);
  }
  return bytes;
}

/// The one that all its users are in.
size_t group_of_users(const Node& node, const std::vector<size_t>& group_of) {
  size_t group = node.uses().empty() ? kNoGroup : group_of[(*node.uses().begin()).user->id()];
  for (const Use& use : node.uses()) {
    if (group_of[use.user->id()] != group) group = kNoGroup;
  }
  return group;
}

}  // namespace

std::vector<Region> find_groups(const Graph& graph) {
  std::vector<size_t> group_of(graph.id_limit(), kNoGroup);
  std::vector<size_t> bytes;
  for (const Node& node : graph.nodes_backwards()) {
    if (!node.is_call()) continue;
    size_t group = group_of_users(node, group_of);
    const bool is_full = group != kNoGroup && bytes[group] > kMostGradientBytes;
    if (can_be_result(node) &&
        (group == kNoGroup || (is_full && node.value.tensor()->requires_grad))) {
      group = bytes.size();
      bytes.push_back(0);
    }
    group_of[node.id()] = group;
    if (group != kNoGroup) bytes[group] += gradient_bytes(node);
    // A group takes only tensors.
    if (group != kNoGroup || node.value.items() == nullptr) continue;
    for (const Use& use : node.uses()) group_of[use.user->id()] = kNoGroup;
  }
  std::vector<Region> groups(bytes.size());
  for (Node& node : graph.nodes()) {
    if (const size_t group = group_of[node.id()]; group != kNoGroup)
      groups[bytes.size() - 1 - group].nodes.push_back(&node);
  }
  return groups;
}

bool is_written(const Node& input) {
  for (const Use& use : input.uses()) {
    for (const size_t position : written_arguments(*use.user)) {
      if (given_argument(*use.user, position)->node() == &input) return true;
    }
  }
  return false;
}

}  // namespace fxx::training
