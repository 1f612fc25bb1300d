#include "fxx/plan/observation.h"

#include <c10/core/Contiguity.h>

#include <algorithm>

#include "fxx/ops/traits.h"
#include "fxx/plan/partition.h"
#include "fxx/shape/tensors.h"

namespace fxx::plan {
namespace {

Value value_of(const c10::IValue& value) {
  if (value.isScalar()) return Value(value.toScalar());
  if (value.isTensor() && value.toTensor().defined())
    return Value(TensorSpec::of(value.toTensor()));
  if (!value.isList() && !value.isTuple()) return {};
  std::vector<Value> items;
  std::ranges::transform(elements_of(value), std::back_inserter(items), value_of);
  return Value(std::move(items));
}

/// Whether a plan can make such a tensor: it begins its memory, and has neither gaps nor overlap.
bool fills_memory(const TensorSpec& spec) {
  const c10::IntArrayRef sizes = c10::asIntArrayRefUnchecked(spec.sizes);
  const c10::IntArrayRef strides = c10::asIntArrayRefUnchecked(spec.strides);
  return spec.storage_offset == 0 && c10::_compute_non_overlapping_and_dense(sizes, strides);
}

}  // namespace

Observation::Observation(const Graph& region, const Stack& inputs)
    : region_(region), seen_(region.id_limit()) {
  const Node* node = region.root();
  for (const c10::IValue& input : inputs) {
    node = node->next();
    Node* copy = graph_->placeholder(node->name().str());
    copy->value = value_of(input);
    seen_[node->id()].copy = input.isScalar() ? Argument(input) : copy;
    note_value(*node, input);
  }
}

void Observation::note_value(const Node& node, const c10::IValue& value) {
  for_each_tensor(value, [&](const at::Tensor& tensor) {
    seen_[node.id()].storages.push_back(tensor.storage().getWeakStorageImpl());
    if (!tensor.is_cpu() || tensor.is_neg() || tensor._is_zerotensor())
      obstacle_ = c10::str("'", node.name().str(), "' is no plain tensor on the CPU");
  });
}

bool Observation::share_memory(const Node& a, const Node& b) const {
  return std::ranges::any_of(seen_[a.id()].storages, [&](const auto& storage) {
    return std::ranges::count(seen_[b.id()].storages, storage) > 0;
  });
}

void Observation::note(const Node& node, const Stack& results) {
  if (results.size() == 1 && results[0].isScalar()) {
    seen_[node.id()].copy = results[0];
  } else if (!results.empty()) {
    note_call(node, results.size() == 1 ? results[0] : c10::ivalue::Tuple::create(results));
  }
}

void Observation::note_call(const Node& node, const c10::IValue& result) {
  Seen& seen = seen_[node.id()];
  Node* copy = graph_->copy(node, [&](Node* input) { return seen_[input->id()].copy; });
  copy->value = value_of(result);
  seen.copy = copy;
  note_value(node, result);
  if (builtin_of(node) == Builtin::GetItem) {
    seen.is_view = seen_[node.args()[0].node()->id()].is_view;
  } else if (const Operator* pure = pure_operator_of(node); pure != operator_of(node)) {
    graph_->retarget(*copy, Opcode::CallFunction, pure);
    note_write(node);
  } else {
    for (const Use& use : node.inputs()) {
      if (share_memory(node, *use.value)) seen.is_view = seen_[use.value->id()].has_view = true;
    }
  }
}

/// Its twin would promote the dtype, and would not show through a view.
void Observation::note_write(const Node& node) {
  const Seen& target = seen_[node.args()[0].node()->id()];
  const c10::ScalarType dtype = target.copy.node()->value.tensor()->dtype;
  const bool promotes = std::ranges::any_of(node.inputs(), [&](const Use& use) {
    const Node* input = seen_[use.value->id()].copy.node();
    return input != nullptr && c10::promoteTypes(input->value.tensor()->dtype, dtype) != dtype;
  });
  if (target.is_view || target.has_view || promotes)
    obstacle_ = c10::str("'", node.name().str(), "' has to write in place");
}

Specialization Observation::finish() && {
  TORCH_CHECK(obstacle_.empty(), obstacle_);
  Specialization made;
  std::vector<bool> is_needed(region_.id_limit());
  ska::flat_hash_set<const c10::StorageImpl*> storages;
  Arguments results;
  for (Node& node : region_.nodes_backwards()) {
    const Seen& seen = seen_[node.id()];
    const bool is_output = node.opcode() == Opcode::Output;
    if (!is_output && (!is_needed[node.id()] || !node.is_call())) continue;
    if (is_output || seen.is_view) {
      made.views.push_back(&node);
      for (const Use& use : node.inputs()) is_needed[use.value->id()] = true;
      continue;
    }
    if (const Node* copy = seen.copy.node(); copy != nullptr && !seen.storages.empty()) {
      TORCH_CHECK(copy->value.tensor() && fills_memory(*copy->value.tensor()) &&
                      storages.insert(seen.storages[0]._unsafe_get_target()).second,
                  "'", node.name().str(), "' is a part of a larger tensor");
    }
    made.bases.push_back(&node);
    results.push_back(seen.copy);
  }
  std::ranges::reverse(made.views);
  graph_->output(std::move(results));
  made.program = Program::of(graph_);
  return made;
}

}  // namespace fxx::plan
