#include "fxx/shape/polynomial.h"

#include <algorithm>
#include <numeric>

#include "fxx/shape/expr.h"

namespace fxx {
namespace {

using Term = Polynomial::Term;

constexpr size_t kMaxTerms = 24;
constexpr size_t kMaxDegree = 16;
// Two of them add up without overflow.
constexpr int64_t kMaxCoefficient = int64_t{1} << 61;

// NOLINTNEXTLINE(bugprone-std-exception-baseclass): it never leaves the simplifier.
[[noreturn]] void too_large() { throw Polynomial::TooLarge(); }

bool is_younger(const Expr* a, const Expr* b) { return a->id > b->id; }

/// Multiplication keeps this order, as long division needs.
bool precedes(const Term& a, const Term& b) {
  return std::ranges::lexicographical_compare(b.atoms, a.atoms, {}, &Expr::id, &Expr::id);
}

Term product(const Term& a, const Term& b) {
  Term term;
  if (__builtin_mul_overflow(a.coefficient, b.coefficient, &term.coefficient)) too_large();
  std::ranges::merge(a.atoms, b.atoms, std::back_inserter(term.atoms), is_younger);
  return term;
}

std::optional<Term> quotient(const Term& a, const Term& b) {
  if (a.coefficient % b.coefficient != 0 || !std::ranges::includes(a.atoms, b.atoms, is_younger))
    return std::nullopt;
  Term term{a.coefficient / b.coefficient, {}};
  std::ranges::set_difference(a.atoms, b.atoms, std::back_inserter(term.atoms), is_younger);
  return term;
}

}  // namespace

Polynomial::Polynomial(Term term) { add(std::move(term)); }

void Polynomial::add(Term term) {
  const auto require_fit = [](const Term& t) {
    if (t.coefficient > kMaxCoefficient || t.coefficient < -kMaxCoefficient ||
        t.atoms.size() > kMaxDegree) {
      too_large();
    }
  };
  require_fit(term);
  auto* place = std::ranges::lower_bound(terms_, term, precedes);
  if (place != terms_.end() && place->atoms == term.atoms) {
    place->coefficient += term.coefficient;
    require_fit(*place);
  } else {
    place = terms_.insert(place, std::move(term));
  }
  if (place->coefficient == 0) terms_.erase(place);
  if (terms_.size() > kMaxTerms) too_large();
}

int64_t Polynomial::constant() const {
  return !terms_.empty() && terms_.back().atoms.empty() ? terms_.back().coefficient : 0;
}

int64_t Polynomial::content() const {
  int64_t divisor = 0;
  for (const Term& term : terms_) divisor = std::gcd(divisor, term.coefficient);
  return divisor;
}

Polynomial Polynomial::operator+(const Polynomial& other) const {
  Polynomial sum = *this;
  for (const Term& term : other.terms_) sum.add(term);
  return sum;
}

Polynomial Polynomial::operator*(const Polynomial& other) const {
  Polynomial result;
  for (const Term& a : terms_) {
    for (const Term& b : other.terms_) result.add(product(a, b));
  }
  return result;
}

std::optional<Polynomial> Polynomial::divided_by(const Polynomial& divisor) const {
  if (divisor.terms_.empty()) return std::nullopt;
  Polynomial result;
  for (Polynomial rest = *this; !rest.terms_.empty();) {
    const std::optional<Term> next = quotient(rest.terms_.front(), divisor.terms_.front());
    if (!next) return std::nullopt;
    result.add(*next);
    rest = rest - (divisor * Polynomial(*next));
  }
  return result;
}

std::pair<Polynomial, Polynomial> Polynomial::split(int64_t divisor) const {
  Polynomial whole;
  Polynomial rest;
  for (const Term& term : terms_) {
    if (term.atoms.empty()) {
      whole.add({evaluate(Builtin::FloorDiv, term.coefficient, divisor).toLong(), {}});
      rest.add({evaluate(Builtin::Mod, term.coefficient, divisor).toLong(), {}});
    } else if (term.coefficient % divisor == 0) {
      whole.add({term.coefficient / divisor, term.atoms});
    } else {
      rest.add(term);
    }
  }
  return {whole, rest};
}

}  // namespace fxx
