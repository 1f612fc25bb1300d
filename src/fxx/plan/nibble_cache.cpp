#include "fxx/plan/nibble_cache.h"

#include <c10/core/impl/COW.h>
#include <c10/util/hash.h>
#include <pthread.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "fxx/interpreter/storage.h"

namespace fxx::plan {
namespace {

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;
/// Those of the codes, the scales and any zeros.
using Sources = c10::SmallVector<c10::StorageImpl*, 3>;

bool is_untouched(const c10::StorageImpl* storage) { return is_copy_on_write(*storage); }

class NibbleCache {
 public:
  static NibbleCache& all() {
    static auto* const cache = new NibbleCache;  // Plans may outlive the statics.
    return *cache;
  }

  /// The storages, the places in them, the dtypes and the sizes.
  using Key = std::array<int64_t, 13>;

  c10::Storage find(const Key& key, const Sources& sources, const Sources& changeable,
                    c10::function_ref<c10::Storage()> pack) {
    const std::scoped_lock lock(mutex_);
    const auto [found, is_new] = entries_.try_emplace(key);
    Entry& entry = found->second;
    if (is_new) {
      for (c10::StorageImpl* storage : sources) entry.sources.push_back(weak(storage));
      if (entries_.size() > 2 * kept_) drop_expired();
      // A tensor that is made for one call is not worth packing.
      if (!changeable.empty()) return {};
    }
    if (!std::exchange(entry.is_tried, true) && std::ranges::all_of(changeable, can_watch)) {
      entry.nibbles = pack();
      for (c10::StorageImpl* storage : entry.nibbles ? changeable : Sources()) watch(storage);
    }
    if (entry.nibbles && !std::ranges::all_of(changeable, is_untouched)) entry.nibbles = {};
    return entry.nibbles;
  }

  void trim() {
    const std::scoped_lock lock(mutex_);
    drop_expired();
  }

 private:
  struct Entry {
    std::vector<WeakStorage> sources;  ///< So that their addresses stay theirs.
    bool is_tried = false;
    c10::Storage nibbles;
  };
  struct Hash {
    size_t operator()(const Key& key) const { return c10::get_hash(key[0], key[1], key[2]); }
  };

  /// A child must not inherit the lock from another thread.
  NibbleCache() {
    constexpr auto kUnlock = [] { all().mutex_.unlock(); };
    pthread_atfork([] { all().mutex_.lock(); }, kUnlock, kUnlock);
  }

  static WeakStorage weak(c10::StorageImpl* storage) {
    return WeakStorage(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage));
  }

  static bool can_watch(const c10::StorageImpl* storage) { return can_watch_writes(*storage); }

  /// Only once, or a copy that is stale would look fresh again.
  void watch(c10::StorageImpl* storage) {
    if (watched_.try_emplace(storage, weak(storage)).second)
      c10::impl::cow::lazy_clone_storage(*storage);
  }

  void drop_expired() {
    std::erase_if(watched_, [](const auto& item) { return item.second.expired(); });
    std::erase_if(entries_, [](const auto& item) {
      return std::ranges::any_of(item.second.sources, &WeakStorage::expired);
    });
    kept_ = entries_.size();
  }

  std::mutex mutex_;
  std::unordered_map<Key, Entry, Hash> entries_;
  std::unordered_map<const c10::StorageImpl*, WeakStorage> watched_;
  size_t kept_ = 0;
};

}  // namespace

c10::Storage find_nibbles(const Plan& plan, const kernels::Gemm& task, const Workspace& space) {
  if (!task.quantization) return {};
  const auto& [group, scale, zero, nibbles] = *task.quantization;
  NibbleCache::Key key{};
  auto* next = key.begin();
  Sources sources;
  Sources changeable;
  const auto add = [&](kernels::BufferRef place, c10::ScalarType dtype) {
    const c10::Storage& constant = plan.buffers[place.buffer].storage;
    sources.push_back((constant ? constant : space.storages[place.buffer]).unsafeGetStorageImpl());
    if (!constant) changeable.push_back(sources.back());
    *next++ = reinterpret_cast<intptr_t>(sources.back());
    *next++ =
        reinterpret_cast<intptr_t>(place.in_bytes(dtype).in<std::byte>(space.addresses.data()));
    *next++ = static_cast<int64_t>(dtype);
  };
  add(task.weight.place, task.filter.dtype);
  add(scale.place, scale.dtype);
  if (zero) add(zero->place, zero->dtype);
  std::ranges::copy(
      std::array{task.filter.columns, task.filter.channels, group, std::ssize(changeable)}, next);
  return NibbleCache::all().find(key, sources, changeable, [&] {
    c10::Storage packed;
    kernels::best().pack_nibbles(task, space.addresses.data(), [&](size_t bytes) {
      packed = allocate_pages(bytes);
      return packed.mutable_data();
    });
    return packed;
  });
}

void trim_nibbles() { NibbleCache::all().trim(); }

}  // namespace fxx::plan
