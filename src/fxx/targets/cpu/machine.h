// What the kernels need besides arithmetic. It is built once, for any processor.
#pragma once

#include <c10/util/FunctionRef.h>

#include "fxx/targets/cpu/tasks.h"

namespace fxx::kernels {

extern const Kernels kPortable;
extern const Kernels kAvx2;
extern const Kernels kAvx512;

/// Shares `count` items among ATen's threads, if they take enough cycles to pay for that.
void in_parallel(int64_t count, int64_t cycles_each,
                 c10::function_ref<void(int64_t begin, int64_t end)> work);

int64_t thread_count();

/// A call of oneDNN's micro-kernel. In `b`, the numbers of two rows take turns.
struct BFloat16Product {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  const c10::BFloat16* a;
  int64_t a_pitch;
  const c10::BFloat16* b;
  int64_t b_pitch;
  float* sums;
  int64_t sums_pitch;
  bool adds = false;  ///< To what the sums are.
};
void multiply_bfloat16(const BFloat16Product& product);

/// The sums of a task, without its epilogue.
void multiply_by_blas(const Gemm& task, Buffers buffers);

enum class Scratch : uint8_t { General, Weights, Rows };
/// Aligned memory of this thread's, which is good until it asks for the same kind again.
void* scratch(size_t bytes, Scratch kind = Scratch::General);

}  // namespace fxx::kernels
