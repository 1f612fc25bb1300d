#include "fxx/interpreter/executor.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/rand.h>
#include <gtest/gtest.h>

#include <thread>

#include "recording.h"

namespace fxx::testing {
namespace {

at::Tensor program(const Tensors& t) {
  const Tensors halves = t[0].mm(t[1]).chunk(2, 1);
  return at::cat({halves[1], halves[0] * halves[0]}, 1).add(1.5).mul(t[0].amax().item());
}

Tensors random_inputs() { return {at::rand({2, 3}), at::rand({3, 4}).requires_grad_()}; }

at::Tensor run(const Executor& executor, const Tensors& inputs) {
  return executor.run({inputs.begin(), inputs.end()}).front().toTensor();
}

TEST(Executor, GivesEagersResultsAndGradients) {
  const Executor executor(record(program, random_inputs()));
  const Tensors inputs = random_inputs();
  const at::Tensor expected = program(inputs);
  expected.sum().backward();
  const at::Tensor expected_grad = std::exchange(inputs[1].mutable_grad(), {});
  const at::Tensor actual = run(executor, inputs);
  actual.sum().backward();
  EXPECT_TRUE(actual.equal(expected));
  EXPECT_TRUE(inputs[1].grad().equal(expected_grad));
}

TEST(Executor, RunsOnSeveralThreadsAtOnce) {
  const Executor executor(record(program, random_inputs()));
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int call = 0; call < 100; ++call) {
        const Tensors inputs = random_inputs();
        EXPECT_TRUE(run(executor, inputs).equal(program(inputs)));
      }
    });
  }
}

TEST(Executor, NamesTheNodeThatFailed) {
  const Executor executor(record(program, random_inputs()));
  try {
    run(executor, {at::rand({2, 3}), at::rand({2, 4})});
    FAIL() << "the sizes do not fit";
  } catch (const NodeError& error) {
    EXPECT_STREQ(error.what(), "in node 'mm' (torch.ops.aten.mm.default)");
    EXPECT_THROW(std::rethrow_if_nested(error), c10::Error);
  }
  EXPECT_THROW(executor.run({}), c10::TypeError);
}

TEST(Executor, RunsALongChain) {
  const auto count_up = [](const Tensors& t) {
    at::Tensor x = t[0];
    for (int i = 0; i < 100'000; ++i) x = x + 1;
    return x;
  };
  const Tensors zero = {at::rand({1}).zero_()};
  EXPECT_EQ(run(Executor(record(count_up, zero)), zero).item<float>(), 100'000);
}

}  // namespace
}  // namespace fxx::testing
