#include <ATen/ops/allclose.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include "fxx/passes/retrace.h"
#include "fxx/plan/planner.h"
#include "fxx/runtime/executable.h"
#include "fxx/runtime/frozen_plans.h"
#include "recording.h"

namespace fxx::plan {
namespace {

using fxx::testing::Function;
using fxx::testing::Tensors;

/// The plan of a function whose first `weights` inputs are constant.
struct Planned {
  Planned(Function function, Tensors examples, size_t weights = 0)
      : function(std::move(function)),
        tensors(std::move(examples)),
        program(Program::of(fxx::testing::record(this->function, tensors))) {
    for (size_t i = 0; i < weights; ++i) program.inputs[i].kind = InputKind::Parameter;
    plan = make_plan(program, inputs(), packed);
  }

  Stack inputs() const { return {tensors.begin(), tensors.end()}; }
  bool agrees_on(const at::Tensor& last) {
    tensors.back() = last;
    return at::allclose(plan.run(inputs(), workspace).at(0).toTensor(), function(tensors), 1e-4,
                        1e-4);
  }
  /// A letter for each step: elementwise, gemm, attention, its backward, window, a weight's
  /// gradient, moments, int8 or a call of ATen.
  std::string steps() const {
    std::string letters;
    for (const Step& step : std::span(plan.steps).first(plan.steps.size() - 1))
      letters += std::string_view("egabwdmic").at(step.task.index());
    return letters;
  }

  Function function;
  Tensors tensors;
  Program program;
  Weights packed;
  Plan plan;
  Workspace workspace;
};

at::Tensor pointwise_chain(const Tensors& t) { return (t[0].t() * 2).tanh().unsqueeze(0) + 1; }

TEST(Plan, FusesAChainAndLeavesNoStepForAView) {
  Planned planned([](const Tensors& t) { return (t[0].t() * 2).tanh() + 1; }, {at::randn({5, 7})});
  EXPECT_EQ(planned.steps(), "e");
  EXPECT_EQ(planned.plan.arena_bytes, 0U);
  EXPECT_TRUE(planned.agrees_on(at::randn({5, 7})));
  EXPECT_TRUE(planned.agrees_on(at::randn({7, 5}).t()));
}

TEST(Plan, GivesALayerItsBiasItsResidualAndItsActivation) {
  Planned planned([](const Tensors& t) { return (at::linear(t[2], t[0], t[1]) + t[2]).relu(); },
                  {at::randn({20, 20}), at::randn({20}), at::randn({3, 20})}, 2);
  ASSERT_EQ(planned.steps(), "g");
  const auto& task = std::get<kernels::Gemm>(planned.plan.steps[0].task);
  EXPECT_TRUE(task.epilogue.bias && task.epilogue.residual && !task.filter.strides);
  EXPECT_EQ(task.epilogue.activation, kernels::Op::Relu);
  EXPECT_TRUE(planned.agrees_on(at::randn({3, 20})));
}

TEST(Plan, CallsAnOperatorThatHasNoRule) {
  Planned planned([](const Tensors& t) { return t[0].sin().cumprod(1).neg(); },
                  {at::randn({4, 6})});
  EXPECT_EQ(planned.steps(), "ece");
  EXPECT_TRUE(planned.agrees_on(at::randn({4, 6})));
}

TEST(Plan, ReusesTheMemoryOfValuesThatAreDead) {
  const auto layers = [](const Tensors& t) {
    at::Tensor x = t[1];
    for (int layer = 0; layer < 10; ++layer) x = at::linear(x, t[0]).tanh();
    return x;
  };
  const at::Tensor x = at::randn({64, 32});
  Planned planned(layers, {at::randn({32, 32}) / 8, x}, 1);
  EXPECT_LE(planned.plan.arena_bytes, 3 * x.nbytes());
  EXPECT_TRUE(planned.agrees_on(at::randn({64, 32})));
}

TEST(Plan, KeepsAResultFromTheNextRun) {
  Planned planned(pointwise_chain, {at::randn({5, 7})});
  const at::Tensor first = planned.plan.run(planned.inputs(), planned.workspace)[0].toTensor();
  const at::Tensor copy = first.clone();
  EXPECT_TRUE(planned.agrees_on(at::randn({5, 7})));
  EXPECT_TRUE(first.equal(copy));
}

TEST(Executable, RunsAProgramOnFusedKernelsOnceItsShapesAreInferred) {
  const auto graph = fxx::testing::record(pointwise_chain, {at::randn({5, 7})});
  for (Node& node : graph->nodes()) node.value = {};
  const at::Tensor x = at::randn({2, 9});
  Host host;
  const Program program = infer_shapes(Program::of(graph), {x}, host).program;
  EXPECT_EQ(fxx::testing::result_of(*program.graph).value.tensor()->sizes, Sizes({1, 9, 2}));
  const Executable executable(program, Executable::Kernels::Frozen);
  EXPECT_TRUE(at::allclose(executable.run({x})[0].toTensor(), pointwise_chain({x}), 1e-5, 1e-5));
  EXPECT_NE(executable.frozen_plans()->find({x}), nullptr);
  EXPECT_THROW(executable.run({at::randn({3, 9})}), c10::ValueError);
}

}  // namespace
}  // namespace fxx::plan
