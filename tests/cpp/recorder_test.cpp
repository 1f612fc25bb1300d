#include <ATen/ops/arange.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/rand.h>
#include <c10/core/GradMode.h>
#include <gtest/gtest.h>

#include "fxx/ir/print.h"
#include "fxx/ir/refusal.h"
#include "recording.h"

namespace fxx::testing {
namespace {

TEST(Recorder, KeepsCompositeOperatorsWhole) {
  const auto graph = record([](const Tensors& t) { return at::linear(t[0], t[1]).softmax(-1); },
                            {at::rand({2, 5, 3}), at::rand({4, 3}).requires_grad_()});
  EXPECT_EQ(calls(*graph), "linear softmax");
  const TensorSpec& result = *result_of(*graph).value.tensor();
  EXPECT_EQ(result.sizes, Sizes({2, 5, 4}));
  EXPECT_TRUE(result.requires_grad);
}

TEST(Recorder, LeavesOutDefaultsAndUnpacksResults) {
  const auto graph =
      record([](const Tensors& t) { return std::get<1>(t[0].sum(0, false, at::kDouble).max(0)); },
             {at::rand({2, 3})});
  EXPECT_EQ(calls(*graph), "sum_1 max_1 getitem getitem_1");
  EXPECT_EQ(format_node(*graph->root()->next()->next()),
            "%sum_1 : [num_users=1] = call_function[target=torch.ops.aten.sum.dim_IntList](args = "
            "(%x, [0]), kwargs = {dtype: torch.float64})");
  EXPECT_EQ(result_of(*graph).name().str(), "getitem_1");
}

TEST(Recorder, LiftsAnOuterTensorAndNeverWritesToIt) {
  const at::Tensor outer = at::arange(3.0);
  const auto graph =
      record([&](const Tensors& t) { return outer.add_(t[0]) * outer; }, {at::rand({3})});
  EXPECT_EQ((*graph->nodes().begin()).name().str(), "c_constant");
  EXPECT_EQ(result_of(*graph).inputs().front().value->name().str(), "add_");
  EXPECT_TRUE(outer.equal(at::arange(3.0)));
}

TEST(Recorder, SeesGuardsChangeGradMode) {
  const auto graph = record(
      [](const Tensors& t) {
        const at::Tensor scale = [&] {
          const c10::NoGradGuard no_grad;
          return t[0].exp();
        }();
        return t[0] * scale;
      },
      {at::rand({3})});
  EXPECT_EQ(calls(*graph), "enter_grad_mode exp exit_grad_mode mul");
}

TEST(Recorder, RefusesToBranchOnDataButNotOnLiterals) {
  const Tensors inputs = {at::rand({3})};
  EXPECT_THROW(
      record([](const Tensors& t) { return t[0].sum().is_nonzero() ? t[0] : -t[0]; }, inputs),
      Refusal);
  const auto graph =
      record([](const Tensors& t) { return at::arange(3).sum().is_nonzero() ? t[0].sin() : -t[0]; },
             inputs);
  EXPECT_EQ(calls(*graph), "arange sum_1 sin");
}

TEST(Recorder, FakeTensorsThrowOutsideTheirRecording) {
  at::Tensor escaped;
  record([&](const Tensors& t) { return escaped = t[0].neg(); }, {at::rand({3})});
  EXPECT_THROW(escaped.neg(), Refusal);
  EXPECT_THROW(escaped.const_data_ptr(), c10::Error);
}

}  // namespace
}  // namespace fxx::testing
