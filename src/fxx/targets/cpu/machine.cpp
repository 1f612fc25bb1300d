#include "fxx/targets/cpu/machine.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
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
  constexpr int64_t kWorthSharing = 40'000;
  if (count * cycles_each < 2 * kWorthSharing) return work(0, count);
  at::parallel_for(0, count, std::max<int64_t>(kWorthSharing / cycles_each, 1), work);
}

void* scratch(size_t bytes) {
  thread_local c10::DataPtr memory;
  thread_local size_t size = 0;
  if (bytes > size) {
    memory = c10::GetDefaultCPUAllocator()->allocate(bytes);
    size = bytes;
  }
  return memory.get();
}

}  // namespace fxx::kernels
