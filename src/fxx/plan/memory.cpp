// When each buffer is allocated and released, or where in the arena it lies.
#include <map>

#include "fxx/plan/plan.h"

namespace fxx::plan {
namespace {

/// Takes the lowest gap that fits, which keeps the arena small and so in the cache.
class Arena {
 public:
  size_t take(size_t bytes) {
    bytes = aligned(bytes);
    const auto gap = std::ranges::find_if(
        gaps_, [&](const auto& range) { return range.second - range.first >= bytes; });
    const auto [begin, end] = *gap;
    gaps_.erase(gap);
    if (begin + bytes < end) gaps_.emplace(begin + bytes, end);
    size_ = std::max(size_, begin + bytes);
    return begin;
  }

  void give_back(size_t begin, size_t bytes) {
    size_t end = begin + aligned(bytes);
    if (const auto after = gaps_.extract(end)) end = after.mapped();
    const auto next = gaps_.lower_bound(begin);
    if (next != gaps_.begin() && std::prev(next)->second == begin) begin = std::prev(next)->first;
    gaps_[begin] = end;
  }

  size_t size() const { return size_; }

 private:
  static size_t aligned(size_t bytes) {
    constexpr size_t kAlignment = 64;
    return (bytes + kAlignment - 1) / kAlignment * kAlignment;
  }

  /// From where each begins to where it ends.
  std::map<size_t, size_t> gaps_ = {{0, std::numeric_limits<size_t>::max()}};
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

void assign_memory(Plan& plan, size_t largest_in_arena) {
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
      if (buffer.kind == Kind::Arena && buffer.bytes > largest_in_arena)
        buffer.kind = Kind::Allocated;
      if (buffer.kind == Kind::Arena) buffer.offset = arena.take(buffer.bytes);
      if (buffer.kind == Kind::Allocated) step.allocates.push_back(id);
    }
    for (const BufferId id : ending[i]) {
      const Buffer& buffer = plan.buffers[id];
      if (buffer.kind == Kind::Arena) arena.give_back(buffer.offset, buffer.bytes);
      if (buffer.kind == Kind::Allocated || buffer.kind == Kind::Given) step.releases.push_back(id);
    }
  }
  plan.arena_bytes = arena.size();
}

}  // namespace fxx::plan
