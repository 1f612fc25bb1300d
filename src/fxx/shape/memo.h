// Remembers the results of calls. Models repeat their layers, and a composite operator costs many
// times more to run again than to look up.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/DispatchKeySet.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>

#include <string>

#include "fxx/ir/target.h"
#include "fxx/ir/value.h"
#include "fxx/shape/expr.h"

namespace fxx {

/// It keeps only calls whose one result is a new tensor, with no new symbol in its shape.
class ShapeMemo {
 public:
  explicit ShapeMemo(const ExprPool& pool) : pool_(pool) {}

  /// What `infer` gives, or new fake tensors like those it gave for the same call before.
  Stack results(const Operator& op, c10::DispatchKeySet keys, c10::ArrayRef<c10::IValue> arguments,
                c10::function_ref<Stack()> infer);
  void clear() { known_.clear(); }

 private:
  at::Tensor make_result(const TensorSpec& spec);
  bool describe(const c10::IValue& value);
  bool describe(const at::Tensor& tensor);
  void append(int64_t word);
  void append(const c10::SymInt& number);

  const ExprPool& pool_;
  std::string key_;
  /// Lends its `grad_fn` to results. Nothing runs backward through a recording.
  at::Tensor history_;
  ska::flat_hash_map<std::string, std::unique_ptr<const TensorSpec>> known_;
};

}  // namespace fxx
