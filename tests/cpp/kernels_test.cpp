// Each set of kernels that this processor can run, on tasks written by hand.
#include <ATen/TensorOperators.h>
#include <ATen/ops/allclose.h>
#include <ATen/ops/avg_pool2d.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/full.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <gtest/gtest.h>

#include "fxx/targets/cpu/machine.h"

namespace fxx::kernels {
namespace {

class KernelTest : public ::testing::TestWithParam<const Kernels*> {
 protected:
  BufferRef add(const at::Tensor& tensor) {
    tensors_.push_back(tensor);
    addresses_.push_back(static_cast<std::byte*>(tensor.data_ptr()));
    return {static_cast<uint32_t>(addresses_.size() - 1)};
  }
  Buffers buffers() const { return addresses_.data(); }

 private:
  std::vector<at::Tensor> tensors_;
  std::vector<std::byte*> addresses_;
};

/// A kernel that skips an element leaves a NaN.
at::Tensor unset(c10::IntArrayRef sizes) { return at::full(sizes, NAN); }

bool is_close(const at::Tensor& actual, const at::Tensor& expected) {
  return actual.sizes() == expected.sizes() && at::allclose(actual, expected, 1e-4, 1e-4);
}

TEST_P(KernelTest, GemmHandlesEveryRemainderAndEveryLayoutOfTheWeight) {
  enum class Form : uint8_t { Packed, DenseRows, DenseColumns };
  const int64_t width = GetParam()->panel_width;
  for (const auto& [rows, depth] : {std::pair{1, 19},
                                    {2, 531},
                                    {4, 70},
                                    {5, 19},
                                    {6, 19},
                                    {7, 531},
                                    {15, 531},
                                    {16, 801},
                                    {17, 70},
                                    {32, 385},
                                    {70, 531}}) {
    for (const int64_t columns : {int64_t{1}, width - 1, width, (2 * width) + 19}) {
      for (const Form form : {Form::Packed, Form::DenseRows, Form::DenseColumns}) {
        const at::Tensor input = at::randn({rows, depth}) / 8;
        const at::Tensor weight =
            form == Form::DenseRows ? at::randn({depth, columns}) : at::randn({columns, depth}).t();
        const at::Tensor vectors = at::randn({3, columns});
        const at::Tensor residual = at::randn({rows, columns});
        const at::Tensor output = unset({rows, columns});
        Gemm task{.rows = {rows},
                  .input = {add(input)},
                  .row_strides = {depth},
                  .weight = {add(weight)},
                  .filter = {columns, depth, 1, {{weight.stride(1), weight.stride(0)}}},
                  .epilogue = {add(vectors[0]), add(vectors[1]), add(vectors[2]), add(residual),
                               Op::Relu},
                  .output = {add(output)},
                  .output_stride = columns};
        if (form == Form::Packed) {
          const at::Tensor panels = unset({(columns + width - 1) / width, depth, width});
          GetParam()->pack(weight.const_data_ptr<float>(), task.filter,
                           panels.mutable_data_ptr<float>());
          task.weight = {add(panels)};
          task.filter.strides.reset();
        }
        GetParam()->gemm(task, buffers());
        const at::Tensor sums = ((input.mm(weight) + vectors[0]) * vectors[1]) + vectors[2];
        EXPECT_TRUE(is_close(output, (sums + residual).relu()))
            << rows << " x " << depth << " x " << columns << ", " << static_cast<int>(form);
      }
    }
  }
}

TEST_P(KernelTest, GemmReadsABatchOfTransposedWeightsWhereTheyLie) {
  const at::Tensor input = at::randn({3, 4, 9});
  const at::Tensor weight = at::randn({3, 21, 9});
  const at::Tensor output = unset({3, 4, 21});
  const Gemm task{.batches = {3},
                  .rows = {4},
                  .input = {add(input), {input.stride(0)}},
                  .row_strides = {9},
                  .weight = {add(weight), {weight.stride(0)}},
                  .filter = {21, 9, 1, {{9, 1}}},
                  .output = {add(output), {output.stride(0)}},
                  .output_stride = 21};
  GetParam()->gemm(task, buffers());
  EXPECT_TRUE(is_close(output, input.bmm(weight.mT())));
}

TEST_P(KernelTest, AttentionAgreesWithAtensUnderEveryKindOfMask) {
  using enum Attention::Masking;
  constexpr int64_t kLength = 150;
  const at::Tensor query = at::randn({2, 4, kLength, 20});
  const at::Tensor key = at::randn({2, 2, kLength, 20});
  const at::Tensor value = at::randn({2, 2, kLength, 70});
  const at::Tensor band = at::full({kLength, kLength}, true).tril().triu(-40);
  const auto heads = [&](const at::Tensor& t) {
    return Attention::Heads{add(t), t.stride(0), t.stride(1), t.stride(2)};
  };
  for (const Attention::Masking masking : {None, Causal, Bool, Float}) {
    const at::Tensor mask = masking == Float ? band.log() + at::randn(band.sizes()) : band;
    const at::Tensor output = unset({2, 4, kLength, 70});
    const Attention task{at::kFloat,
                         2,
                         4,
                         2,
                         kLength,
                         kLength,
                         20,
                         70,
                         0.25F,
                         masking,
                         heads(query),
                         heads(key),
                         heads(value),
                         heads(mask.expand({2, 4, -1, -1})),
                         heads(output)};
    GetParam()->attention(task, buffers());
    const at::Tensor expected = at::scaled_dot_product_attention(
        query, key, value, masking >= Bool ? std::optional(mask) : std::nullopt, 0,
        masking == Causal, 0.25, true);
    EXPECT_TRUE(is_close(output, expected)) << static_cast<int>(masking);
  }
}

TEST_P(KernelTest, ExpIsWithinTwoRoundingsFromZeroToInfinity) {
  const at::Tensor input = at::cat({at::linspace(-110, 95, 1021), at::full({1}, NAN),
                                    at::full({1}, INFINITY), at::full({1}, -INFINITY)});
  const at::Tensor output = unset({1024});
  const Elementwise task{.length = 1024,
                         .block_length = 1024,
                         .register_count = 1,
                         .accesses = {{add(input), at::kFloat, {}, 1, true, false},
                                      {add(output), at::kFloat, {}, 1, true, false}},
                         .code = {{.op = Op::Load, .access = 0, .result = 0},
                                  {.op = Op::Exp, .operands = {0}, .result = 0},
                                  {.op = Op::Store, .operands = {1}, .access = 1}}};
  GetParam()->elementwise(task, buffers());
  EXPECT_TRUE(
      at::allclose(output, input.to(at::kDouble).exp().to(at::kFloat), 2.4e-7, 1.5e-45, true));
}

TEST_P(KernelTest, WindowsAgreeWithPoolingAndDepthwiseConvolution) {
  constexpr int64_t kChannels = 19;
  const at::Tensor pixels = at::randn({2, 7, 16, kChannels});
  const at::Tensor images = pixels.permute({0, 3, 1, 2});
  const at::Tensor weight = at::randn({kChannels, 1, 3, 3});
  const at::Tensor bias = at::randn({kChannels});
  const at::Tensor taps = weight.view({kChannels, 9}).t().contiguous();
  using enum Window::Kind;
  const std::vector<std::pair<Window::Kind, at::Tensor>> cases = {
      {Weighted, at::conv2d(images, weight, bias, 2, 1, 1, kChannels)},
      {Max, at::max_pool2d(images, 3, 2, 1)},
      {Mean, at::avg_pool2d(images, 3, 2, 1, false, false)},
      {MeanWithPadding, at::avg_pool2d(images, 3, 2, 1, false, true)}};
  for (const auto& [kind, expected] : cases) {
    const at::Tensor output = unset({2, 4, 8, kChannels});
    const Window task{kind,        2,           kChannels, {7, 4, 3, 2, 1}, {16, 8, 3, 2, 1},
                      add(pixels), add(output), add(taps), {add(bias)}};
    GetParam()->window(task, buffers());
    EXPECT_TRUE(is_close(output.permute({0, 3, 1, 2}), expected)) << static_cast<int>(kind);
  }
}

TEST_P(KernelTest, ElementwiseReadsStridedRowsInSeveralBlocks) {
  constexpr int64_t kLength = 300;
  const at::Tensor input = at::randn({kLength, 3});
  const at::Tensor output = unset({3, kLength});
  const Elementwise task{.rows = {3},
                         .length = kLength,
                         .block_length = 256,
                         .register_count = 2,
                         .accesses = {{add(input), at::kFloat, {1}, 3, false, false},
                                      {add(output), at::kFloat, {kLength}, 1, true, false}},
                         .code = {{.op = Op::Load, .access = 0, .result = 0},
                                  {.op = Op::Tanh, .operands = {0}, .result = 1},
                                  {.op = Op::Constant, .constant = 2},
                                  {.op = Op::Mul, .operands = {1, 2}, .result = 1},
                                  {.op = Op::Store, .operands = {3}, .access = 1}}};
  GetParam()->elementwise(task, buffers());
  EXPECT_TRUE(is_close(output, input.t().tanh().mul(2)));
}

std::vector<const Kernels*> runnable_kernels() {
  std::vector<const Kernels*> sets = {&kPortable};
#ifdef __x86_64__
  if (&best() != &kPortable) sets.push_back(&kAvx2);
  if (&best() == &kAvx512) sets.push_back(&kAvx512);
#endif
  return sets;
}

INSTANTIATE_TEST_SUITE_P(InstructionSets, KernelTest, ::testing::ValuesIn(runnable_kernels()));

}  // namespace
}  // namespace fxx::kernels
