#include "fxx/shape/symbolic.h"

#include "fxx/ir/refusal.h"
#include "fxx/shape/inference.h"

namespace fxx {
namespace {

const Symbolic& downcast(const c10::SymNodeImpl* node) {
  const auto* ours = dynamic_cast<const Symbolic*>(node);
  if (ours == nullptr) refuse(Reason::UnsupportedCall, "a symbolic number of another tracer");
  return *ours;
}

const Expr* expr_in(const std::shared_ptr<ExprPool>& pool, const Symbolic& number) {
  if (number.pool() != pool) refuse(Reason::UnsupportedCall, "a number from another recording");
  return number.expr();
}

[[noreturn]] void undecided(Reason reason) {
  // Inside an operator this is not final yet: its meta kernel may manage without the value.
  if (Inference::current() != nullptr) throw Refusal(reason);
  refuse(reason);
}

}  // namespace

c10::Scalar Symbolic::scalar(const std::shared_ptr<ExprPool>& pool, const Expr* expr) {
  if (expr->constant) return *expr->constant;
  const Node node = c10::make_intrusive<Symbolic>(pool, expr);
  if (expr->kind == NumberKind::Bool) return c10::SymBool(node);
  if (expr->kind == NumberKind::Int) return c10::SymInt(node);
  return c10::SymFloat(node);
}

const Symbolic& Symbolic::of(const c10::Scalar& number) {
  // `number` keeps the node alive after the temporaries here are gone.
  if (number.isSymInt()) return downcast(number.toSymInt().toSymNodeImplUnowned());
  if (number.isSymFloat()) return downcast(number.toSymFloat().toSymNodeImplUnowned());
  return downcast(number.toSymBool().toSymNodeImplUnowned());
}

Symbolic::Node Symbolic::apply(Builtin op) const { return with(pool_->apply(op, expr_)); }

Symbolic::Node Symbolic::apply(Builtin op, const Node& other) const {
  return with(pool_->apply(op, expr_, expr_in(pool_, downcast(other.get()))));
}

Symbolic::Node Symbolic::sym_ite(const Node& then, const Node& otherwise) {
  if (expr_->decide() || !then->is_int()) return bool_() ? then : otherwise;
  return otherwise->add(then->sub(otherwise)->mul(clone()));
}

int64_t Symbolic::int_() {
  if (expr_->constant) return expr_->constant->toLong();
  if (expr_->range.low != expr_->range.high) undecided(Reason::NumberFromData);
  return static_cast<int64_t>(expr_->range.low);
}

bool Symbolic::bool_() {
  const std::optional<bool> truth = expr_->decide();
  if (!truth) undecided(Reason::BranchOnData);
  return *truth;
}

double Symbolic::guard_float(const char* /*file*/, int64_t /*line*/) {
  if (!expr_->constant) undecided(Reason::NumberFromData);
  return expr_->constant->toDouble();
}

bool Symbolic::expect_true(const char* /*file*/, int64_t /*line*/) {
  if (const std::optional<bool> truth = expr_->decide()) return *truth;
  pool_->assume(expr_);
  return true;
}

std::optional<int64_t> Symbolic::constant_int() {
  if (!expr_->constant || !is_int()) return std::nullopt;
  return expr_->constant->toLong();
}

std::optional<bool> Symbolic::constant_bool() {
  if (!expr_->constant || !is_bool()) return std::nullopt;
  return expr_->constant->toBool();
}

c10::Scalar evaluate_symbolic(Builtin op, const c10::Scalar& a, const c10::Scalar& b) {
  if (!a.isSymbolic() && !b.isSymbolic()) return evaluate(op, a, b);
  const std::shared_ptr<ExprPool>& pool = Symbolic::of(a.isSymbolic() ? a : b).pool();
  const auto expr = [&](const c10::Scalar& number) {
    return number.isSymbolic() ? expr_in(pool, Symbolic::of(number)) : pool->constant(number);
  };
  return Symbolic::scalar(pool, pool->apply(op, expr(a), info(op).arity == 2 ? expr(b) : nullptr));
}

}  // namespace fxx
