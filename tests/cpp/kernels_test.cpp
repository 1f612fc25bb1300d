// Each set of kernels that this processor can run, on tasks written by hand.
#include <ATen/ops/allclose.h>
#include <ATen/ops/avg_pool2d.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/full.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/randn.h>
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

TEST_P(KernelTest, GemmHandlesEveryRemainderOfRowsAndColumns) {
  constexpr int64_t kDepth = 19;
  const int64_t width = GetParam()->panel_width;
  for (const int64_t rows : {1, 5, 6, 7, 15}) {
    for (const int64_t columns : {int64_t{1}, width - 1, width, (2 * width) + 3}) {
      const int64_t padded = (columns + width - 1) / width * width;
      const at::Tensor input = at::randn({rows, kDepth});
      const at::Tensor weight = at::randn({kDepth, columns});
      const at::Tensor bias = at::randn({padded});
      const at::Tensor residual = at::randn({rows, columns});
      const at::Tensor panels = unset({kDepth, padded});
      const at::Tensor output = unset({rows, columns});
      GetParam()->pack(weight.const_data_ptr<float>(), {columns, 1}, kDepth, columns,
                       panels.mutable_data_ptr<float>());
      const Gemm task{.rows = {rows},
                      .columns = columns,
                      .input = {add(input)},
                      .row_strides = {kDepth},
                      .run_length = kDepth,
                      .weight = {add(panels)},
                      .bias = add(bias),
                      .residual = add(residual),
                      .activation = Op::Relu,
                      .output = {add(output)},
                      .output_stride = columns};
      GetParam()->gemm(task, buffers());
      EXPECT_TRUE(
          is_close(output, input.mm(weight).add(bias.slice(0, 0, columns)).add(residual).relu()))
          << rows << " x " << columns;
    }
  }
}

TEST_P(KernelTest, GemmReadsABatchOfTransposedWeightsWhereTheyLie) {
  const at::Tensor input = at::randn({3, 4, 9});
  const at::Tensor weight = at::randn({3, 21, 9});
  const at::Tensor output = unset({3, 4, 21});
  const Gemm task{.batches = {3},
                  .rows = {4},
                  .columns = 21,
                  .input = {add(input), {input.stride(0)}},
                  .row_strides = {9},
                  .run_length = 9,
                  .weight = {add(weight), {weight.stride(0)}},
                  .weight_strides = Gemm::Strides{1, 9},
                  .output = {add(output), {output.stride(0)}},
                  .output_stride = 21};
  GetParam()->gemm(task, buffers());
  EXPECT_TRUE(is_close(output, input.bmm(weight.mT())));
}

TEST_P(KernelTest, WindowsAgreeWithPoolingAndDepthwiseConvolution) {
  constexpr int64_t kChannels = 19;
  const at::Tensor pixels = at::randn({2, 7, 6, kChannels});
  const at::Tensor images = pixels.permute({0, 3, 1, 2});
  const at::Tensor weight = at::randn({kChannels, 1, 3, 3});
  const at::Tensor bias = at::randn({kChannels});
  const at::Tensor taps =
      at::cat({weight.view({kChannels, 9}).t(), bias.unsqueeze(0)}).contiguous();
  using enum Window::Kind;
  const std::vector<std::pair<Window::Kind, at::Tensor>> cases = {
      {Weighted, at::conv2d(images, weight, bias, 2, 1, 1, kChannels)},
      {Max, at::max_pool2d(images, 3, 2, 1)},
      {Mean, at::avg_pool2d(images, 3, 2, 1, false, false)},
      {MeanWithPadding, at::avg_pool2d(images, 3, 2, 1, false, true)}};
  for (const auto& [kind, expected] : cases) {
    const at::Tensor output = unset({2, 4, 3, kChannels});
    const Window task{kind,        2,           kChannels, {7, 4, 3, 2, 1}, {6, 3, 3, 2, 1},
                      add(pixels), add(output), add(taps)};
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
