#include "fxx/record/number_nodes.h"

#include <algorithm>

#include "fxx/ir/refusal.h"
#include "fxx/shape/symbolic.h"

namespace fxx {

void NumberNodes::bind(const c10::Scalar& number, Node* node) {
  nodes_.emplace(Symbolic::of(number).expr(), node);
}

void NumberNodes::bind_sizes(c10::SymIntArrayRef sizes, Node* node) {
  static const Operator& sym_size = Operator::named("aten::sym_size.int");
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (!sizes[d].is_symbolic() || missing_parts(Symbolic::of(sizes[d]).expr())) continue;
    Node* size = append_(&sym_size, {node, c10::IValue(static_cast<int64_t>(d))});
    size->value = Value(c10::Scalar(sizes[d]));
    bind(sizes[d], size);
  }
}

Argument NumberNodes::argument(const c10::Scalar& number) {
  std::optional<Argument> computed = compute(Symbolic::of(number).expr());
  if (!computed) refuse(Reason::UnsupportedCall, "a number from another recording");
  return std::move(*computed);
}

void NumberNodes::check_assumptions() {
  static const Operator& assert_scalar = Operator::named("aten::_assert_scalar");
  for (const Expr* condition : pool_->take_assumptions()) {
    // One about a number that never left its operator is for that operator to check.
    if (std::optional<Argument> truth = compute(condition)) {
      append_(&assert_scalar,
              {std::move(*truth), c10::IValue("Runtime assertion failed: " + condition->str())});
    }
  }
}

std::optional<std::vector<const Expr*>> NumberNodes::missing_parts(const Expr* expr) const {
  std::vector<const Expr*> parts;
  ska::flat_hash_set<const Expr*> seen;
  for (std::vector<const Expr*> todo = {expr}; !todo.empty();) {
    const Expr* part = todo.back();
    todo.pop_back();
    if (part == nullptr || part->constant || nodes_.count(part) > 0) continue;
    if (!part->op) return std::nullopt;
    if (!seen.insert(part).second) continue;
    parts.push_back(part);
    todo.insert(todo.end(), {part->a, part->b});
  }
  std::ranges::sort(parts, {}, &Expr::id);  // An expression is younger than its operands.
  return parts;
}

std::optional<Argument> NumberNodes::compute(const Expr* expr) {
  const std::optional<std::vector<const Expr*>> parts = missing_parts(expr);
  if (!parts) return std::nullopt;
  for (const Expr* part : *parts) {
    Arguments operands = {existing(part->a)};
    if (part->b != nullptr) operands.push_back(existing(part->b));
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): a missing part is never a symbol.
    Node* node = append_(*part->op, std::move(operands));
    node->value = Value(Symbolic::scalar(pool_, part));
    nodes_.emplace(part, node);
  }
  return existing(expr);
}

Argument NumberNodes::existing(const Expr* expr) const {
  return expr->constant ? Argument(c10::IValue(*expr->constant)) : Argument(nodes_.at(expr));
}

}  // namespace fxx
