#include "fxx/plan/buffers.h"

#include <map>

#include "fxx/plan/plan.h"
#include "fxx/shape/fake_tensor.h"

namespace fxx::plan {

at::Tensor Buffers::add(const Layout& layout, Buffer::Kind kind) {
  const c10::Storage storage = fake_storage(static_cast<int64_t>(layout.bytes()), at::kCPU);
  ids_.emplace(storage.unsafeGetStorageImpl(), std::pair(all_.size(), storage));
  all_.push_back({kind, layout.bytes()});
  return layout.on(storage);
}

bool Buffers::is_stand_in(const at::Tensor& tensor) {
  return tensor.has_storage() && tensor.is_cpu() && tensor.numel() > 0 &&
         tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get() == nullptr;
}

BufferId Buffers::id_of(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  const auto [found, is_new] =
      ids_.emplace(storage.unsafeGetStorageImpl(), std::pair(all_.size(), storage));
  if (is_new) all_.push_back({.kind = Buffer::Kind::Constant, .storage = storage});
  return found->second.first;
}

View Buffers::view_of(const at::Tensor& tensor) {
  return {id_of(tensor), tensor.storage_offset(), Layout::of(tensor)};
}

kernels::BufferRef Buffers::place_of(const at::Tensor& tensor) {
  return {id_of(tensor), tensor.storage_offset()};
}

at::Tensor Weights::derived(std::string form, std::vector<at::Tensor> sources,
                            c10::function_ref<at::Tensor()> make) {
  std::vector<int64_t> identity;
  for (const at::Tensor& source : sources) {
    identity.push_back(source.defined() ? source.dim() : -1);
    if (!source.defined()) continue;
    identity.push_back(reinterpret_cast<intptr_t>(source.const_data_ptr()));
    for (const c10::IntArrayRef numbers : {source.sizes(), source.strides()})
      identity.insert(identity.end(), numbers.begin(), numbers.end());
  }
  Entry& entry = entries_[{std::move(form), std::move(identity)}];
  if (!entry.tensor.defined()) entry = {make(), std::move(sources)};
  return entry.tensor;
}

void Weights::trim() {
  std::erase_if(entries_, [](const auto& item) {
    const at::Tensor& tensor = item.second.tensor;
    return !tensor.defined() ||
           (tensor.use_count() == 1 && (!tensor.has_storage() || tensor.storage().unique()));
  });
}

namespace {

/// Takes the lowest gap that fits, which keeps the arena small and so in the cache.
class Arena {
 public:
  size_t take(size_t bytes) {
    constexpr size_t kAlignment = 64;
    bytes = (bytes + kAlignment - 1) / kAlignment * kAlignment;
    size_t start = 0;
    for (const auto& [begin, end] : taken_) {
      if (begin - start >= bytes) break;
      start = end;
    }
    taken_[start] = start + bytes;
    size_ = std::max(size_, start + bytes);
    return start;
  }
  void give_back(size_t start) { taken_.erase(start); }
  size_t size() const { return size_; }

 private:
  std::map<size_t, size_t> taken_;
  size_t size_ = 0;
};

/// For each step, the buffers that no later one touches.
std::vector<std::vector<BufferId>> last_uses(const Plan& plan) {
  std::vector<size_t> last(plan.buffers.size(), plan.steps.size());
  for (const auto& [position, place] : plan.inputs) {
    if (const View* view = std::get_if<View>(&place)) last[view->buffer] = 0;
  }
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    for (const BufferId id : plan.steps[i].reads) last[id] = i;
    for (const BufferId id : plan.steps[i].writes) last[id] = i;
  }
  std::vector<std::vector<BufferId>> ending(plan.steps.size() + 1);
  for (BufferId id = 0; id < last.size(); ++id) ending[last[id]].push_back(id);
  return ending;
}

}  // namespace

void assign_memory(Plan& plan) {
  using Kind = Buffer::Kind;
  const std::vector<std::vector<BufferId>> ending = last_uses(plan);
  std::vector<bool> begun(plan.buffers.size());
  Arena arena;
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    Step& step = plan.steps[i];
    for (const BufferId id : step.writes) {
      if (begun[id]) continue;
      begun[id] = true;
      Buffer& buffer = plan.buffers[id];
      if (buffer.kind == Kind::Arena) buffer.offset = arena.take(buffer.bytes);
      if (buffer.kind == Kind::Allocated) step.allocates.push_back(id);
    }
    for (const BufferId id : ending[i]) {
      const Buffer& buffer = plan.buffers[id];
      if (buffer.kind == Kind::Arena) arena.give_back(buffer.offset);
      if (buffer.kind == Kind::Allocated || buffer.kind == Kind::Given) step.releases.push_back(id);
    }
  }
  plan.arena_bytes = arena.size();
}

}  // namespace fxx::plan
