#include "fxx/record/real_recorder.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rand.h>
#include <gtest/gtest.h>

#include "fxx/interpreter/executor.h"

namespace fxx {
namespace {

class RealRecorderTest : public ::testing::Test, public RealRecorder::Host {
 public:
  void give_up(Reason reason, std::string_view /*subject*/) override { reasons.push_back(reason); }
  void run_operator(bool /*foreign*/, c10::function_ref<void()> run) override { run(); }
  std::optional<RealRecorder::Number> unbox(const c10::IValue& /*value*/) override { return {}; }
  Origin origin() override { return {}; }
  void fix_sizes() override {}
  bool is_sized_by_data(const Operator& /*op*/) const override { return false; }
  bool would_notice_failure() override { return false; }
  bool would_handle_failure() override { return false; }
  bool may_break() const override { return false; }
  bool may_speculate_on_data() const override { return false; }

  std::vector<Reason> reasons;
  std::shared_ptr<Graph> graph = std::make_shared<Graph>();
  at::Tensor x = at::ones({3});
};

TEST_F(RealRecorderTest, RunsForRealAndReplays) {
  RealRecorder recorder(*graph, *this, nullptr);
  recorder.declare(x, 0);
  const at::Tensor y = x.mul(2).to(at::kFloat).add(x);
  recorder.output(y);
  recorder.close();
  recorder.finish();
  EXPECT_TRUE(y.equal(x.mul(3)));
  EXPECT_EQ(graph->node_count(), 4U);  // The conversion did nothing.
  const at::Tensor other = at::rand({3});
  EXPECT_TRUE(Executor(graph).run({other})[0].toTensor().equal(other.mul(2).add(other)));
}

TEST_F(RealRecorderTest, OnlyLiteralsMayBeRead) {
  RealRecorder recorder(*graph, *this, nullptr);
  recorder.declare(x, 0);
  EXPECT_EQ(at::arange(4).sum().item<int64_t>(), 6);
  EXPECT_TRUE(reasons.empty());
  EXPECT_EQ(x.sum().item<float>(), 3);
  EXPECT_EQ(reasons, std::vector{Reason::ReadsData});
}

TEST_F(RealRecorderTest, KnowsWhichChangesAFailureCanFollow) {
  Undo undo;
  RealRecorder recorder(*graph, *this, &undo);
  recorder.declare(x, 0);
  const at::Tensor picked = x.mul_(2).index_select(0, at::arange(2)).add(at::rand({2}));
  recorder.close();
  EXPECT_EQ(recorder.mutations().changes.size(), 2U);
  EXPECT_EQ(recorder.mutations().changes_before_failure, 1U);
  undo.restore();
  EXPECT_TRUE(x.equal(at::ones({3})));
  EXPECT_TRUE(picked.equal(at::rand({2}).add(2)));
}

TEST(DataDimsGuess, FollowsASizeThatMovesOrMerges) {
  DataDimsGuess guess;
  guess.add_tensor({5, 3, 4}, 0b001);
  EXPECT_EQ(guess.of_result({5, 5, 7}), 0b001);
  EXPECT_EQ(guess.of_result({4, 5, 3}), 0b010);
  EXPECT_EQ(guess.of_result({4, 15}), 0b10);
  EXPECT_EQ(guess.of_result({3, 4}), 0);
}

}  // namespace
}  // namespace fxx
