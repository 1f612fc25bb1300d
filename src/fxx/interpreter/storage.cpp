#include "fxx/interpreter/storage.h"

#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/COW.h>
#include <sys/mman.h>

#include <cstdlib>
#include <list>
#include <mutex>
#include <unordered_map>

#include "fxx/shape/fake_tensor.h"

namespace fxx {

constexpr size_t kHugePage = size_t{2} << 20;

namespace {

c10::Storage allocate_aligned(size_t bytes, size_t alignment) {
  const c10::Storage::use_byte_size_t in_bytes;
  c10::Allocator* usual = c10::GetCPUAllocator();
  void* memory = nullptr;
  // The usual allocator has the usual error, too.
  if (bytes < kHugePage || posix_memalign(&memory, alignment, bytes) != 0)
    return {in_bytes, static_cast<int64_t>(bytes), usual, /*resizable=*/true};
  c10::DataPtr owner(memory, memory, std::free, c10::kCPU);
  // A refusal only costs time.
  if (size_t rest = bytes; std::align(kHugePage, kHugePage, memory, rest) != nullptr)
    madvise(memory, rest - (rest % kHugePage), MADV_HUGEPAGE);
  return {in_bytes, bytes, std::move(owner), usual, /*resizable=*/true};
}

/// glibc fits no aligned block into the hole that one of its size has left, and the heap grows.
c10::Storage allocate_block(size_t bytes) {
  return allocate_aligned(bytes, alignof(std::max_align_t));
}

}  // namespace

c10::Storage allocate_pages(size_t bytes) { return allocate_aligned(bytes, kHugePage); }

struct PagePool::Spares {
  /// It stands before the data. Copy-on-write takes only a `DataPtr` with no other context.
  struct alignas(c10::gAlignment) Loan {
    c10::Storage block;
    std::weak_ptr<Spares> lender;
  };

  // No one waits for the lock, since a forked child may have it from a thread that is gone.
  static void give_back(void* data) {
    constexpr size_t kMostBlocks = 2;
    Loan loan = std::move(static_cast<Loan*>(data)[-1]);
    const std::shared_ptr<Spares> spares = loan.lender.lock();
    if (!spares) return;
    const std::unique_lock lock(spares->mutex, std::try_to_lock);
    if (!lock) return;
    spares->blocks.push_front(std::move(loan.block));
    if (spares->blocks.size() > kMostBlocks) spares->blocks.pop_back();
  }

  c10::Storage take(size_t bytes) {
    const std::unique_lock lock(mutex, std::try_to_lock);
    if (!lock) return allocate_block(bytes);
    const auto found = std::ranges::find(blocks, bytes, &c10::Storage::nbytes);
    if (found == blocks.end()) {
      blocks.clear();
      return allocate_block(bytes);
    }
    c10::Storage block = std::move(*found);
    blocks.erase(found);
    return block;
  }

  std::mutex mutex;
  std::list<c10::Storage> blocks;
};

PagePool::PagePool() : spares_(std::make_shared<Spares>()) {}

c10::Storage PagePool::allocate(size_t bytes) {
  if (bytes < kHugePage) return allocate_pages(bytes);
  size_t room = c10::gAlignment + sizeof(Spares::Loan) + bytes;
  c10::Storage block = spares_->take(room);
  void* start = block.mutable_data();
  std::align(c10::gAlignment, sizeof(Spares::Loan) + bytes, start, room);
  void* data = new (start) Spares::Loan{std::move(block), spares_} + 1;
  return {c10::Storage::use_byte_size_t(), bytes,
          c10::DataPtr(data, data, Spares::give_back, c10::kCPU), c10::GetCPUAllocator(),
          /*resizable=*/true};
}

at::Tensor empty_on_pages(c10::IntArrayRef sizes, const at::TensorOptions& options) {
  if (!options.device().is_cpu()) return at::empty(sizes, options);
  const size_t bytes = c10::multiply_integers(sizes) * options.dtype().itemsize();
  return at::empty({0}, options).set_(allocate_pages(bytes), 0, sizes);
}

bool can_watch_writes(const c10::StorageImpl& storage) {
  return storage.resizable() &&
         (c10::impl::cow::has_simple_data_ptr(storage) || is_copy_on_write(storage));
}

bool is_copy_on_write(const c10::StorageImpl& storage) {
  return c10::impl::cow::is_cow_data_ptr(storage.data_ptr());
}

std::vector<at::Tensor> held_elsewhere(std::span<const at::Tensor> tensors) {
  std::unordered_map<const c10::TensorImpl*, size_t> handles;
  for (const at::Tensor& tensor : tensors) ++handles[tensor.unsafeGetTensorImpl()];
  std::unordered_map<const c10::StorageImpl*, size_t> owners;
  for (auto [impl, count] : handles) {
    const auto held = c10::raw::intrusive_ptr::use_count(const_cast<c10::TensorImpl*>(impl));
    if (impl->has_storage() && held == count) ++owners[impl->storage().unsafeGetStorageImpl()];
  }
  std::vector<at::Tensor> shared;
  std::ranges::copy_if(tensors, std::back_inserter(shared), [&](const at::Tensor& tensor) {
    if (!tensor.has_storage()) return true;
    const c10::Storage& storage = tensor.storage();
    // A mapped file cannot be resized.
    return !storage.resizable() || owners[storage.unsafeGetStorageImpl()] != storage.use_count();
  });
  return shared;
}

void make_private(std::span<at::Tensor> state, std::span<const at::Tensor> originals) {
  std::unordered_map<const c10::StorageImpl*, c10::Storage> copies;
  for (const at::Tensor& original : originals) {
    if (original.has_storage()) copies[original.storage().unsafeGetStorageImpl()];
  }
  for (at::Tensor& tensor : state) {
    tensor = is_plain(tensor) ? tensor.detach().resolve_conj().resolve_neg() : tensor.clone();
    if (!is_plain(tensor)) continue;
    const auto found = copies.find(tensor.storage().unsafeGetStorageImpl());
    if (found == copies.end()) continue;
    c10::Storage& copy = found->second;
    const at::TensorOptions options = tensor.options();
    if (!copy) {
      const at::Tensor bytes = at::empty({0}, options.dtype(at::kByte)).set_(tensor.storage());
      copy = empty_on_pages(bytes.sizes(), bytes.options()).copy_(bytes).storage();
    }
    tensor = at::empty({0}, options)
                 .set_(copy, tensor.storage_offset(), tensor.sizes(), tensor.strides());
  }
}

}  // namespace fxx
