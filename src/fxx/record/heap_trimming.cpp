#include "fxx/record/heap_trimming.h"

#include <malloc.h>
#include <unistd.h>

#include <atomic>
#include <fstream>

#include "fxx/shape/fake_tensor.h"

namespace fxx {
namespace {

constexpr int64_t kSlackBytes = 32 << 20;

int64_t resident_bytes() {
  int64_t mapped = 0;
  int64_t resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

}  // namespace

void trim_heap_after(const at::Tensor& result) {
  constexpr int64_t kLeastElements = 1 << 15;
  static std::atomic<int64_t> trimmed_peak;
  if (!is_plain(result) || has_symbolic_shape(result)) return;  // Asking its size may run code.
  if (result.numel() < kLeastElements || resident_bytes() < trimmed_peak + kSlackBytes) return;
  malloc_trim(0);
  trimmed_peak = std::max<int64_t>(trimmed_peak, resident_bytes());
}

bool trim_heap_after_freeing(int64_t bytes) {
  if (bytes > kSlackBytes) malloc_trim(0);
  return bytes > kSlackBytes;
}

}  // namespace fxx
