// Runs operators on fake tensors. A call's results come from the first of these that applies:
//
//   1. a native rule (rule.h);
//   2. the operator's composite kernel, or the C++ shape function of a structured operator;
//   3. its meta kernel, or a trial on the CPU (meta_kernel.cpp).
//
// Those may fail on symbolic sizes. Such a call is probed with static ones (probe.h), and a size
// rule spares the guessing where an operator is common.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/DispatchKey.h>
#include <c10/core/DispatchKeySet.h>

#include <memory>
#include <utility>

#include "fxx/ir/target.h"
#include "fxx/shape/expr.h"

namespace fxx {

/// Above autograd and autocast. The recorder sees operators whole here.
constexpr c10::DispatchKey kRecordKey = c10::DispatchKey::DeferredInit;
/// Below them, and carried by fake tensors. The shape rules are its kernels.
constexpr c10::DispatchKey kShapeKey = c10::DispatchKey::CustomRNGKeyId;

/// Lasts while the results of one recorded operator are worked out on this thread.
class Inference {
 public:
  Inference(std::shared_ptr<ExprPool> pool, bool has_out_arguments);
  Inference(const Inference&) = delete;
  Inference& operator=(const Inference&) = delete;
  ~Inference();

  static Inference* current();

  /// A new symbol for a number or a size that only the data decides.
  c10::Scalar unknown_number(NumberKind kind) const;
  c10::SymInt unknown_size(Range range = {.low = 0}) const;

  /// Whether the user passed `out=` tensors, which may have any shape.
  bool has_out_arguments() const { return has_out_arguments_; }

 private:
  std::shared_ptr<ExprPool> pool_;
  bool has_out_arguments_;
  Inference* outer_;
};

struct Inferred {
  Stack results;
  bool is_probed = false;  ///< Whether their sizes must be checked when the graph runs.
};

/// The fake results of a call that reached `kRecordKey` with the dispatch keys `keys`.
Inferred infer(const Operator& op, c10::DispatchKeySet keys, c10::ArrayRef<c10::IValue> arguments,
               const std::shared_ptr<ExprPool>& pool);

/// Passes on a call that a kernel makes in the course of `infer`.
void infer_nested(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack);

/// Makes `result` require a gradient in the way of an operator's result, which is no leaf.
void make_differentiable(const at::Tensor& result);

/// Puts the rules into the dispatcher, once. Throws if another library holds `kShapeKey`.
void register_shape_rules();

}  // namespace fxx
