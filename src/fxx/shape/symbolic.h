// Presents expressions to libtorch as SymInt, SymFloat and SymBool.
//
// When the program needs a value that is not known, it gets the example's, and the graph checks
// that it is the same. A kernel gets none: the real one will decide for itself, so its results are
// worked out in another way (infer.h), and no call is turned away for the sake of a faster path.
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
  /// The expression as it was made, and as it is after all that has been assumed.
  const Expr* original() const { return expr_; }
  const Expr* expr() const { return pool_->simplest(expr_); }
  /// The value, or else the example's, which is assumed from now on.
  c10::Scalar fix() const;

  Node apply(Builtin op) const;
  Node apply(Builtin op, const Node& other) const;

  bool is_int() override { return expr_->kind == NumberKind::Int; }
  bool is_bool() override { return expr_->kind == NumberKind::Bool; }
  bool is_float() override { return expr_->kind == NumberKind::Float; }

  Node add(const Node& other) override { return apply(Builtin::Add, other); }
  Node sub(const Node& other) override { return apply(Builtin::Sub, other); }
  Node mul(const Node& other) override { return apply(Builtin::Mul, other); }
  Node truediv(const Node& other) override { return apply(Builtin::TrueDiv, other); }
  Node floordiv(const Node& other) override { return divide(Builtin::FloorDiv, other); }
  Node mod(const Node& other) override { return divide(Builtin::Mod, other); }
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

  // Kernels ask these to choose a path or a layout, and typical sizes answer.
  Node is_contiguous(Nodes sizes, Nodes strides) override;
  Node is_channels_last_contiguous_2d(Nodes sizes, Nodes strides) override;
  Node is_channels_last_contiguous_3d(Nodes sizes, Nodes strides) override;
  Node is_channels_last_strides_2d(Nodes sizes, Nodes strides) override;
  Node is_channels_last_strides_3d(Nodes sizes, Nodes strides) override;
  Node is_non_overlapping_and_dense(Nodes sizes, Nodes strides) override;

  int64_t int_() override { return needed().toLong(); }
  bool bool_() override { return needed().toBool(); }
  int64_t guard_int(const char*, int64_t) override { return int_(); }
  bool guard_bool(const char*, int64_t) override { return bool_(); }
  double guard_float(const char*, int64_t) override { return needed().toDouble(); }

  // Their callers have a path for the unknown, which suits any value.
  bool guard_or_false(const char*, int64_t) override { return expr()->decide().value_or(false); }
  bool guard_or_true(const char*, int64_t) override { return expr()->decide().value_or(true); }
  bool statically_known_true(const char*, int64_t) override { return expr()->decide() == true; }
  /// Assumes the condition unless it is false, if only for the example.
  bool expect_true(const char*, int64_t) override;

  bool has_hint() override { return expr()->constant.has_value(); }
  std::optional<int64_t> maybe_as_int() override { return constant_int(); }
  std::optional<int64_t> constant_int() override;
  std::optional<bool> constant_bool() override;
  std::string str() override { return expr()->str(); }

 private:
  c10::Scalar needed() const;
  Node divide(Builtin op, const Node& other) const;
  Node with(const Expr* expr) const { return c10::make_intrusive<Symbolic>(pool_, expr); }

  std::shared_ptr<ExprPool> pool_;
  const Expr* expr_;
};

/// A new symbol for an integer that only the data decides.
inline c10::SymInt unknown_int(const std::shared_ptr<ExprPool>& pool, Range range) {
  return Symbolic::scalar(pool, pool->symbol(NumberKind::Int, range)).toSymInt();
}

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

/// For a rule whose results cannot be told without the value. It fixes it as the program would.
int64_t fixed(const c10::SymInt& number);
bool decided(const c10::SymBool& condition);

/// The simplest expression for a number, or null if it is a plain one.
const Expr* expr_of(const c10::SymInt& number);
/// The same as it was made, whatever was assumed later.
const Expr* original_expr_of(const c10::SymInt& number);
int64_t typical(const c10::SymInt& number);

}  // namespace fxx
