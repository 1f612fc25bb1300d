#include <map>

#include "fxx/plan/plan.h"

namespace fxx::plan {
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
