// Which node holds each fake tensor.
#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/util/flat_hash_map.h>

#include "fxx/ir/graph.h"

namespace fxx {

/// A weak reference keeps the address from being reused without keeping the object alive.
template <class Impl, class Null = c10::detail::intrusive_target_default_null_type<Impl>>
using Pin = c10::weak_intrusive_ptr<Impl, Null>;

class Bindings {
 public:
  /// Null if there is none.
  Node* node_of(const at::TensorBase& fake) const;
  /// An operator that returns its argument moves that tensor to its own node.
  void bind(const at::TensorBase& fake, Node* node);

  size_t move_count() const { return moves_.size(); }
  /// Takes back those moves since an earlier count for which `should(from, to)` holds.
  void move_back(size_t count, c10::function_ref<bool(const Node&, const Node&)> should);
  /// A tensor caches what a kernel has asked of its sizes, which may rest on a dropped assumption.
  void forget_cached_sizes();

 private:
  struct Binding {
    Pin<c10::TensorImpl, c10::UndefinedTensorImpl> pin;
    Node* node;
  };
  struct Move {
    const c10::TensorImpl* tensor;
    Node* from;
    Node* to;
  };

  ska::flat_hash_map<const c10::TensorImpl*, Binding> bindings_;
  std::vector<Move> moves_;
};

}  // namespace fxx
