// Expressions as a file has them. Sizes are in sympy's `srepr`, as in `Add(Symbol('s0'),
// Integer(1))`, and conditions on the inputs in Python, as in `L['x'].size()[0] % 2 == 0`. One
// parser reads both.
#pragma once

#include <span>
#include <variant>

#include "fxx/shape/expr.h"

namespace fxx::archive {

class Scope {
 public:
  /// An index, or a key, an attribute or a method.
  using Step = std::variant<int64_t, std::string>;

  virtual ~Scope() = default;
  virtual const Expr* symbol(const std::string& name, NumberKind kind) = 0;
  /// The steps follow `L`.
  virtual const Expr* input(std::span<const Step> path) = 0;
};

/// Throws an `Error` for anything but arithmetic.
const Expr* parse_expression(std::string_view text, ExprPool& pool, Scope& scope);

class ExpressionPrinter {
 public:
  /// PyTorch tells by the name of a symbol whether it is a size of an input.
  void declare_input(const Expr* symbol);
  std::string name_of(const Expr* symbol);
  const auto& names() const { return names_; }
  const std::string& print(const Expr* expr);
  bool has_only_inputs(const Expr* expr) const;

 private:
  std::string spell(const Expr* expr);

  ska::flat_hash_map<const Expr*, std::string> names_;
  std::unordered_map<const Expr*, std::string> texts_;
};

}  // namespace fxx::archive
