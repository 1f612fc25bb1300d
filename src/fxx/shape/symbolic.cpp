#include "fxx/shape/symbolic.h"

#include <c10/core/Contiguity.h>
#include <c10/core/MemoryFormat.h>
#include <c10/util/DimVector.h>
#include <c10/util/ScopeExit.h>

#include "fxx/ir/refusal.h"
#include "fxx/shape/infer.h"

namespace fxx {
namespace {

const Symbolic& downcast(const c10::SymNodeImpl* node) {
  if (typeid(*node) != typeid(Symbolic))
    refuse(Reason::UnsupportedCall, "a symbolic number of another tracer");
  return static_cast<const Symbolic&>(*node);
}

const Expr* expr_in(const std::shared_ptr<ExprPool>& pool, const Symbolic& number) {
  if (number.pool() != pool) refuse(Reason::UnsupportedCall, "a number from another recording");
  return number.original();
}

[[noreturn]] void undecided(const Expr& expr) {
  const Reason reason =
      expr.kind == NumberKind::Bool ? Reason::BranchOnData : Reason::NumberFromData;
  // Inside an operator this is not final yet: its results may be found without the value.
  if (Inference::current() != nullptr) throw Refusal(reason);
  refuse(reason);
}

/// A condition on data, such as `hits + n == 0`, may be open only because an input could be empty.
/// It is then assumed not to be, as the example is not.
std::optional<bool> decide_unless_empty(ExprPool& pool, const Expr* condition) {
  std::vector<const Expr*> symbols;
  condition->collect_symbols(symbols);
  const auto decide = [&] {
    for (const Expr* symbol : symbols) {
      if (symbol->kind != NumberKind::Int) continue;
      const Expr* is_positive = pool.apply(Builtin::Lt, pool.constant(0), symbol);
      if (!is_positive->constant && is_positive->example && is_positive->example->toBool())
        pool.assume(is_positive);
    }
    return pool.simplest(condition)->decide();
  };
  {
    const auto restore = c10::make_scope_exit(
        [&, checker = std::exchange(pool.on_assumption, [] {})] { pool.on_assumption = checker; });
    const ExprPool::Trial forgetful(pool);
    if (!decide()) return std::nullopt;
  }
  return decide();
}

/// Typical sizes and strides.
struct Layout {
  Layout(Symbolic::Nodes size_nodes, Symbolic::Nodes stride_nodes) {
    for (size_t d = 0; d < size_nodes.size(); ++d) {
      sizes.push_back(downcast(size_nodes[d].get()).expr()->typical.toLong());
      strides.push_back(downcast(stride_nodes[d].get()).expr()->typical.toLong());
    }
  }
  template <class F>
  bool is(const F& test) const {
    return test(c10::IntArrayRef(sizes), c10::IntArrayRef(strides));
  }

  c10::DimVector sizes;
  c10::DimVector strides;
};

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
  if (expr()->decide() || !then->is_int()) return bool_() ? then : otherwise;
  return otherwise->add(then->sub(otherwise)->mul(clone()));
}

Symbolic::Node Symbolic::divide(Builtin op, const Node& other) const {
  const Expr* divisor = pool_->simplest(expr_in(pool_, downcast(other.get())));
  // A kernel sees to a divisor of zero itself. For the program it must still raise.
  const bool in_kernel = Inference::current() != nullptr;
  const bool may_cancel = !divisor->constant && (in_kernel || divisor->example);
  const Expr* quotient = may_cancel ? pool_->exact_quotient(expr_, divisor) : nullptr;
  if (quotient == nullptr) return apply(op, other);
  const Node is_usable = with(pool_->apply(Builtin::Ne, divisor, pool_->constant(0)));
  if (!in_kernel && !is_usable->expect_true(__FILE__, __LINE__)) return apply(op, other);
  return with(op == Builtin::Mod ? pool_->constant(0) : quotient);
}

c10::Scalar Symbolic::fix() const {
  const Expr* now = expr();
  if (now->constant) return *now->constant;
  std::optional<c10::Scalar> example = now->example;
  if (example && pool_->on_decision) pool_->on_decision(*now);
  if (!example && now->kind == NumberKind::Bool && Inference::current() == nullptr &&
      pool_->asserted_truth) {
    example = pool_->asserted_truth();
    if (const auto truth = example ? std::nullopt : decide_unless_empty(*pool_, now)) return *truth;
  }
  if (!example) undecided(*now);
  const c10::Scalar value = *example;
  if (now->kind != NumberKind::Bool) {
    const Expr* same = pool_->apply(Builtin::Eq, now, pool_->constant(value));
    if (same->example && !same->example->toBool()) undecided(*now);  // NaN
    if (!same->constant) pool_->assume(same);
  } else {
    pool_->assume(value.toBool() ? now : pool_->apply(Builtin::Not, now));
  }
  return value;
}

c10::Scalar Symbolic::needed() const {
  const Expr* now = expr();
  // Kernels ask this before they divide, as for the -1 of a view.
  const bool is_not_empty = now->op == Builtin::Ne && now->b->range == Range{0, 0} &&
                            now->example && now->example->toBool();
  if (!now->constant && !is_not_empty && Inference::current() != nullptr) undecided(*now);
  return fix();
}

bool Symbolic::expect_true(const char* /*file*/, int64_t /*line*/) {
  const Expr* now = expr();
  if (const std::optional<bool> truth = now->decide()) return *truth;
  if (now->example && !now->example->toBool()) return false;
  pool_->assume(now);
  return true;
}

std::optional<int64_t> Symbolic::constant_int() {
  const std::optional<c10::Scalar>& value = expr()->constant;
  return value && is_int() ? std::optional(value->toLong()) : std::nullopt;
}

std::optional<bool> Symbolic::constant_bool() {
  return is_bool() ? expr()->decide() : std::nullopt;
}

Symbolic::Node Symbolic::is_contiguous(Nodes sizes, Nodes strides) {
  const Layout layout(sizes, strides);
  return wrap_bool(c10::_compute_contiguous<int64_t>(layout.sizes, layout.strides, /*numel=*/1));
}

Symbolic::Node Symbolic::is_channels_last_contiguous_2d(Nodes sizes, Nodes strides) {
  return wrap_bool(Layout(sizes, strides).is(c10::_compute_channels_last_contiguous_2d<int64_t>));
}

Symbolic::Node Symbolic::is_channels_last_contiguous_3d(Nodes sizes, Nodes strides) {
  return wrap_bool(Layout(sizes, strides).is(c10::_compute_channels_last_contiguous_3d<int64_t>));
}

Symbolic::Node Symbolic::is_channels_last_strides_2d(Nodes sizes, Nodes strides) {
  const Layout layout(sizes, strides);
  return wrap_bool(c10::is_channels_last_strides_2d(layout.sizes, layout.strides));
}

Symbolic::Node Symbolic::is_channels_last_strides_3d(Nodes sizes, Nodes strides) {
  const Layout layout(sizes, strides);
  return wrap_bool(c10::is_channels_last_strides_3d(layout.sizes, layout.strides));
}

Symbolic::Node Symbolic::is_non_overlapping_and_dense(Nodes sizes, Nodes strides) {
  return wrap_bool(Layout(sizes, strides).is(c10::_compute_non_overlapping_and_dense<int64_t>));
}

int64_t fixed(const c10::SymInt& number) {
  if (const std::optional<int64_t> value = number.maybe_as_int()) return *value;
  return downcast(number.toSymNodeImplUnowned()).fix().toLong();
}

bool decided(const c10::SymBool& condition) {
  if (const std::optional<bool> truth = condition.maybe_as_bool()) return *truth;
  return downcast(condition.toSymNodeImplUnowned()).fix().toBool();
}

const Expr* expr_of(const c10::SymInt& number) {
  return number.maybe_as_int() ? nullptr : downcast(number.toSymNodeImplUnowned()).expr();
}

const Expr* original_expr_of(const c10::SymInt& number) {
  if (!number.is_heap_allocated()) return nullptr;
  const c10::SymNodeImpl* node = number.toSymNodeImplUnowned();
  return typeid(*node) == typeid(Symbolic) ? downcast(node).original() : nullptr;
}

int64_t typical(const c10::SymInt& number) {
  const Expr* expr = expr_of(number);
  return expr != nullptr ? expr->typical.toLong() : number.expect_int();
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
