// Tensors that a program computes from literals alone, such as `torch.arange(4) * 2`.
//
// Their values are the same on every call, so the program may branch on them. Nothing is computed
// until it asks for one: until then their operators only queue up.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/flat_hash_map.h>

#include "fxx/ir/target.h"

namespace fxx {

class Literals {
 public:
  /// Takes note of a recorded call. Real tensors among `arguments` count as literals.
  void observe(const Operator& op, const Stack& arguments, const Stack& results);
  /// Something unknown may write to `tensor`.
  void forget(const at::Tensor& tensor);
  void forget_all() { known_.clear(); }

  bool all_known(c10::ArrayRef<c10::IValue> values) const;
  /// Calls `op` on the real values of `arguments`, which must all be known.
  Stack evaluate(const Operator& op, c10::ArrayRef<c10::IValue> arguments);

 private:
  struct Pending {
    const Operator* op;
    Stack arguments;
    Stack results;
  };
  Stack to_tokens(c10::ArrayRef<c10::IValue> values);
  Stack call_on_values(const Operator& op, const Stack& tokens) const;

  /// By storage, since a write through any view changes them all.
  ska::flat_hash_set<const c10::StorageImpl*> known_;
  /// A private alias stands for each fake tensor, because PyTorch's factories copy a result that
  /// has a second owner. The recorder keeps the addresses of the originals from being reused.
  ska::flat_hash_map<const c10::TensorImpl*, at::Tensor> tokens_;
  std::vector<Pending> calls_;
  size_t evaluated_ = 0;
  ska::flat_hash_map<const c10::TensorImpl*, at::Tensor> values_;
};

}  // namespace fxx
