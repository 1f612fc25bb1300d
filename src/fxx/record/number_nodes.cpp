#include "fxx/record/number_nodes.h"

#include <algorithm>

#include "fxx/ir/refusal.h"
#include "fxx/shape/symbolic.h"

namespace fxx {

std::pair<Node*, int64_t> find_size(const Node& number, std::span<Node* const> nodes) {
  // A simpler form may rest on the very check that the number is wanted for.
  const c10::Scalar* value = number.value.number();
  const Expr* wanted = value && value->isSymInt() ? original_expr_of(value->toSymInt()) : nullptr;
  for (Node* node : nodes) {
    const TensorSpec* spec = wanted != nullptr ? node->value.tensor() : nullptr;
    for (int64_t d = 0; spec != nullptr && d < std::ssize(spec->sizes); ++d) {
      if (original_expr_of(spec->sizes[d]) == wanted) return {node, d};
    }
  }
  return {};
}

Node* read_size(Graph& graph, const Node& number, std::pair<Node*, int64_t> source) {
  static const Operator& sym_size = Operator::named("aten::sym_size.int");
  Node* size = graph.call(&sym_size, {source.first, c10::IValue(source.second)});
  size->value = number.value;
  return size;
}

void NumberNodes::bind(const c10::Scalar& number, Node* node) {
  nodes_.emplace(Symbolic::of(number).original(), node);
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

void NumberNodes::bind_input_sizes(c10::SymIntArrayRef sizes, Node* node) {
  bind_sizes(sizes, node);
  for (const c10::SymInt& size : sizes) {
    const Expr* expr = expr_of(size);
    const std::optional<Affine> form = expr != nullptr ? Affine::of(*expr) : std::nullopt;
    if (!form || nodes_.count(form->symbol) > 0) continue;
    const c10::Scalar symbol = Symbolic::scalar(pool_, form->symbol);
    Node* scaled = append_(Builtin::Sub, {nodes_.at(expr), c10::IValue(form->offset)});
    scaled->value = Value(c10::Scalar(size - form->offset));
    Node* root = append_(Builtin::FloorDiv, {scaled, c10::IValue(form->scale)});
    root->value = Value(symbol);
    bind(symbol, root);
  }
}

void NumberNodes::forget_from(size_t id) {
  for (auto entry = nodes_.begin(); entry != nodes_.end();)
    entry = entry->second->id() >= id ? nodes_.erase(entry) : std::next(entry);
}

Argument NumberNodes::argument(const c10::Scalar& number) {
  if (!number.isSymbolic()) return c10::IValue(number);
  const Symbolic& symbolic = Symbolic::of(number);
  std::optional<Argument> computed;
  if (symbolic.pool() == pool_) computed = compute(symbolic.expr());
  if (!computed) refuse(Reason::UnsupportedCall, "a number that the graph has no way to compute");
  return std::move(*computed);
}

bool NumberNodes::check_assumptions() {
  static const Operator& assert_scalar = Operator::named("aten::_assert_scalar");
  const std::vector<const Expr*> conditions = pool_->take_assumptions();
  for (const Expr* condition : conditions) {
    // One about a number that never left its operator is for that operator to check.
    if (std::optional<Argument> truth = compute(condition)) {
      append_(&assert_scalar,
              {std::move(*truth), c10::IValue("Runtime assertion failed: " + condition->str())});
    }
  }
  return !conditions.empty();
}

std::optional<std::vector<const Expr*>> NumberNodes::missing_parts(const Expr* expr) const {
  std::vector<const Expr*> parts;
  ska::flat_hash_set<const Expr*> seen;
  for (std::vector<const Expr*> pending = {expr}; !pending.empty();) {
    const Expr* part = pending.back();
    pending.pop_back();
    if (part == nullptr || part->constant || nodes_.count(part) > 0) continue;
    if (!part->op) return std::nullopt;
    if (!seen.insert(part).second) continue;
    parts.push_back(part);
    pending.insert(pending.end(), {part->a, part->b});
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
