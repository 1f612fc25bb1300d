// Numbers that are unknown while a graph is recorded: symbols, and expressions over them.
//
// Expressions are interned, and integers are kept in a normal form, so `2 * (a + b) - b` is the
// same object as `b + a * 2`. Each has a range; a condition is decided when its range is a single
// truth value. Assuming a condition narrows ranges and may replace a symbol, so an expression from
// before must pass through `simplest`. What an expression computes never changes.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>
#include <c10/util/hash.h>

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "fxx/shape/polynomial.h"
#include "fxx/shape/range.h"

namespace fxx {

enum class NumberKind : uint8_t { Bool, Int, Float };

/// A constant, a symbol, or a builtin applied to one or two expressions.
struct Expr {
  size_t id;
  NumberKind kind;
  std::optional<c10::Scalar> constant;
  std::optional<Builtin> op;
  const Expr* a = nullptr;
  const Expr* b = nullptr;
  std::string symbol;
  size_t depth = 0;

  mutable Range range;
  /// Its value for the example inputs. None if only the data decides it.
  mutable std::optional<c10::Scalar> example;
  /// A value that is not special, as sizes of 0 and 1 are. Layouts are worked out with it.
  mutable c10::Scalar typical;

  bool is_symbol() const { return !constant && !op; }
  /// The truth of a condition, if it is known.
  std::optional<bool> decide() const;
  /// As Python would spell it.
  std::string str() const;
  /// Its value, given those of the symbols. `apply` does the arithmetic.
  using Valuation = c10::function_ref<c10::Scalar(const Expr* symbol)>;
  using Arithmetic = c10::Scalar (*)(Builtin, const c10::Scalar&, const c10::Scalar&);
  c10::Scalar value(Valuation of, Arithmetic apply = evaluate) const;
  /// Adds those that `symbols` lacks.
  void collect_symbols(std::vector<const Expr*>& symbols) const;

 private:
  friend struct Affine;
  friend class ExprPool;
  friend class Simplifier;
  mutable std::optional<Polynomial> sum_;  ///< Unless it is an atom.
  mutable const Expr* replacement_ = nullptr;
  mutable const Expr* simplest_ = nullptr;
  mutable size_t simplified_at_ = 0;
};

/// `scale * symbol + offset`, with a positive scale.
struct Affine {
  static std::optional<Affine> of(const Expr& expr);

  const Expr* symbol;
  int64_t scale;
  int64_t offset;
};

class ExprPool {
 public:
  /// Without a name it is called `s0` and so on if it has an example, and `u0` if not.
  const Expr* symbol(NumberKind kind, Range range = {},
                     const std::optional<c10::Scalar>& example = {}, std::string name = {});
  const Expr* constant(const c10::Scalar& value);
  const Expr* apply(Builtin op, const Expr* a, const Expr* b = nullptr);
  /// The same number, in the light of all that has been assumed.
  const Expr* simplest(const Expr* expr) {
    return expr->constant ? expr : expr->simplified_at_ == epoch_ ? expr->simplest_ : refresh(expr);
  }
  /// `a / b` if `b` is a factor of `a`, or null. It is on the caller that `b` is not zero.
  const Expr* exact_quotient(const Expr* a, const Expr* b);

  /// Takes an undecided condition to be true from now on. Someone must check it at run time.
  void assume(const Expr* condition);
  /// The conditions assumed since the last call.
  std::vector<const Expr*> take_assumptions() { return std::exchange(assumptions_, {}); }
  /// All of them, in order.
  const std::vector<const Expr*>& history() const { return history_; }
  /// Nothing is assumed while it is empty: nobody would be left to check.
  std::function<void()> on_assumption;
  /// For a condition without an example: the answer without which the program would only raise.
  std::function<std::optional<bool>()> asserted_truth;
  /// The example of a number is about to stand for it.
  std::function<void(const Expr&)> on_decision;
  void set_example(const Expr* symbol, const c10::Scalar& value);

  size_t symbol_count() const { return symbols_; }

  /// What is assumed while this lives is taken back, unless it is kept.
  class Trial {
   public:
    explicit Trial(ExprPool& pool);
    Trial(const Trial&) = delete;
    Trial& operator=(const Trial&) = delete;
    ~Trial();
    void keep() { kept_ = true; }
    bool has_learned() const { return pool_.trail_.size() > trail_; }

   private:
    ExprPool& pool_;
    size_t trail_;
    size_t assumptions_;
    size_t history_;
    bool kept_ = false;
  };

 private:
  friend class Simplifier;
  using Application = std::tuple<Builtin, const Expr*, const Expr*>;
  struct Hash {
    size_t operator()(const Application& key) const {
      const auto [op, a, b] = key;
      return (((a->id * 0x9e3779b9) + (b != nullptr ? b->id : 0)) * 64) + static_cast<size_t>(op);
    }
  };
  struct Earlier {
    const Expr* expr;
    Range range;
    const Expr* replacement;
  };

  Expr& add(NumberKind kind);
  const Expr* intern(Builtin op, const Expr* a, const Expr* b);
  const Expr* refresh(const Expr* expr);
  const Expr* settled(const Expr* expr);
  void narrow(const Expr* expr, Range to);
  void learn(const Expr* fact, std::vector<const Expr*>& consequences);
  void learn_difference(const Expr* number, int64_t excluded,
                        std::vector<const Expr*>& consequences);
  void eliminate(const Expr* sum, const Expr* value);

  std::deque<Expr> exprs_;
  std::array<ska::flat_hash_map<int64_t, const Expr*>, 3> constants_;  ///< By kind.
  ska::flat_hash_map<Application, const Expr*, Hash> interned_;
  /// What `apply` gave, and in which epoch.
  ska::flat_hash_map<Application, std::pair<const Expr*, size_t>, Hash> applied_;
  size_t epoch_ = 1;  ///< Grows whenever something new is known.
  std::vector<const Expr*> assumptions_;
  std::vector<const Expr*> history_;
  std::vector<Earlier> trail_;
  size_t trials_ = 0;
  size_t symbols_ = 0;
};

}  // namespace fxx
