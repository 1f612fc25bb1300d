#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rand.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "fxx/shape/rule.h"
#include "recording.h"

namespace fxx::testing {
namespace {

TEST(Rules, NameOperatorsThatExist) {
  for (const auto& [name, rule] : rules_by_name()) EXPECT_NO_THROW(Operator::named(name)) << name;
}

/// A tensor whose dimensions lie in a random order in memory, some with gaps or broadcast.
at::Tensor scrambled(std::vector<int64_t> sizes, std::mt19937& random) {
  std::vector<int64_t> order = {0, 1, 2, 3};
  std::ranges::shuffle(order, random);
  std::vector<int64_t> strides(sizes.size());
  int64_t step = 1;
  for (const int64_t d : order) {
    strides[d] = random() % 8 == 0 ? 0 : step;
    step *= sizes[d] + (random() % 4 == 0 ? 1 : 0);
  }
  return at::rand({step}).as_strided(sizes, strides);
}

TEST(Rules, GiveEagersLayoutForAnyStrides) {
  const std::vector<Function> functions = {
      [](const Tensors& t) { return t[0] + t[1]; },
      [](const Tensors& t) { return t[1].select(0, 0) * t[0]; },
      [](const Tensors& t) { return t[0].sum(1, true).lt(t[1]); },
      [](const Tensors& t) { return t[0].exp(); },
      [](const Tensors& t) { return t[0].clone(); },
      [](const Tensors& t) { return t[0].to(at::kDouble); },
      [](const Tensors& t) { return t[0].flatten(1, 2); },
      [](const Tensors& t) { return t[0].slice(2, -2, 9, 2).unsqueeze(1).squeeze(); },
      [](const Tensors& t) { return t[0].unsqueeze(0).expand({2, 3, -1, -1, -1, -1}); },
      [](const Tensors& t) { return t[0].matmul(t[1].mT()); },
      [](const Tensors& t) { return at::cat({t[0], t[1]}, 1); },
      [](const Tensors& t) { return at::conv2d(t[0], t[1]); },
      [](const Tensors& t) { return t[0].index({std::nullopt, at::ones({2}, at::kLong) - 1}); },
  };
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 200; ++round) {
    std::vector<int64_t> sizes(4);
    std::ranges::generate(sizes, [&] { return 1 + (random() % 3); });
    const Tensors inputs = {scrambled(sizes, random), scrambled(sizes, random)};
    for (const Function& function : functions) {
      const at::Tensor real = function(inputs);
      const auto graph = record(function, inputs);
      const TensorSpec& fake = *result_of(*graph).value.tensor();
      SCOPED_TRACE(c10::str(calls(*graph), ' ', inputs[0].sizes(), inputs[0].strides(),
                            inputs[1].strides()));
      ASSERT_EQ(c10::SymIntArrayRef(fake.sizes), real.sym_sizes());
      ASSERT_TRUE(strides_agree(fake.sizes, fake.strides, real.sym_strides()))
          << c10::SymIntArrayRef(fake.strides) << real.strides();
      ASSERT_EQ(fake.storage_offset, real.sym_storage_offset());
      ASSERT_EQ(fake.dtype, real.scalar_type());
    }
  }
}

TEST(Rules, CarrySymbolicSizes) {
  const auto graph = record(
      [](const Tensors& t) {
        const at::Tensor rows = t[0].index({t[0].select(1, 0).gt(0.5)});
        const at::Tensor hidden = at::layer_norm(at::linear(rows, t[1]).relu(), {6});
        return at::cat({hidden, hidden}, 1)
            .view({-1, 3, 2, 2})
            .transpose(1, 2)
            .softmax(-1)
            .sum(2)
            .flatten();
      },
      {at::rand({5, 4}), at::rand({6, 4})});
  EXPECT_EQ(c10::str(c10::SymIntArrayRef(result_of(*graph).value.tensor()->sizes)), "[4*u0]");
}

}  // namespace
}  // namespace fxx::testing
