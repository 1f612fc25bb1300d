// CPU memory that lies on huge pages if it is large. Faulting in ordinary pages takes several times
// as long as filling them, and would be most of the time of lowering, or of a large pointwise call.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>

namespace fxx {

c10::Storage allocate_pages(size_t bytes);

/// Gives out such memory, and keeps the last few blocks that come back. A caller who drops one
/// result before asking for the next then causes no page faults.
class PagePool {
 public:
  PagePool();
  c10::Storage allocate(size_t bytes);

 private:
  struct Spares;
  std::shared_ptr<Spares> spares_;
};

/// A contiguous tensor, in such memory if it is on the CPU.
at::Tensor empty_on_pages(c10::IntArrayRef sizes, const at::TensorOptions& options);

/// Whether copy-on-write would see all later writes. NumPy's arrays, mapped files and shared memory
/// have other writers.
bool can_watch_writes(const c10::StorageImpl& storage);
/// If so, no one has asked for a mutable pointer since it was made so.
bool is_copy_on_write(const c10::StorageImpl& storage);

/// Those of `tensors` whose memory anything else can reach.
std::vector<at::Tensor> held_elsewhere(std::span<const at::Tensor> tensors);

/// Copies those of `state` that share memory with the `originals`. Tensors that share it among them
/// still do. All are detached.
void make_private(std::span<at::Tensor> state, std::span<const at::Tensor> originals);

}  // namespace fxx
