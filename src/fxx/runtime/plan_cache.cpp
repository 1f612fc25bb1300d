#include "fxx/runtime/plan_cache.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <pthread.h>

#include "fxx/plan/nibble_cache.h"
#include "fxx/runtime/training_plan.h"
#include "fxx/shape/infer.h"

namespace fxx {
namespace {

constexpr size_t kMostBytes = size_t{128} << 20;
/// So that a small graph cannot have a million plans.
constexpr size_t kLeastBytesEach = size_t{64} << 10;
constexpr size_t kMostCountedKeys = 8192;
constexpr int kMostMissesToPlan = 64;

struct IdleWorkspaces {
  /// A child must not inherit the lock from another thread.
  IdleWorkspaces() {
    constexpr auto kUnlock = [] { all().mutex.unlock(); };
    pthread_atfork([] { all().mutex.lock(); }, kUnlock, kUnlock);
  }

  static IdleWorkspaces& all() {
    static auto* const idle = new IdleWorkspaces;  // Caches may outlive the statics.
    return *idle;
  }

  std::mutex mutex;
  std::list<plan::Workspace> spaces;
};

}  // namespace

std::string reason_of(const std::exception& error) {
  const auto* own = dynamic_cast<const c10::Error*>(&error);
  const std::string text = own != nullptr ? own->what_without_backtrace() : error.what();
  return text.substr(0, text.find('\n'));
}

bool is_watched() {
  const c10::DispatchKeySet watchers(
      {kRecordKey, c10::DispatchKey::Tracer, c10::DispatchKey::FuncTorchDynamicLayerFrontMode});
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  return (keys.included_ - keys.excluded_).has_any(watchers) ||
         c10::impl::TorchDispatchModeTLS::any_modes_set();
}

Stack run_plan(const plan::Plan& plan, const Stack& inputs,
               c10::function_ref<void()> release_inputs) {
  auto& [mutex, idle] = IdleWorkspaces::all();
  std::list<plan::Workspace> taken;
  if (const std::scoped_lock lock(mutex); !idle.empty())
    taken.splice(taken.end(), idle, idle.begin());
  if (taken.empty()) taken.emplace_back();
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  Stack results = plan.run(inputs, taken.front(), release_inputs);
  const std::scoped_lock lock(mutex);
  idle.splice(idle.begin(), taken);
  return results;
}

PlanCache::~PlanCache() {
  if (slots_.empty()) return;
  slots_.clear();
  plan::trim_nibbles();
  auto& [mutex, idle] = IdleWorkspaces::all();
  const std::scoped_lock lock(mutex);
  idle.clear();
}

int64_t PlanCache::settings() {
  return (4 * static_cast<int64_t>(c10::get_default_dtype_as_scalartype())) +
         (kernels::has_bfloat16_products() ? 2 : 0) + (kernels::may_round_to_bfloat16() ? 1 : 0);
}

std::string PlanCache::Entry::describe() const {
  if (training) return training->describe();
  return plan ? plan->str() : "no plan for the latest sizes: " + obstacle;
}

std::shared_ptr<const PlanCache::Entry> PlanCache::find(const Key& key) {
  const std::scoped_lock lock(mutex_);
  if (slots_.empty() || slots_.front().key != key) {
    const auto found = by_key_.find(key);
    if (found == by_key_.end()) return nullptr;
    slots_.splice(slots_.begin(), slots_, found->second);
  }
  slots_.front().was_found = true;
  return slots_.front().entry;
}

std::shared_ptr<const PlanCache::Entry> PlanCache::latest(int64_t graph) const {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(slots_, graph, [](const Slot& slot) { return slot.key[0]; });
  return found != slots_.end() ? found->entry : nullptr;
}

bool PlanCache::is_due(const Key& key) {
  const size_t hash = c10::hash<Key>()(key);
  const std::scoped_lock lock(mutex_);
  if (misses_.size() == kMostCountedKeys) misses_.clear();
  return ++misses_[hash] >= misses_to_plan_ && misses_.erase(hash) > 0;
}

bool PlanCache::add(const Key& key, std::shared_ptr<const Entry> entry) {
  const size_t bytes = std::max({entry->plan ? entry->plan->own_bytes : 0,
                                 entry->training ? entry->training->bytes() : 0, kLeastBytesEach});
  std::list<Slot> dropped;
  const std::scoped_lock lock(mutex_);
  const auto drop = [&](std::list<Slot>::iterator slot) {
    bytes_ -= slot->bytes;
    by_key_.erase(slot->key);
    dropped.splice(dropped.end(), slots_, slot);
  };
  if (const auto old = by_key_.find(key); old != by_key_.end()) drop(old->second);
  while (!slots_.empty() && bytes_ + bytes > kMostBytes) {
    // More sizes take turns than there is room for, and planning them all would be in vain.
    if (!slots_.back().was_found)
      misses_to_plan_ = std::min(2 * misses_to_plan_, kMostMissesToPlan);
    drop(std::prev(slots_.end()));
  }
  slots_.push_front({key, std::move(entry), bytes});
  by_key_.emplace(key, slots_.begin());
  bytes_ += bytes;
  return !dropped.empty();
}

}  // namespace fxx
