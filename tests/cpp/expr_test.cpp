#include "fxx/shape/expr.h"

#include <gtest/gtest.h>

#include <array>
#include <random>

namespace fxx {
namespace {

using enum Builtin;

TEST(Builtins, FollowPython) {
  EXPECT_EQ(evaluate(FloorDiv, -7, 2).toLong(), -4);
  EXPECT_EQ(evaluate(Mod, -7, 2).toLong(), 1);
  EXPECT_EQ(evaluate(Mod, 7.0, -2).toDouble(), -1.0);
  EXPECT_EQ(evaluate(TrueDiv, 1, 2).toDouble(), 0.5);
  EXPECT_EQ(evaluate(Round, 2.5).toLong(), 2);
  EXPECT_EQ(evaluate(Pow, 3, 39).toLong(), 4052555153018976267);
  EXPECT_THROW(evaluate(Pow, 3, 40), c10::Error);
  EXPECT_THROW(evaluate(FloorDiv, std::numeric_limits<int64_t>::min(), -1), c10::Error);
  EXPECT_THROW(evaluate(Mod, 1, 0), c10::Error);
}

TEST(Expressions, ProductsHaveOneForm) {
  ExprPool pool;
  const Expr* a = pool.symbol(NumberKind::Int);
  const Expr* b = pool.symbol(NumberKind::Int);
  const Expr* six_ab = pool.apply(Mul, pool.apply(Mul, pool.constant(6), a), b);
  EXPECT_EQ(six_ab, pool.apply(Mul, pool.apply(Mul, b, pool.constant(2)),
                               pool.apply(Mul, a, pool.constant(3))));
  EXPECT_EQ(pool.apply(FloorDiv, six_ab, pool.constant(6)), pool.apply(Mul, b, a));
  EXPECT_EQ(pool.apply(Mod, six_ab, pool.constant(3)), pool.constant(0));
}

TEST(Expressions, AssumptionsDecideConditions) {
  ExprPool pool;
  const Expr* n = pool.symbol(NumberKind::Int, {.low = 0});
  const auto exceeds = [&](int bound) { return pool.apply(Lt, pool.constant(bound), n); };
  EXPECT_EQ(exceeds(-1)->decide(), true);
  EXPECT_EQ(exceeds(1)->decide(), std::nullopt);
  pool.assume(exceeds(2));
  EXPECT_EQ(exceeds(1)->decide(), true);
  EXPECT_EQ(exceeds(3)->decide(), std::nullopt);
  EXPECT_EQ(pool.take_assumptions().size(), 1);
}

TEST(Expressions, FloatsAreNotEqualToThemselves) {
  ExprPool pool;
  const Expr* x = pool.symbol(NumberKind::Float);
  EXPECT_EQ(pool.apply(Eq, x, x)->decide(), std::nullopt);
}

c10::Scalar value_of(const Expr* expr, const std::array<int64_t, 2>& symbols) {
  if (expr->constant) return *expr->constant;
  if (!expr->op) return symbols.at(expr->id);
  return evaluate(*expr->op, value_of(expr->a, symbols),
                  expr->b != nullptr ? value_of(expr->b, symbols) : 0);
}

TEST(Expressions, SimplificationKeepsValuesAndRangesHoldThem) {
  constexpr std::array kOps = {Add, Sub, Mul, FloorDiv, Mod, Min, Max, Eq, Ne, Lt, Le};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto pick = [&](size_t count) { return static_cast<int64_t>(random() % count); };
  for (int round = 0; round < 3000; ++round) {
    ExprPool pool;
    const std::array<int64_t, 2> symbols = {pick(6), pick(9) - 4};
    std::vector<std::pair<const Expr*, int64_t>> made = {
        {pool.symbol(NumberKind::Int, {.low = 0}), symbols[0]},
        {pool.symbol(NumberKind::Int, {-4, 4}), symbols[1]}};
    for (const int64_t constant : {pick(3), pick(9) - 4})
      made.emplace_back(pool.constant(constant), constant);
    for (int step = 0; step < 4; ++step) {
      const Builtin op = kOps.at(pick(kOps.size()));
      const auto [a, x] = made[pick(made.size())];
      const auto [b, y] = made[pick(made.size())];
      if (y == 0 && (op == FloorDiv || op == Mod)) continue;
      const auto [expr, value] =
          made.emplace_back(pool.apply(op, a, b), evaluate(op, x, y).toLong());
      ASSERT_EQ(value_of(expr, symbols).toLong(), value) << expr->str();
      ASSERT_LE(expr->range.low, value) << expr->str();
      ASSERT_GE(expr->range.high, value) << expr->str();
    }
  }
}

}  // namespace
}  // namespace fxx
