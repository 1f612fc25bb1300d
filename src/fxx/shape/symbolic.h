// Presents expressions to libtorch as SymInt, SymFloat and SymBool.
#pragma once

#include <c10/core/SymNodeImpl.h>

#include <memory>

#include "fxx/shape/expr.h"

namespace fxx {

class Symbolic final : public c10::SymNodeImpl {
 public:
  using Node = c10::SymNode;
  using Nodes = c10::ArrayRef<Node>;

  Symbolic(std::shared_ptr<ExprPool> pool, const Expr* expr)
      : pool_(std::move(pool)), expr_(expr) {}

  /// A symbolic number, or a plain one if `expr` is a constant.
  static c10::Scalar scalar(const std::shared_ptr<ExprPool>& pool, const Expr* expr);
  /// The node behind a symbolic number. One that fxx did not make is refused.
  static const Symbolic& of(const c10::Scalar& number);

  const std::shared_ptr<ExprPool>& pool() const { return pool_; }
  const Expr* expr() const { return expr_; }

  Node apply(Builtin op) const;
  Node apply(Builtin op, const Node& other) const;

  bool is_int() override { return expr_->kind == NumberKind::Int; }
  bool is_bool() override { return expr_->kind == NumberKind::Bool; }
  bool is_float() override { return expr_->kind == NumberKind::Float; }

  Node add(const Node& other) override { return apply(Builtin::Add, other); }
  Node sub(const Node& other) override { return apply(Builtin::Sub, other); }
  Node mul(const Node& other) override { return apply(Builtin::Mul, other); }
  Node truediv(const Node& other) override { return apply(Builtin::TrueDiv, other); }
  Node floordiv(const Node& other) override { return apply(Builtin::FloorDiv, other); }
  Node mod(const Node& other) override { return apply(Builtin::Mod, other); }
  Node pow(const Node& other) override { return apply(Builtin::Pow, other); }
  Node sym_min(const Node& other) override { return apply(Builtin::Min, other); }
  Node sym_max(const Node& other) override { return apply(Builtin::Max, other); }
  Node eq(const Node& other) override { return apply(Builtin::Eq, other); }
  Node ne(const Node& other) override { return apply(Builtin::Ne, other); }
  Node lt(const Node& other) override { return apply(Builtin::Lt, other); }
  Node le(const Node& other) override { return apply(Builtin::Le, other); }
  Node gt(const Node& other) override { return other->lt(clone()); }
  Node ge(const Node& other) override { return other->le(clone()); }
  Node sym_and(const Node& other) override { return apply(Builtin::And, other); }
  Node sym_or(const Node& other) override { return apply(Builtin::Or, other); }
  Node sym_ite(const Node& then, const Node& otherwise) override;
  Node sym_not() override { return apply(Builtin::Not); }
  Node neg() override { return apply(Builtin::Neg); }
  Node ceil() override { return apply(Builtin::Ceil); }
  Node floor() override { return apply(Builtin::Floor); }
  Node sym_float() override { return apply(Builtin::Float); }

  Node clone() override { return with(expr_); }
  Node wrap_int(int64_t value) override { return with(pool_->constant(value)); }
  Node wrap_float(double value) override { return with(pool_->constant(value)); }
  Node wrap_bool(bool value) override { return with(pool_->constant(value)); }

  // Kernels ask these to choose a faster path, so "no" is always a safe answer.
  Node is_contiguous(Nodes, Nodes) override { return wrap_bool(false); }
  Node is_channels_last_contiguous_2d(Nodes, Nodes) override { return wrap_bool(false); }
  Node is_channels_last_contiguous_3d(Nodes, Nodes) override { return wrap_bool(false); }
  Node is_channels_last_strides_2d(Nodes, Nodes) override { return wrap_bool(false); }
  Node is_channels_last_strides_3d(Nodes, Nodes) override { return wrap_bool(false); }
  Node is_non_overlapping_and_dense(Nodes, Nodes) override { return wrap_bool(false); }

  // These refuse unless the value is known.
  int64_t int_() override;
  bool bool_() override;
  int64_t guard_int(const char*, int64_t) override { return int_(); }
  bool guard_bool(const char*, int64_t) override { return bool_(); }
  double guard_float(const char*, int64_t) override;

  bool guard_or_false(const char*, int64_t) override { return expr_->decide().value_or(false); }
  bool guard_or_true(const char*, int64_t) override { return expr_->decide().value_or(true); }
  bool statically_known_true(const char*, int64_t) override { return expr_->decide() == true; }
  /// Assumes the condition unless it is known to be false.
  bool expect_true(const char*, int64_t) override;

  bool has_hint() override { return expr_->constant.has_value(); }
  std::optional<int64_t> constant_int() override;
  std::optional<bool> constant_bool() override;
  std::string str() override { return expr_->str(); }

 private:
  Node with(const Expr* expr) const { return c10::make_intrusive<Symbolic>(pool_, expr); }

  std::shared_ptr<ExprPool> pool_;
  const Expr* expr_;
};

/// As `evaluate`, for numbers that may be symbolic.
c10::Scalar evaluate_symbolic(Builtin op, const c10::Scalar& a, const c10::Scalar& b = 0);

/// Whether a condition is known to hold. It makes no assumption.
inline bool known(const c10::SymBool& condition) {
  return condition.guard_or_false(__FILE__, __LINE__);
}

/// Whether a condition can hold. If that is undecided, it is checked when the graph runs.
inline bool expect(const c10::SymBool& condition) {
  return condition.expect_true(__FILE__, __LINE__);
}

}  // namespace fxx
