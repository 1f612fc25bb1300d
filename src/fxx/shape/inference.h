// The context in which operators may run on fake tensors.
#pragma once

#include <c10/core/DispatchKey.h>

#include <memory>
#include <utility>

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

}  // namespace fxx
