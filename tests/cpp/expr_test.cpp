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
  pool.on_assumption = [] {};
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

TEST(Expressions, PaddingGivesAMultiple) {
  ExprPool pool;
  const Expr* n = pool.symbol(NumberKind::Int, {.low = 0});
  const Expr* four = pool.constant(4);
  const Expr* padded = pool.apply(Add, n, pool.apply(Mod, pool.apply(Neg, n), four));
  EXPECT_EQ(pool.apply(Mod, padded, four), pool.constant(0));
  EXPECT_EQ(pool.apply(Mul, pool.apply(FloorDiv, padded, four), four), padded);
  EXPECT_EQ(pool.apply(Le, pool.apply(FloorDiv, n, four), n)->decide(), true);
}

TEST(Expressions, AnEqualityReplacesASymbolUntilItsTrialEnds) {
  ExprPool pool;
  pool.on_assumption = [] {};
  const Expr* a = pool.symbol(NumberKind::Int, {.low = 0}, 3);
  const Expr* b = pool.symbol(NumberKind::Int, {.low = 0}, 4);
  const Expr* difference = pool.apply(Sub, b, a);
  {
    const ExprPool::Trial trial(pool);
    pool.assume(pool.apply(Eq, b, pool.apply(Add, a, pool.constant(1))));
    EXPECT_EQ(pool.simplest(difference), pool.constant(1));
  }
  EXPECT_EQ(pool.simplest(difference)->str(), "s1 - s0");
}

TEST(Expressions, FloatsFromBoundedIntegersAreBounded) {
  ExprPool pool;
  const Expr* half = pool.apply(TrueDiv, pool.symbol(NumberKind::Int, {1, 9}), pool.constant(2));
  EXPECT_EQ(pool.apply(Ceil, half)->range, (Range{1, 5}));
  EXPECT_EQ(pool.apply(Lt, pool.constant(0.0), half)->decide(), true);
}

TEST(Expressions, SimplificationKeepsValuesAndRangesHoldThem) {
  constexpr std::array kOps = {Add, Sub,      Mul, FloorDiv, Mod, Min, Max, Add,
                               Mul, FloorDiv, Mod, Eq,       Ne,  Lt,  Le};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto pick = [&](size_t count) { return static_cast<int64_t>(random() % count); };
  for (int round = 0; round < 30000; ++round) {
    ExprPool pool;
    pool.on_assumption = [] {};
    const std::array<int64_t, 3> symbols = {pick(12), pick(9) - 4, pick(4) + 1};
    std::vector<std::pair<const Expr*, int64_t>> made = {
        {pool.symbol(NumberKind::Int, {.low = 0}, symbols[0]), symbols[0]},
        {pool.symbol(NumberKind::Int, {-4, 4}, symbols[1]), symbols[1]},
        {pool.symbol(NumberKind::Int, {.low = 1}, symbols[2]), symbols[2]}};
    for (const int64_t constant : {pick(3), pick(9) - 4, int64_t{2} << pick(3)})
      made.emplace_back(pool.constant(constant), constant);
    for (int step = 0; step < 8; ++step) {
      const Builtin op = kOps.at(pick(kOps.size()));
      const auto [a, x] = made[pick(2) == 0 ? made.size() - 1 : pick(made.size())];
      const auto [b, y] = made[pick(made.size())];
      if ((y == 0 && (op == FloorDiv || op == Mod)) || std::abs(x) > 10000) continue;
      const auto [expr, value] =
          made.emplace_back(pool.apply(op, a, b), evaluate(op, x, y).toLong());
      if (expr->kind != NumberKind::Bool || expr->constant) continue;
      pool.assume(value != 0 ? expr : pool.apply(Not, expr));
    }
    for (const auto& [original, value] : made) {
      for (const Expr* expr : {original, pool.simplest(original)}) {
        ASSERT_EQ(expr->value([&](const Expr* s) { return symbols.at(s->id); }).toLong(), value)
            << expr->str();
        ASSERT_LE(expr->range.low, value) << expr->str();
        ASSERT_GE(expr->range.high, value) << expr->str();
      }
    }
  }
}

}  // namespace
}  // namespace fxx
