#include "fxx/targets/cpu/machine.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/cpu/Utils.h>
#include <ATen/native/CPUBlas.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mm.h>
#include <c10/core/CPUAllocator.h>

namespace fxx::kernels {

const Kernels& best() {
#ifdef __x86_64__
  static const std::string capability = at::get_cpu_capability();
  static const Kernels& chosen = capability == "AVX512" ? kAvx512
                                 : capability == "AVX2" ? kAvx2
                                                        : kPortable;
  return chosen;
#else
  return kPortable;
#endif
}

void in_parallel(int64_t count, int64_t cycles_each,
                 c10::function_ref<void(int64_t begin, int64_t end)> work) {
  // Waking a thread, and moving the data to its cache and back, takes about this long.
  constexpr int64_t kWorthSharing = 16'000;
  if (count * cycles_each < 2 * kWorthSharing) return work(0, count);
  at::parallel_for(0, count, std::max<int64_t>(kWorthSharing / cycles_each, 1), work);
}

int64_t thread_count() { return at::get_num_threads(); }

/// MKL does not use AVX-512 on every processor that has it.
bool is_blas_quicker() { return at::hasMKL() && best().name == "AVX2"; }

/// They would only push all else out. The gain has been measured on AMD's cores alone.
bool should_stream([[maybe_unused]] int64_t bytes) {
#ifdef __x86_64__
  constexpr int64_t kBeyondTheCaches = int64_t{96} << 20;
  return bytes > kBeyondTheCaches && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

bool has_bfloat16_products() {
  static const bool has_products = [] {
    const c10::IValue flag = at::cpu::get_cpu_capabilities()["avx512_bf16"];
    return at::hasMKLDNN() && best().name == "AVX-512" && flag.isBool() && flag.toBool();
  }();
  return has_products && at::globalContext().userEnabledMkldnn();
}

bool may_round_to_bfloat16() {
  return has_bfloat16_products() &&
         at::globalContext().float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL) ==
             at::Float32Precision::BF16;
}

void multiply_bfloat16(const BFloat16Product& product) {
  const auto& [rows, columns, depth, a, a_pitch, b, b_pitch, sums, sums_pitch, adds] = product;
  at::native::cpublas::brgemm(rows, columns, depth, a_pitch, b_pitch, sums_pitch, adds, a, b, sums);
  at::native::cpublas::brgemm_release();
}

void multiply_by_blas(const Gemm& task, Buffers buffers) {
  const auto matrix = [&](const Gemm::Matrices& given, c10::IntArrayRef sizes,
                          c10::IntArrayRef strides) {
    return at::from_blob(given.place.in<float>(buffers), sizes, strides, at::kFloat);
  };
  const auto [rows, depth, columns] =
      std::array{c10::multiply_integers(task.rows), task.filter.channels, task.filter.columns};
  const Filter::Strides strides = task.filter.strides.value_or(Filter::Strides{});
  at::Tensor sums = matrix(task.output, {rows, columns}, {task.output_stride, 1});
  at::mm_out(sums,
             matrix(task.input, {rows, depth}, {task.input_step == 1 ? depth : 1, task.input_step}),
             matrix(task.weight, {depth, columns}, {strides.channel, strides.column}));
}

void* scratch(size_t bytes, Scratch kind) {
  thread_local std::array<std::pair<c10::DataPtr, size_t>, 3> kinds;
  auto& [memory, size] = kinds[static_cast<size_t>(kind)];
  if (bytes > size) {
    memory = c10::GetDefaultCPUAllocator()->allocate(bytes);
    size = bytes;
  }
  return memory.get();
}

}  // namespace fxx::kernels
