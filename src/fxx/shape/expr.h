// Numbers that are unknown while a graph is recorded: symbols, and expressions over them.
//
// Expressions are interned, so equal ones are the same object, and integer products are kept in one
// order, so `2 * a * b` equals `b * a * 2`. Each integer has a range; a condition is decided when
// its range is a single truth value.
#pragma once

#include <deque>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "fxx/ir/builtin.h"

namespace fxx {

enum class NumberKind : uint8_t { Bool, Int, Float };

/// Inclusive bounds. Those too large for a double to hold exactly are infinite.
struct Range {
  static constexpr double kInfinity = std::numeric_limits<double>::infinity();
  double low = -kInfinity;
  double high = kInfinity;
};

/// A constant, a symbol, or a builtin applied to one or two expressions.
struct Expr {
  size_t id;
  NumberKind kind;
  std::optional<c10::Scalar> constant;
  std::optional<Builtin> op;
  const Expr* a = nullptr;
  const Expr* b = nullptr;
  mutable Range range;  ///< Narrows as conditions are assumed.
  std::string symbol;

  /// The truth of a condition, if it is known.
  std::optional<bool> decide() const;
  std::string str() const;
};

class ExprPool {
 public:
  const Expr* symbol(NumberKind kind, Range range = {});
  const Expr* constant(const c10::Scalar& value);
  const Expr* apply(Builtin op, const Expr* a, const Expr* b = nullptr);

  /// Takes an undecided condition to be true from now on. Someone must check it at run time.
  void assume(const Expr* condition);
  /// The conditions assumed since the last call.
  std::vector<const Expr*> take_assumptions() { return std::exchange(assumptions_, {}); }

  bool has_symbols() const { return symbols_ > 0; }

 private:
  struct Product {
    int64_t coefficient = 1;
    std::vector<const Expr*> factors;
  };
  static Product factorize(const Expr* expr);

  const Expr* simplify_integers(Builtin op, const Expr* a, const Expr* b);
  const Expr* multiply_out(Product product);
  const Expr* intern(Builtin op, const Expr* a, const Expr* b);
  Expr& add(NumberKind kind, Range range);

  std::deque<Expr> exprs_;
  std::map<std::pair<NumberKind, int64_t>, const Expr*> constants_;
  std::map<std::tuple<Builtin, const Expr*, const Expr*>, const Expr*> applications_;
  std::vector<const Expr*> assumptions_;
  size_t symbols_ = 0;
};

}  // namespace fxx
