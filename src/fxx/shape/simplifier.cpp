#include "fxx/shape/simplifier.h"

#include <algorithm>
#include <numeric>

namespace fxx {
namespace {

using enum Builtin;
using Term = Polynomial::Term;

bool is_int(const Expr* expr) { return expr->kind == NumberKind::Int; }

/// The divisor of `expr`, if it applies `op` with a positive constant, and otherwise zero.
int64_t divisor_of(const Expr* expr, Builtin op) {
  const bool fits = expr->op == op && is_int(expr->a) && is_int(expr->b) && expr->b->constant;
  return fits ? std::max<int64_t>(expr->b->constant.value_or(0).toLong(), 0) : 0;
}

Polynomial exactly(const Polynomial& dividend, int64_t divisor) {
  return dividend.divided_by(Polynomial::number(divisor)).value_or(Polynomial());
}

}  // namespace

const Expr* Simplifier::simplify(Builtin op, const Expr* a, const Expr* b) {
  if (op == And || op == Or || op == Not) return logic(op, a, b);
  if (!is_int(a) || (b != nullptr && !is_int(b))) return nullptr;
  try {
    return arithmetic(op, a, b);
  } catch (const Polynomial::TooLarge&) {
    // No size comes near the largest integer, which slices use for "to the end".
    const bool is_comparison = op == Eq || op == Ne || op == Lt || op == Le;
    const auto is_huge = [](const Expr* e) { return e->constant && !e->range.is_finite(); };
    if (!is_comparison || !a->example || !b->example || (!is_huge(a) && !is_huge(b)))
      return nullptr;
    const Expr* size = is_huge(a) ? b : a;
    if (!size->is_symbol() || size->range.low < 0) return nullptr;
    return pool_.constant(evaluate(op, *a->example, *b->example));
  }
}

const Expr* Simplifier::logic(Builtin op, const Expr* a, const Expr* b) {
  if (op != Not) {
    if (a->kind != NumberKind::Bool || b->kind != NumberKind::Bool) return nullptr;
    const bool neutral = op == And;
    if (a->decide() == neutral || a == b) return b;
    if (b->decide() == neutral) return a;
    // `n > 0 or n == 0`, as `view` asks of a size.
    const bool covers = op == Or && a->op == Le && b->op == Eq && a->b == b->a && a->a->constant &&
                        b->b->constant && is_int(a->b) && b->b->range.low == a->b->range.low &&
                        a->a->range.low == b->b->range.low + 1;
    return covers ? pool_.constant(true) : nullptr;
  }
  if (a->op == Not) return a->a;
  if (a->b == nullptr || !is_int(a->a) || !is_int(a->b)) return nullptr;
  if (a->op == Eq || a->op == Ne) return pool_.apply(a->op == Eq ? Ne : Eq, a->a, a->b);
  return a->op == Le ? pool_.apply(Lt, a->b, a->a) : nullptr;
}

const Expr* Simplifier::arithmetic(Builtin op, const Expr* a, const Expr* b) {
  switch (op) {
    case Add: return build(terms_of(a) + terms_of(b));
    case Sub: return build(terms_of(a) - terms_of(b));
    case Neg: return build(Polynomial() - terms_of(a));
    case Mul: return multiply(a, b);
    case FloorDiv:
    case Mod: return divide(op, a, b);
    case Min:
    case Max: return extreme(op, a, b);
    case Eq:
    case Ne:
    case Lt:
    case Le: return compare(op, a, b);
    case Abs: return a->range.low >= 0 ? a : nullptr;
    case Pow:
      if (!b->constant || b->range.low < 0 || b->range.low > 4) return nullptr;
      if (b->range.low == 0) return pool_.constant(1);
      return pool_.apply(Mul, a, pool_.apply(Pow, a, pool_.constant(b->constant->toLong() - 1)));
    case Trunc:
    case Floor:
    case Ceil:
    case Round: return a;
    default: return nullptr;
  }
}

Polynomial Simplifier::terms_of(const Expr* expr) {
  if (expr->constant) return Polynomial::number(expr->constant->toLong());
  return expr->sum_ ? *expr->sum_ : Polynomial::atom(expr);
}

const Expr* Simplifier::atom(Builtin op, const Expr* a, const Expr* b) {
  return pool_.settled(pool_.intern(op, a, b));
}

const Expr* Simplifier::build_term(Term term) {
  const Expr* product = nullptr;
  for (size_t left = term.atoms.size(); left-- > 0;) {
    const Expr* factor = term.atoms[left];
    if (product == nullptr) {
      product = factor;
    } else {
      product = pool_.intern(Mul, product, factor);
      if (!product->sum_)
        product->sum_.emplace(Term{1, {term.atoms.begin() + left, term.atoms.end()}});
    }
  }
  if (product == nullptr) return pool_.constant(term.coefficient);
  if (term.coefficient == 1) return product;
  product = pool_.intern(Mul, pool_.constant(term.coefficient), product);
  if (!product->sum_) product->sum_.emplace(std::move(term));
  return product;
}

/// Oldest first and the constant last, so that `a + b + 1` has the range of `a + b` to go by.
const Expr* Simplifier::build(const Polynomial& sum) {
  if (sum.terms().empty()) return pool_.constant(0);
  c10::SmallVector<Term, 4> terms(sum.terms().rbegin(), sum.terms().rend());
  if (terms.front().atoms.empty()) std::ranges::rotate(terms, terms.begin() + 1);
  auto* positive =
      std::ranges::find_if(terms, [](auto& t) { return t.coefficient > 0 && !t.atoms.empty(); });
  if (positive != terms.end()) std::rotate(terms.begin(), positive, positive + 1);
  const Expr* total = build_term(terms.front());
  Polynomial so_far(terms.front());
  for (Term& term : std::span(terms).subspan(1)) {
    so_far = so_far + Polynomial(term);
    const Builtin op = term.coefficient < 0 ? Sub : Add;
    term.coefficient = std::abs(term.coefficient);
    total = pool_.intern(op, total, build_term(std::move(term)));
    if (!total->sum_) total->sum_ = so_far;
  }
  return pool_.settled(total);
}

/// `4 * (n // 4)` is `n` where 4 divides it.
const Expr* Simplifier::multiply(const Expr* a, const Expr* b) {
  Polynomial result;
  const Polynomial product = terms_of(a) * terms_of(b);
  for (Term term : product.terms()) {
    Polynomial restored = Polynomial::number(1);
    for (size_t i = term.atoms.size(); i-- > 0;) {
      const Expr* factor = term.atoms[i];
      const int64_t divisor = divisor_of(factor, FloorDiv);
      if (divisor == 0 || term.coefficient % divisor != 0 ||
          pool_.apply(Mod, factor->a, factor->b) != pool_.constant(0)) {
        continue;
      }
      restored = restored * terms_of(factor->a);
      term.coefficient /= divisor;
      term.atoms.erase(term.atoms.begin() + i);
    }
    result = result + (restored * Polynomial(term));
  }
  return build(result);
}

const Expr* Simplifier::exact_quotient(const Expr* a, const Expr* b) {
  if (!is_int(a) || !is_int(b)) return nullptr;
  try {
    const std::optional<Polynomial> result = terms_of(a).divided_by(terms_of(b));
    return result ? build(*result) : nullptr;
  } catch (const Polynomial::TooLarge&) {
    return nullptr;
  }
}

const Expr* Simplifier::divide(Builtin op, const Expr* a, const Expr* b) {
  // A divisor that may be zero stays, since that must still raise.
  if (b->range.low <= 0) return nullptr;
  if (a->range.low >= 0 && a->range.high < b->range.low) return op == Mod ? a : pool_.constant(0);
  if (b->constant) {
    const int64_t divisor = terms_of(b).constant();
    return op == Mod ? remainder(terms_of(a), divisor) : quotient(terms_of(a), divisor);
  }
  const Expr* exact = exact_quotient(a, b);
  return exact != nullptr && op == Mod ? pool_.constant(0) : exact;
}

const Expr* Simplifier::quotient(const Polynomial& dividend, int64_t divisor) {
  const auto [whole, rest] = dividend.split(divisor);
  const Polynomial variable = rest - Polynomial::number(rest.constant());
  if (variable.terms().empty()) return build(whole);
  const int64_t common = std::gcd(variable.content(), divisor);
  const Polynomial offset = Polynomial::number(rest.constant() / common);
  Polynomial numerator = exactly(variable, common) + offset;
  Polynomial denominator = Polynomial::number(divisor / common);

  // `(n // a + c) // b` is `(n + a * c) // (a * b)`, as strided layers make it.
  const Term first = numerator.terms().front();
  if (variable.terms().size() == 1 && first.coefficient == 1 && first.atoms.size() == 1) {
    if (const int64_t inner = divisor_of(first.atoms[0], FloorDiv)) {
      numerator = terms_of(first.atoms[0]->a) + (offset * Polynomial::number(inner));
      denominator = denominator * Polynomial::number(inner);
    }
  }
  return build(whole + terms_of(atom(FloorDiv, build(numerator), build(denominator))));
}

const Expr* Simplifier::remainder(const Polynomial& dividend, int64_t divisor) {
  // `n % 8` counts as `n` here if the divisor is 4, which proves that padding gives a multiple.
  Polynomial congruent;
  for (const Term& term : dividend.terms()) {
    Polynomial product = Polynomial::number(term.coefficient);
    for (const Expr* factor : term.atoms) {
      // In a product the numbers could outgrow 64 bits without it.
      const int64_t inner = term.atoms.size() == 1 ? divisor_of(factor, Mod) : 0;
      const bool drops = inner != 0 && inner % (divisor / std::gcd(divisor, term.coefficient)) == 0;
      product = product * (drops ? terms_of(factor->a) : Polynomial::atom(factor));
    }
    congruent = congruent + product;
  }
  const Polynomial rest = congruent.split(divisor).second;
  const int64_t common = std::gcd(rest.content(), divisor);
  const Expr* reduced = build(exactly(rest, common));
  const Expr* modulus = pool_.constant(divisor / common);
  if (reduced->range.low < 0 || reduced->range.high >= modulus->range.low) {
    reduced = reduced->constant ? pool_.apply(Mod, reduced, modulus) : atom(Mod, reduced, modulus);
  }
  return build(terms_of(reduced) * Polynomial::number(common));
}

/// Sees that `n // 2` cannot exceed `n`, as the ranges of the two alone do not.
Range Simplifier::relaxed_range(const Polynomial& sum) {
  for (const Term& term : sum.terms()) {
    const int64_t divisor = term.atoms.size() == 1 ? divisor_of(term.atoms[0], FloorDiv) : 0;
    if (divisor == 0 || sum.terms().size() == 1) continue;
    // `divisor * sum` is `scaled` less `coefficient` times a remainder.
    const Polynomial scaled = ((sum - Polynomial(term)) * Polynomial::number(divisor)) +
                              (terms_of(term.atoms[0]->a) * Polynomial::number(term.coefficient));
    const auto by = static_cast<double>(divisor);
    const auto times = static_cast<double>(term.coefficient);
    const Range lost = integer_range(Mul, {0, by - 1}, {times, times}).whole();
    const Range bounds = integer_range(Sub, build(scaled)->range, lost).whole();
    const Range at_most = integer_range(FloorDiv, bounds, {by, by});
    const Range at_least = integer_range(FloorDiv, {-bounds.high, -bounds.low}, {by, by});
    return {-at_least.high, at_most.high};
  }
  return {};
}

/// Each comparison becomes one of a sum, without a constant or a common factor, with a constant.
const Expr* Simplifier::compare(Builtin op, const Expr* a, const Expr* b) {
  const Polynomial difference = terms_of(a) - terms_of(b) + Polynomial::number(op == Lt ? 1 : 0);
  if (op == Lt) op = Le;
  const int64_t bound = -difference.constant();
  const Polynomial variable = difference + Polynomial::number(bound);
  if (variable.terms().empty()) return pool_.constant(evaluate(op, 0, bound));

  const int64_t factor = variable.content() * (variable.terms().front().coefficient < 0 ? -1 : 1);
  if (op != Le && bound % factor != 0) return pool_.constant(op == Ne);
  const Polynomial reduced = exactly(variable, factor);
  const Expr* sum = build(reduced);
  if (!sum->constant) pool_.narrow(sum, relaxed_range(reduced));
  const int64_t limit = evaluate(FloorDiv, bound, std::abs(factor)).toLong();
  const Expr* other = pool_.constant(factor > 0 ? limit : -limit);
  return op == Le && factor < 0 ? atom(op, other, sum) : atom(op, sum, other);
}

const Expr* Simplifier::extreme(Builtin op, const Expr* a, const Expr* b) {
  if (pool_.apply(Le, a, b)->decide() == true) return op == Min ? a : b;
  if (pool_.apply(Le, b, a)->decide() == true) return op == Min ? b : a;
  if (a->op == op && (a->a == b || a->b == b)) return a;
  if (b->op == op && (b->a == a || b->b == a)) return b;
  const bool in_order = b->constant || (!a->constant && a->id < b->id);
  return in_order ? atom(op, a, b) : atom(op, b, a);
}

std::pair<const Expr*, const Expr*> Simplifier::solve(const Expr* sum, const Expr* value) {
  if (!is_int(sum) || !is_int(value)) return {};
  try {
    const Polynomial zero = terms_of(sum) - terms_of(value);
    if (zero.terms().empty()) return {};
    // Any other term with the youngest atom in it would come earlier.
    const Term first = zero.terms().front();
    if (first.atoms.size() != 1 || first.coefficient != 1) return {};
    return {first.atoms[0], build(Polynomial(first) - zero)};
  } catch (const Polynomial::TooLarge&) {
    return {};
  }
}

}  // namespace fxx
