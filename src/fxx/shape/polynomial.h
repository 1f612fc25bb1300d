// Sums of products with integer coefficients. They are the normal form of integer expressions:
// whatever is no sum or product, such as a symbol or a quotient, is an atom to them.
#pragma once

#include <c10/util/SmallVector.h>

#include <cstdint>
#include <optional>
#include <span>

namespace fxx {

struct Expr;

class Polynomial {
 public:
  struct Term {
    int64_t coefficient = 1;
    c10::SmallVector<const Expr*, 3> atoms;  ///< Youngest first.
  };
  /// Thrown where a coefficient would overflow, or the form would grow beyond any use.
  struct TooLarge {};

  Polynomial() = default;
  explicit Polynomial(Term term);
  static Polynomial number(int64_t value) { return Polynomial({value, {}}); }
  static Polynomial atom(const Expr* expr) { return Polynomial({1, {expr}}); }

  /// The term with the youngest atom comes first, and the constant last. Zero has none.
  std::span<const Term> terms() const { return {terms_.data(), terms_.size()}; }
  int64_t constant() const;
  /// The greatest common divisor of the coefficients.
  int64_t content() const;

  Polynomial operator+(const Polynomial& other) const;
  Polynomial operator-(const Polynomial& other) const { return *this + (other * number(-1)); }
  Polynomial operator*(const Polynomial& other) const;
  /// Nothing if there would be a remainder.
  std::optional<Polynomial> divided_by(const Polynomial& divisor) const;
  /// `q` and `r` of `divisor * q + r`, where `r` keeps what `divisor` does not divide.
  std::pair<Polynomial, Polynomial> split(int64_t divisor) const;

 private:
  void add(Term term);

  c10::SmallVector<Term, 1> terms_;
};

}  // namespace fxx
