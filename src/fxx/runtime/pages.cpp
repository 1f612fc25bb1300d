#include "fxx/runtime/pages.h"

#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <cstdlib>

namespace fxx {

c10::Storage allocate_pages(size_t bytes) {
  constexpr size_t kHugePage = size_t{2} << 20;
  const c10::Storage::use_byte_size_t in_bytes;
  c10::Allocator* usual = c10::GetCPUAllocator();
  void* memory = nullptr;
  // The usual allocator has the usual error, too.
  if (bytes < kHugePage || posix_memalign(&memory, kHugePage, bytes) != 0)
    return {in_bytes, static_cast<int64_t>(bytes), usual, /*resizable=*/true};
  c10::DataPtr owner(memory, memory, std::free, c10::kCPU);
  madvise(memory, bytes - (bytes % kHugePage), MADV_HUGEPAGE);  // A refusal only costs time.
  return {in_bytes, bytes, std::move(owner), usual, /*resizable=*/true};
}

at::Tensor empty_on_pages(c10::IntArrayRef sizes, const at::TensorOptions& options) {
  if (!options.device().is_cpu()) return at::empty(sizes, options);
  const size_t bytes = c10::multiply_integers(sizes) * options.dtype().itemsize();
  return at::empty({0}, options).set_(allocate_pages(bytes), 0, sizes);
}

}  // namespace fxx
