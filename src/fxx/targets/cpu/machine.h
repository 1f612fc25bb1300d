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

/// Aligned memory of this thread's, which is good until it asks again.
void* scratch(size_t bytes);

}  // namespace fxx::kernels
