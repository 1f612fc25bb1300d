#include "fxx/shape/expr.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "fxx/ir/refusal.h"
#include "fxx/shape/simplifier.h"

namespace fxx {
namespace {

using enum Builtin;

constexpr Range kFalse{0, 0};
constexpr Range kTrue{1, 1};

// Deeper expressions are not simplified again, so that nothing recurses without bound.
constexpr size_t kMaxRefreshedDepth = 64;
constexpr int kMaxPrintedDepth = 8;

NumberKind result_kind(Builtin op, const Expr* a, const Expr* b) {
  switch (op) {
    case Eq:
    case Ne:
    case Lt:
    case Le:
    case Not: return NumberKind::Bool;
    case And:
    case Or: return std::max(a->kind, b->kind);
    case TrueDiv:
    case Float:
    case Sqrt: return NumberKind::Float;
    case Trunc:
    case Floor:
    case Ceil:
    case Round: return NumberKind::Int;
    default: return std::max({NumberKind::Int, a->kind, b != nullptr ? b->kind : a->kind});
  }
}

bool is_float(const Expr* expr) { return expr != nullptr && expr->kind == NumberKind::Float; }

Range range_of(const Expr& expr) {
  const Expr* b = expr.b != nullptr ? expr.b : expr.a;
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): only applications come here.
  const Builtin op = *expr.op;
  if ((op == And || op == Or) && expr.kind != NumberKind::Bool) return {};
  if (!is_float(expr.a) && !is_float(b) && !is_float(&expr))
    return integer_range(op, expr.a->range, b->range);
  const auto as_float = [](const Expr* operand) {
    return is_float(operand) ? operand->range : operand->range & Range{-0x1p63, 0x1p63};
  };
  return float_range(op, as_float(expr.a), as_float(b));
}

std::optional<c10::Scalar> try_evaluate(Builtin op, const c10::Scalar& a, const c10::Scalar& b) {
  try {
    return evaluate(op, a, b);
  } catch (const c10::Error&) {
    return std::nullopt;  // The graph will raise it, if it gets there.
  }
}

/// The operator of Python's, and how tightly it binds.
std::pair<std::string_view, int> infix(Builtin op) {
  constexpr auto kOperators = std::to_array<std::tuple<Builtin, std::string_view, int>>({
      {Or, " or ", 1},
      {And, " and ", 2},
      {Eq, " == ", 3},
      {Ne, " != ", 3},
      {Lt, " < ", 3},
      {Le, " <= ", 3},
      {Add, " + ", 4},
      {Sub, " - ", 4},
      {Mul, "*", 5},
      {TrueDiv, "/", 5},
      {FloorDiv, "//", 5},
      {Mod, " % ", 5},
  });
  for (const auto& [builtin, text, binding] : kOperators) {
    if (builtin == op) return {text, binding};
  }
  return {};
}

std::string format(const Expr& expr, int depth, int context = 0) {
  if (expr.constant && expr.kind == NumberKind::Bool) return expr.range.low != 0 ? "True" : "False";
  if (expr.constant) {
    return is_float(&expr) ? c10::str(expr.constant->toDouble())
                           : c10::str(expr.constant->toLong());
  }
  if (!expr.op) return expr.symbol;
  if (depth == 0) return "...";
  const auto [text, binding] = infix(*expr.op);
  if (text.empty()) {
    std::string_view name = info(*expr.op).function;
    if (name.starts_with("sym_")) name.remove_prefix(4);
    return c10::str(name, '(', format(*expr.a, depth - 1),
                    expr.b != nullptr ? ", " + format(*expr.b, depth - 1) : "", ')');
  }
  const std::string whole =
      c10::str(format(*expr.a, depth - 1, binding), text, format(*expr.b, depth - 1, binding + 1));
  return binding < context ? '(' + whole + ')' : whole;
}

/// Each part of an expression once, operands first.
std::vector<const Expr*> parts_of(const Expr* whole) {
  std::vector<const Expr*> parts = {whole};
  ska::flat_hash_set<const Expr*> seen;
  for (size_t i = 0; i < parts.size(); ++i) {
    for (const Expr* operand : {parts[i]->a, parts[i]->b}) {
      if (operand != nullptr && seen.insert(operand).second) parts.push_back(operand);
    }
  }
  std::ranges::sort(parts, {}, &Expr::id);
  return parts;
}

}  // namespace

std::optional<bool> Expr::decide() const {
  return range.low == range.high ? std::optional(range.low != 0) : std::nullopt;
}

std::string Expr::str() const { return format(*this, kMaxPrintedDepth); }

c10::Scalar Expr::value(Valuation of, Arithmetic apply) const {
  if (!op) return constant ? *constant : of(this);
  if (depth <= 4) return apply(*op, a->value(of, apply), b != nullptr ? b->value(of, apply) : 0);
  ska::flat_hash_map<const Expr*, c10::Scalar> values = {{nullptr, 0}};
  for (const Expr* part : parts_of(this)) {
    values.emplace(part, part->op ? apply(*part->op, values.at(part->a), values.at(part->b))
                                  : part->value(of, apply));
  }
  return values.at(this);
}

void Expr::collect_symbols(std::vector<const Expr*>& symbols) const {
  for (const Expr* part : parts_of(this)) {
    if (part->is_symbol() && std::ranges::count(symbols, part) == 0) symbols.push_back(part);
  }
}

std::optional<Affine> Affine::of(const Expr& expr) {
  if (expr.is_symbol()) return Affine{&expr, 1, 0};
  if (!expr.sum_ || expr.sum_->terms().size() != (expr.sum_->constant() != 0 ? 2 : 1)) return {};
  const Polynomial::Term& term = expr.sum_->terms().front();
  if (term.atoms.size() != 1 || !term.atoms[0]->is_symbol() || term.coefficient < 0) return {};
  return Affine{term.atoms[0], term.coefficient, expr.sum_->constant()};
}

Expr& ExprPool::add(NumberKind kind) {
  if (exprs_.size() >= kMaxExpressions) refuse(Reason::TooLong, "a million");
  Expr& expr = exprs_.emplace_back();
  expr.id = exprs_.size() - 1;
  expr.kind = kind;
  if (kind == NumberKind::Bool) expr.range = {0, 1};
  return expr;
}

const Expr* ExprPool::symbol(NumberKind kind, Range range,
                             const std::optional<c10::Scalar>& example, std::string name) {
  constexpr double kTypicalSize = 16;
  Expr& expr = add(kind);
  expr.symbol = name.empty() ? c10::str(example ? 's' : 'u', symbols_) : std::move(name);
  ++symbols_;
  expr.example = example;
  if (kind != NumberKind::Int) {
    expr.typical = example.value_or(kind == NumberKind::Bool ? c10::Scalar(true) : 1.0);
    return &expr;
  }
  expr.range = range.whole();
  const double usual = example ? std::max(example->toDouble(), 2.0) : kTypicalSize;
  expr.typical =
      static_cast<int64_t>(std::max(expr.range.low, std::min({usual, expr.range.high, 0x1p53})));
  return &expr;
}

const Expr* ExprPool::constant(const c10::Scalar& value) {
  NumberKind kind = value.isBoolean() ? NumberKind::Bool : NumberKind::Int;
  if (value.isFloatingPoint()) kind = NumberKind::Float;
  const double number = value.toDouble();
  const bool floating = kind == NumberKind::Float;
  const Expr*& known = constants_.at(
      static_cast<size_t>(kind))[floating ? std::bit_cast<int64_t>(number) : value.toLong()];
  if (known == nullptr) {
    Expr& expr = add(kind);
    const Range range{number, number};
    expr.range = !floating ? range.whole() : range.is_finite() ? range : Range{};
    expr.constant = expr.example = expr.typical = value;
    known = &expr;
  }
  return known;
}

const Expr* ExprPool::apply(Builtin op, const Expr* a, const Expr* b) {
  a = simplest(a);
  if (b != nullptr) b = simplest(b);
  if (a->constant && (b == nullptr || b->constant)) {
    const c10::Scalar other = b != nullptr ? b->constant.value_or(0) : 0;
    const std::optional<c10::Scalar> folded = try_evaluate(op, *a->constant, other);
    return folded ? constant(*folded) : intern(op, a, b);
  }
  const Application key(op, a, b);
  if (const auto found = applied_.find(key);
      found != applied_.end() && found->second.second == epoch_) {
    return found->second.first;
  }
  const Expr* result = Simplifier(*this).simplify(op, a, b);
  if (result == nullptr) result = settled(intern(op, a, b));
  applied_[key] = {result, epoch_};
  return result;
}

const Expr* ExprPool::exact_quotient(const Expr* a, const Expr* b) {
  return Simplifier(*this).exact_quotient(simplest(a), simplest(b));
}

const Expr* ExprPool::intern(Builtin op, const Expr* a, const Expr* b) {
  const Expr*& known = interned_[{op, a, b}];
  if (known == nullptr) {
    Expr& expr = add(result_kind(op, a, b));
    expr.op = op;
    expr.a = a;
    expr.b = b;
    expr.depth = 1 + std::max(a->depth, b != nullptr ? b->depth : 0);
    expr.typical = try_evaluate(op, a->typical, b != nullptr ? b->typical : 0).value_or(1);
    known = &expr;
  }
  // More may be known of the operands than when this expression was first seen.
  if (!known->example && a->example && (b == nullptr || b->example))
    known->example = try_evaluate(op, *a->example, b != nullptr ? b->example.value_or(0) : 0);
  narrow(known, range_of(*known));
  return known;
}

/// A constant or a replacement, if one is known.
const Expr* ExprPool::settled(const Expr* expr) {
  if (is_float(expr) || expr->constant) return expr;
  if (expr->range.low != expr->range.high)
    return expr->replacement_ != nullptr ? simplest(expr) : expr;
  const auto value = static_cast<int64_t>(expr->range.low);
  return expr->kind == NumberKind::Bool ? constant(value != 0) : constant(value);
}

const Expr* ExprPool::refresh(const Expr* expr) {
  // Replacements may lead back here, and then this is as simple as it gets.
  expr->simplified_at_ = epoch_;
  expr->simplest_ = expr;
  const Expr* result = expr;
  if (expr->replacement_ != nullptr) {
    result = simplest(expr->replacement_);
  } else if (expr->op && expr->depth <= kMaxRefreshedDepth) {
    result = apply(*expr->op, expr->a, expr->b);
  }
  if (!result->constant) narrow(result, expr->range);
  return expr->simplest_ = settled(result);
}

void ExprPool::narrow(const Expr* expr, Range to) {
  if (is_float(expr) && !to.is_finite()) return;
  const Range range = expr->range & (is_float(expr) ? to : to.whole());
  // An empty range would belong to code that never runs.
  if (range == expr->range || range.low > range.high) return;
  if (trials_ > 0) trail_.push_back({expr, expr->range, expr->replacement_});
  expr->range = range;
}

void ExprPool::set_example(const Expr* symbol, const c10::Scalar& value) {
  symbol->example = value;
  ++epoch_;
}

void ExprPool::assume(const Expr* condition) {
  if (!on_assumption) return;
  assumptions_.push_back(condition);
  history_.push_back(condition);
  for (std::vector<const Expr*> facts = {condition}; !facts.empty(); ++epoch_) {
    const Expr* fact = facts.back();
    facts.pop_back();
    learn(fact, facts);
  }
  on_assumption();
}

// The simplifier leaves one side of each comparison of integers a constant.
void ExprPool::learn(const Expr* fact, std::vector<const Expr*>& consequences) {
  narrow(fact, kTrue);
  const Expr* a = fact->a;
  const Expr* b = fact->b;
  if (!fact->op || is_float(a) || is_float(b)) return;
  if (fact->op == And) {
    consequences.insert(consequences.end(), {a, b});
  } else if (fact->op == Not) {
    narrow(a, kFalse);
    if (a->op == Or) consequences.insert(consequences.end(), {apply(Not, a->a), apply(Not, a->b)});
  } else if (fact->op == Eq) {
    eliminate(a, b);
    narrow(a, b->range);
  } else if (fact->op == Ne && b->constant) {
    narrow(intern(Eq, a, b), kFalse);
    learn_difference(a, b->typical.toLong(), consequences);
  } else if (fact->op == Le) {
    if (!a->constant) narrow(a, {.high = b->range.high});
    if (!b->constant) narrow(b, {.low = a->range.low});
    if (a->range.low > 0) learn_difference(b, 0, consequences);
  }
}

void ExprPool::learn_difference(const Expr* number, int64_t excluded,
                                std::vector<const Expr*>& consequences) {
  const auto value = static_cast<double>(excluded);
  if (number->range.low == value) narrow(number, {.low = value + 1});
  if (number->range.high == value) narrow(number, {.high = value - 1});
  if (excluded != 0 || number->op != Mul) return;
  for (const Expr* factor : {number->a, number->b})
    consequences.push_back(apply(Ne, factor, constant(0)));
}

/// Solves `sum == value` for its youngest atom. Only what the example decides may take the place of
/// one, since the graph may have no way to compute anything else.
void ExprPool::eliminate(const Expr* sum, const Expr* value) {
  const auto [atom, solution] = Simplifier(*this).solve(sum, value);
  if (atom == nullptr || !solution->example) return;
  if (trials_ > 0) trail_.push_back({atom, atom->range, atom->replacement_});
  atom->replacement_ = solution;
  if (!solution->constant) narrow(solution, atom->range);
}

ExprPool::Trial::Trial(ExprPool& pool)
    : pool_(pool),
      trail_(pool.trail_.size()),
      assumptions_(pool.assumptions_.size()),
      history_(pool.history_.size()) {
  ++pool_.trials_;
}

ExprPool::Trial::~Trial() {
  if (!kept_) {
    for (; pool_.trail_.size() > trail_; pool_.trail_.pop_back(), ++pool_.epoch_) {
      const auto& [expr, range, replacement] = pool_.trail_.back();
      expr->range = range;
      expr->replacement_ = replacement;
    }
    if (pool_.assumptions_.size() > assumptions_) pool_.assumptions_.resize(assumptions_);
    pool_.history_.resize(history_);
  }
  if (--pool_.trials_ == 0) pool_.trail_.clear();
}

}  // namespace fxx
