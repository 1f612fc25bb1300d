#include "fxx/shape/expr.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

namespace fxx {
namespace {

constexpr Range kFalse{0, 0};
constexpr Range kTrue{1, 1};
constexpr Range kEither{0, 1};

// Longer products are left as they are, so that building one takes constant time.
constexpr size_t kMaxFactors = 16;
constexpr int kMaxPrintedDepth = 8;

Range widen_inexact(Range range) {
  constexpr double kExact = 0x1p53;
  const auto lower = [](double bound) {
    return bound > -kExact ? std::min(bound, kExact - 1) : -Range::kInfinity;
  };
  return {lower(range.low), -lower(-range.high)};
}

void narrow(const Expr* expr, Range to) {
  expr->range = {std::max(expr->range.low, to.low), std::min(expr->range.high, to.high)};
}

Range truth(bool always, bool never) {
  if (always) return kTrue;
  return never ? kFalse : kEither;
}

NumberKind result_kind(Builtin op, const Expr* a, const Expr* b) {
  switch (op) {
    case Builtin::Eq:
    case Builtin::Ne:
    case Builtin::Lt:
    case Builtin::Le:
    case Builtin::And:
    case Builtin::Or:
    case Builtin::Not: return NumberKind::Bool;
    case Builtin::TrueDiv:
    case Builtin::Float:
    case Builtin::Sqrt: return NumberKind::Float;
    case Builtin::Trunc:
    case Builtin::Floor:
    case Builtin::Ceil:
    case Builtin::Round: return NumberKind::Int;
    default: return std::max({NumberKind::Int, a->kind, b != nullptr ? b->kind : a->kind});
  }
}

Range integer_range(Builtin op, Range a, Range b) {
  const auto times = [](double x, double y) { return x == 0 || y == 0 ? 0 : x * y; };
  const bool apart = a.high < b.low || b.high < a.low;
  const bool same = a.low == b.high && a.high == b.low;
  switch (op) {
    case Builtin::Add: return {a.low + b.low, a.high + b.high};
    case Builtin::Sub: return {a.low - b.high, a.high - b.low};
    case Builtin::Mul: {
      const auto [low, high] = std::ranges::minmax(std::array{
          times(a.low, b.low), times(a.low, b.high), times(a.high, b.low), times(a.high, b.high)});
      return {low, high};
    }
    case Builtin::FloorDiv: return a.low >= 0 && b.low >= 0 ? Range{0, a.high} : Range{};
    case Builtin::Mod: return b.low > 0 ? Range{0, b.high - 1} : Range{};
    case Builtin::Min:
    case Builtin::And: return {std::min(a.low, b.low), std::min(a.high, b.high)};
    case Builtin::Max:
    case Builtin::Or: return {std::max(a.low, b.low), std::max(a.high, b.high)};
    case Builtin::Eq: return truth(same, apart);
    case Builtin::Ne: return truth(apart, same);
    case Builtin::Lt: return truth(a.high < b.low, a.low >= b.high);
    case Builtin::Le: return truth(a.high <= b.low, a.low > b.high);
    case Builtin::Not: return {1 - a.high, 1 - a.low};
    case Builtin::Neg: return {-a.high, -a.low};
    case Builtin::Abs: return {0, std::max(-a.low, a.high)};
    default: return {};
  }
}

bool is_float(const Expr* expr) { return expr != nullptr && expr->kind == NumberKind::Float; }

bool is(const Expr* expr, int64_t value) {
  return expr->constant && expr->constant->toLong() == value;
}

std::string format(const Expr& expr, int depth) {
  if (expr.constant) {
    return is_float(&expr) ? c10::str(expr.constant->toDouble())
                           : c10::str(expr.constant->toLong());
  }
  if (!expr.op) return expr.symbol;
  if (depth == 0) return "...";
  return c10::str(info(*expr.op).function, '(', format(*expr.a, depth - 1),
                  expr.b != nullptr ? ", " + format(*expr.b, depth - 1) : "", ')');
}

/// The minimum or maximum, if the ranges tell which it is.
const Expr* known_extreme(Builtin op, const Expr* a, const Expr* b) {
  if (a == b || a->range.high <= b->range.low) return op == Builtin::Min ? a : b;
  if (b->range.high <= a->range.low) return op == Builtin::Min ? b : a;
  return nullptr;
}

}  // namespace

std::optional<bool> Expr::decide() const {
  return range.low == range.high ? std::optional(range.low != 0) : std::nullopt;
}

std::string Expr::str() const { return format(*this, kMaxPrintedDepth); }

Expr& ExprPool::add(NumberKind kind, Range range) {
  Expr& expr = exprs_.emplace_back(Expr{.id = exprs_.size(), .kind = kind});
  expr.range = kind == NumberKind::Bool ? kEither : Range{};
  narrow(&expr, widen_inexact(range));
  return expr;
}

const Expr* ExprPool::symbol(NumberKind kind, Range range) {
  Expr& expr = add(kind, range);
  expr.symbol = c10::str('u', symbols_++);
  return &expr;
}

const Expr* ExprPool::constant(const c10::Scalar& value) {
  NumberKind kind = value.isBoolean() ? NumberKind::Bool : NumberKind::Int;
  if (value.isFloatingPoint()) kind = NumberKind::Float;
  const double number = value.toDouble();
  const bool floating = kind == NumberKind::Float;
  const Expr*& known =
      constants_[{kind, floating ? std::bit_cast<int64_t>(number) : value.toLong()}];
  if (known == nullptr) {
    Expr& expr = add(kind, floating ? Range{} : Range{number, number});
    expr.constant = value;
    known = &expr;
  }
  return known;
}

const Expr* ExprPool::apply(Builtin op, const Expr* a, const Expr* b) {
  if (a->constant && (b == nullptr || b->constant)) {
    return constant(evaluate(op, *a->constant, b != nullptr ? b->constant.value_or(0) : 0));
  }
  // Floats are never simplified: with NaN about, not even `x == x` holds.
  if (b != nullptr && a->kind == NumberKind::Int && b->kind == NumberKind::Int) {
    if (const Expr* simpler = simplify_integers(op, a, b)) return simpler;
  }
  if (op == Builtin::And || op == Builtin::Or) {
    const bool neutral = op == Builtin::And;
    if (a->decide() == neutral) return b;
    if (b != nullptr && b->decide() == neutral) return a;
  }
  return intern(op, a, b);
}

const Expr* ExprPool::simplify_integers(Builtin op, const Expr* a, const Expr* b) {
  switch (op) {
    case Builtin::Add: return is(a, 0) ? b : (is(b, 0) ? a : nullptr);
    case Builtin::Sub: return a == b ? constant(0) : (is(b, 0) ? a : nullptr);
    case Builtin::Min:
    case Builtin::Max: return known_extreme(op, a, b);
    case Builtin::Eq:
    case Builtin::Le: return a == b ? constant(true) : nullptr;
    case Builtin::Ne:
    case Builtin::Lt: return a == b ? constant(false) : nullptr;
    case Builtin::Mul: {
      Product product = factorize(a);
      const Product other = factorize(b);
      product.coefficient = evaluate(op, product.coefficient, other.coefficient).toLong();
      product.factors.insert(product.factors.end(), other.factors.begin(), other.factors.end());
      return product.factors.size() <= kMaxFactors ? multiply_out(std::move(product)) : nullptr;
    }
    case Builtin::FloorDiv:
    case Builtin::Mod: {
      // Only a constant is divided out: a symbolic divisor may be zero, which must still raise.
      Product product = factorize(a);
      const int64_t divisor = b->constant.value_or(0).toLong();
      if (divisor <= 0 || product.coefficient % divisor != 0) return nullptr;
      product.coefficient = op == Builtin::Mod ? 0 : product.coefficient / divisor;
      return multiply_out(std::move(product));
    }
    default: return nullptr;
  }
}

ExprPool::Product ExprPool::factorize(const Expr* expr) {
  Product product;
  while (expr != nullptr) {
    const bool more = expr->op == Builtin::Mul && product.factors.size() < kMaxFactors;
    const Expr* factor = more ? expr->b : expr;
    if (factor->constant) {
      product.coefficient = evaluate(Builtin::Mul, product.coefficient, *factor->constant).toLong();
    } else {
      product.factors.push_back(factor);
    }
    expr = more ? expr->a : nullptr;
  }
  return product;
}

const Expr* ExprPool::multiply_out(Product product) {
  if (product.coefficient == 0 || product.factors.empty()) return constant(product.coefficient);
  std::ranges::sort(product.factors, {}, &Expr::id);
  if (product.coefficient != 1) product.factors.push_back(constant(product.coefficient));
  const Expr* result = nullptr;
  for (const Expr* factor : product.factors) {
    result = result != nullptr ? intern(Builtin::Mul, result, factor) : factor;
  }
  return result;
}

const Expr* ExprPool::intern(Builtin op, const Expr* a, const Expr* b) {
  const bool symmetric = op == Builtin::Add || op == Builtin::Eq || op == Builtin::Ne;
  if (symmetric && b != nullptr && (a->constant || (!b->constant && b->id < a->id)))
    std::swap(a, b);

  const Expr*& known = applications_[{op, a, b}];
  if (known == nullptr) {
    Expr& expr = add(result_kind(op, a, b), {});
    expr.op = op;
    expr.a = a;
    expr.b = b;
    known = &expr;
  }
  if (is_float(a) || is_float(b) || is_float(known)) return known;
  // The operands may have narrowed since this expression was first seen.
  narrow(known, widen_inexact(integer_range(op, a->range, b != nullptr ? b->range : Range{})));
  if (known->range.low != known->range.high) return known;
  const auto value = static_cast<int64_t>(known->range.low);
  return known->kind == NumberKind::Bool ? constant(value != 0) : constant(value);
}

void ExprPool::assume(const Expr* condition) {
  assumptions_.push_back(condition);
  for (std::vector<const Expr*> facts = {condition}; !facts.empty();) {
    const Expr* fact = facts.back();
    facts.pop_back();
    narrow(fact, kTrue);
    const Expr* a = fact->a;
    const Expr* b = fact->b;
    if (!fact->op || is_float(a) || is_float(b)) continue;
    if (fact->op == Builtin::And) {
      facts.insert(facts.end(), {a, b});
    } else if (fact->op == Builtin::Not) {
      narrow(a, kFalse);
    } else if (fact->op == Builtin::Eq) {
      narrow(a, b->range);
      narrow(b, a->range);
    } else if (fact->op == Builtin::Lt || fact->op == Builtin::Le) {
      const double gap = fact->op == Builtin::Lt ? 1 : 0;
      narrow(a, {.high = b->range.high - gap});
      narrow(b, {.low = a->range.low + gap});
    }
  }
}

}  // namespace fxx
