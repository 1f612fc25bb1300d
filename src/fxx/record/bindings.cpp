#include "fxx/record/bindings.h"

namespace fxx {

Node* Bindings::node_of(const at::TensorBase& fake) const {
  const auto found = bindings_.find(fake.unsafeGetTensorImpl());
  return found != bindings_.end() && !found->second.node->erased() ? found->second.node : nullptr;
}

void Bindings::bind(const at::TensorBase& fake, Node* node) {
  const auto [entry, is_new] = bindings_.emplace(
      fake.unsafeGetTensorImpl(), Binding{decltype(Binding::pin)(fake.getIntrusivePtr()), node});
  if (!is_new) moves_.push_back({entry->first, std::exchange(entry->second.node, node), node});
}

void Bindings::move_back(size_t count, c10::function_ref<bool(const Node&, const Node&)> should) {
  for (size_t i = moves_.size(); i-- > count;) {
    const auto& [tensor, from, to] = moves_[i];
    Node*& now = bindings_.at(tensor).node;
    if (now == to && should(*from, *to)) now = from;
  }
}

void Bindings::forget_cached_sizes() {
  for (const auto& [address, binding] : bindings_) {
    const auto tensor = binding.pin.lock();
    if (!tensor.defined() || !tensor->has_symbolic_sizes_strides()) continue;
    tensor->set_sizes_and_strides(Sizes(tensor->sym_sizes()), Sizes(tensor->sym_strides()),
                                  tensor->sym_storage_offset());
  }
}

}  // namespace fxx
