// Runs operators on fake tensors. A call's results come from the first of these that applies:
//
//   1. a native rule (rule.h);
//   2. the operator's composite kernel, or the C++ shape function of a structured operator;
//   3. its meta kernel (meta_kernel.cpp).
//
// Those may fail on symbolic sizes. Such a call is probed with static ones (probe.h), and a size
// rule spares the guessing where an operator is common.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/DispatchKeySet.h>

#include "fxx/ir/target.h"
#include "fxx/shape/expr.h"

namespace fxx {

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
