// The rewriting rules of `ExprPool`. Floats have none: with NaN about, not even `x == x` holds.
#pragma once

#include "fxx/shape/expr.h"

namespace fxx {

class Simplifier {
 public:
  explicit Simplifier(ExprPool& pool) : pool_(pool) {}

  /// The normal form of an application, or null to keep it as it is.
  const Expr* simplify(Builtin op, const Expr* a, const Expr* b);
  const Expr* exact_quotient(const Expr* a, const Expr* b);
  /// The youngest atom of `sum` and what it is if `sum == value`, or nulls.
  std::pair<const Expr*, const Expr*> solve(const Expr* sum, const Expr* value);

 private:
  static Polynomial terms_of(const Expr* expr);
  const Expr* build(const Polynomial& sum);
  const Expr* build_term(Polynomial::Term term);
  const Expr* atom(Builtin op, const Expr* a, const Expr* b);

  const Expr* logic(Builtin op, const Expr* a, const Expr* b);
  const Expr* arithmetic(Builtin op, const Expr* a, const Expr* b);
  const Expr* multiply(const Expr* a, const Expr* b);
  const Expr* divide(Builtin op, const Expr* a, const Expr* b);
  const Expr* quotient(const Polynomial& dividend, int64_t divisor);
  const Expr* remainder(const Polynomial& dividend, int64_t divisor);
  const Expr* compare(Builtin op, const Expr* a, const Expr* b);
  const Expr* extreme(Builtin op, const Expr* a, const Expr* b);
  Range relaxed_range(const Polynomial& sum);

  ExprPool& pool_;
};

}  // namespace fxx
