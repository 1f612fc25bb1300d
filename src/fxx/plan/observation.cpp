#include "fxx/plan/observation.h"

#include <c10/core/Contiguity.h>

#include <algorithm>

#include "fxx/ops/traits.h"
#include "fxx/passes/grouped_heads.h"
#include "fxx/plan/partition.h"
#include "fxx/record/heap_trimming.h"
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

bool is_same(const Value& a, const Value& b) {
  if (a.items() != nullptr && b.items() != nullptr)
    return std::ranges::equal(*a.items(), *b.items(), is_same);
  if (a.number() != nullptr && b.number() != nullptr)
    return same_argument(c10::IValue(*a.number()), c10::IValue(*b.number()));
  const auto [x, y] = std::pair(a.tensor(), b.tensor());
  if (x == nullptr || y == nullptr) return x == y;
  return x->dtype == y->dtype && x->sizes == y->sizes && x->strides == y->strides;
}

/// Whether a plan can make such a tensor: it begins its memory, and has neither gaps nor overlap.
bool fills_memory(const TensorSpec& spec) {
  const c10::IntArrayRef sizes = c10::asIntArrayRefUnchecked(spec.sizes);
  const c10::IntArrayRef strides = c10::asIntArrayRefUnchecked(spec.strides);
  return spec.storage_offset == 0 && c10::_compute_non_overlapping_and_dense(sizes, strides);
}

}  // namespace

Observation::Observation(const Graph& region, const Stack& inputs, const Values* earlier)
    : region_(region), earlier_(earlier), values_(region.id_limit()), seen_(region.id_limit()) {
  const Node* node = region.root();
  for (const c10::IValue& input : inputs) {
    node = node->next();
    note_value(*node, input);
    Seen& seen = seen_[node->id()];
    Node* copy = graph_->placeholder(node->name().str());
    open_inputs_.push_back(seen.is_open);
    if (!seen.is_open) copy->value = values_[node->id()];
    seen.copy = input.isScalar() && !seen.is_open ? Argument(input) : copy;
  }
}

bool Observation::reads_open(const Node& node) const {
  return earlier_ != nullptr && std::ranges::any_of(node.inputs(), [&](auto& use) {
           return seen_[use.value->id()].is_open;
         });
}

Node* Observation::copy_of(const Node& node) {
  Node* copy = graph_->copy(node, [&](Node* input) { return seen_[input->id()].copy; });
  copy->value = {};
  return copy;
}

void Observation::note_value(const Node& node, const c10::IValue& value) {
  values_[node.id()] = value_of(value);
  seen_[node.id()].is_open =
      earlier_ != nullptr && !is_same(values_[node.id()], (*earlier_)[node.id()]);
  for_each_tensor(value, [&](const at::Tensor& tensor) {
    seen_[node.id()].storages.push_back(tensor.storage().getWeakStorageImpl());
    if (tensor.requires_grad()) {
      trim_heap_after(tensor);
      activation_bytes_ += node.is_call() ? static_cast<int64_t>(tensor.nbytes()) : 0;
    }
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
    note_number(node, results[0]);
  } else if (!results.empty()) {
    note_call(node, results.size() == 1 ? results[0] : c10::ivalue::Tuple::create(results));
  } else if (reads_open(node)) {
    copy_of(node);
  }
}

void Observation::note_number(const Node& node, const c10::IValue& number) {
  static const Operator& expect = Operator::named("fxx::expect");
  note_value(node, number);
  Seen& seen = seen_[node.id()];
  seen.copy = seen.is_open ? Argument(copy_of(node)) : number;
  if (!seen.is_open && reads_open(node))
    graph_->call(&expect, {graph_->call(Builtin::Eq, {copy_of(node), number})});
}

void Observation::note_call(const Node& node, const c10::IValue& result) {
  Seen& seen = seen_[node.id()];
  Node* copy = copy_of(node);
  note_value(node, result);
  if (!seen.is_open) copy->value = values_[node.id()];
  seen.copy = copy;
  if (builtin_of(node) == Builtin::GetItem) {
    seen.is_view = seen_[node.args()[0].node()->id()].is_view;
  } else if (is_bookkeeping(node)) {
    note_bookkeeping(node);
  } else if (const Operator* pure = pure_operator_of(node); pure != operator_of(node)) {
    graph_->retarget(*copy, Opcode::CallFunction, pure);
    made_.in_place.push_back(copy);
    note_write(node);
  } else {
    for (const Use& use : node.inputs()) {
      // What is a copy at these sizes may be a view at others.
      const bool may_share = reads_open(node) && pure != nullptr && may_alias(*pure);
      if (may_share || share_memory(node, *use.value))
        seen.is_view = seen_[use.value->id()].has_view = true;
    }
  }
}

/// The write will come at the end of the region, which another view of that memory would show.
void Observation::note_bookkeeping(const Node& node) {
  made_.writes_inputs = true;
  for (const size_t position : written_arguments(node)) {
    const Node& target = *given_argument(node, position)->node();
    for (const Node* input = region_.root()->next(); input->opcode() == Opcode::Placeholder;
         input = input->next()) {
      if (input != &target && share_memory(*input, target))
        obstacle_ = c10::str("'", node.name().str(), "' has to write in place");
    }
  }
}

/// Its twin would promote the dtype, and would not show through a view.
void Observation::note_write(const Node& node) {
  const Seen& target = seen_[node.args()[0].node()->id()];
  const c10::ScalarType dtype = values_[node.id()].tensor()->dtype;
  const bool promotes = std::ranges::any_of(node.inputs(), [&](const Use& use) {
    const TensorSpec* input = values_[use.value->id()].tensor();
    return input != nullptr && c10::promoteTypes(input->dtype, dtype) != dtype;
  });
  if (target.is_view || target.has_view || target.is_open || promotes)
    obstacle_ = c10::str("'", node.name().str(), "' has to write in place");
}

Specialization Observation::finish() && {
  trim_heap_after_freeing(activation_bytes_);  // The backward pass would add to their holes.
  TORCH_CHECK(obstacle_.empty(), obstacle_);
  Specialization made = std::move(made_);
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
    if (const TensorSpec* spec = values_[node.id()].tensor(); !seen.storages.empty()) {
      TORCH_CHECK(spec != nullptr && (seen.is_open || fills_memory(*spec)) &&
                      storages.insert(seen.storages[0]._unsafe_get_target()).second,
                  "'", node.name().str(), "' is a part of a larger tensor");
    }
    made.bases.push_back(&node);
    results.push_back(seen.copy);
  }
  std::ranges::reverse(made.views);
  graph_->output(std::move(results));
  std::vector<Value> by_copy(graph_->id_limit());
  for (size_t id = 0; id < seen_.size(); ++id) {
    if (const Node* copy = seen_[id].copy.node()) by_copy[copy->id()] = values_[id];
  }
  share_repeated_heads(*graph_,
                       [&](const Node& copy) -> const Value& { return by_copy[copy.id()]; });
  made.program = Program::of(graph_);
  return made;
}

}  // namespace fxx::plan
