// From a fusion to a task: drops what is not wanted, orders and merges the dimensions, and gives
// out the registers.
#include <algorithm>
#include <numeric>

#include "fxx/plan/fusion.h"

namespace fxx::plan {
namespace {

using Task = kernels::Elementwise;

constexpr int64_t kLeastBlock = 256;

std::span<const int16_t> operands_of(const auto& term) {
  return std::span(term.operands).first(info(term.op).arity);
}

std::vector<bool> live_terms(const Fusion& fusion, const std::vector<bool>& wanted,
                             Buffers& buffers) {
  std::vector<bool> live(fusion.terms.size());
  for (size_t i = live.size(); i-- > 0;) {
    const Fusion::Term& term = fusion.terms[i];
    if (is_store(term.op)) live[i] = wanted[buffers.id_of(term.tensor)];
    if (term.op == Op::Gather) live[i] = true;  // It checks its positions.
    if (!live[i]) continue;
    for (const int16_t operand : operands_of(term)) live[operand] = true;
  }
  return live;
}

Dims broadcast_strides(const at::Tensor& tensor, size_t rank) {
  Dims strides(rank, 0);
  for (int64_t d = 0; d < tensor.dim(); ++d)
    strides[rank - tensor.dim() + d] = tensor.size(d) > 1 ? tensor.stride(d) : 0;
  return strides;
}

/// So far the strides of each access are those of the fusion's dimensions. They become those of as
/// few as can be, in the order of the access that `leads`, and the last is the row.
void arrange(Task& task, const Dims& sizes, std::optional<int64_t> axis, size_t leads) {
  Dims order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(), [&](int64_t d) {
    return std::pair(d == axis ? -1 : task.accesses[leads].row_strides[d], -d);
  });
  Dims kept;
  for (const int64_t d : order) {
    if (sizes[d] == 1) continue;
    const auto continues = [&](const Task::Access& access) {
      return access.row_strides[kept.back()] == access.row_strides[d] * sizes[d];
    };
    if (!kept.empty() && d != axis && std::ranges::all_of(task.accesses, continues)) {
      task.rows.back() *= sizes[d];
      kept.back() = d;
    } else {
      task.rows.push_back(sizes[d]);
      kept.push_back(d);
    }
  }
  for (Task::Access& access : task.accesses) {
    const Dims strides = std::exchange(access.row_strides, {});
    for (const int64_t d : kept) access.row_strides.push_back(strides[d]);
    access.step = kept.empty() ? 1 : access.row_strides.pop_back_val();
  }
  task.length = kept.empty() ? 1 : task.rows.pop_back_val();
}

/// A row of a few elements costs more than a strided store, as when three colours become the last
/// dimension of an image. A load that runs along a long dimension then leads in place of `store`.
size_t choose_lead(const Task& task, const Dims& sizes, size_t store) {
  constexpr int64_t kShortRow = 4;
  constexpr int64_t kLongRow = 32;
  const auto row_length = [&](const Task::Access& access) {
    const auto* unit = std::ranges::find(access.row_strides, 1);
    return unit != access.row_strides.end() ? sizes[unit - access.row_strides.begin()] : 0;
  };
  if (task.accesses.size() != 2 || row_length(task.accesses[store]) > kShortRow) return store;
  const Task::Access& other = task.accesses[1 - store];
  return row_length(other) >= kLongRow ? 1 - store : store;
}

void choose_blocks(Task& task, bool has_whole_rows) {
  constexpr int64_t kCachedBytes = 20 << 10;
  constexpr int64_t kWidestVector = 16;
  const int64_t each = kCachedBytes / ((task.register_count + 1) * (task.is_double ? 8 : 4));
  const int64_t size =
      std::clamp<int64_t>(each - (each % kLeastBlock), kLeastBlock, 4 * kLeastBlock);
  task.block_length = has_whole_rows ? task.length : std::min(task.length, size);
  task.block_rows = std::max<int64_t>(size / task.length, 1);
  if (task.block_rows > kWidestVector) task.block_rows -= task.block_rows % kWidestVector;
  task.block_rows = std::min(task.block_rows, c10::multiply_integers(task.rows));
}

void classify(const Task& task, Task::Access& access, bool per_row) {
  if (per_row) access.step = 1;
  bool follows_on = true;
  int64_t expected = per_row ? 1 : task.length;
  for (size_t d = task.rows.size(); d-- > 0; expected *= task.rows[d])
    follows_on = follows_on && access.row_strides[d] == expected;
  access.is_dense = access.step == 1 && (follows_on || task.block_rows == 1) &&
                    access.dtype == (task.is_double ? at::kDouble : at::kFloat) &&
                    !access.is_invariant;
}

bool is_invariant(const Task& task, const Task::Access& access) {
  const auto is_zero = [](int64_t stride) { return stride == 0; };
  return std::ranges::all_of(access.row_strides, is_zero) &&
         (access.step == 0 || (!task.rows.empty() && task.length <= kLeastBlock));
}

}  // namespace

void assign_registers(Task& task) {
  std::vector<size_t> last_reader(task.code.size());
  for (size_t i = 0; i < task.code.size(); ++i) {
    for (const int16_t operand : operands_of(task.code[i])) last_reader[operand] = i;
  }
  const auto is_pinned = [&](const Task::Instruction& instruction) {
    return instruction.op == Op::Load && task.accesses[instruction.access].is_invariant;
  };
  std::vector<int16_t> free;
  for (size_t i = 0; i < task.code.size(); ++i) {
    Task::Instruction& instruction = task.code[i];
    const auto release_operands = [&] {
      for (const int16_t operand : operands_of(instruction)) {
        const Task::Instruction& source = task.code[operand];
        if (last_reader[operand] != i || source.op == Op::Constant || is_pinned(source)) continue;
        free.push_back(source.result);
        last_reader[operand] = 0;
      }
    };
    // Arithmetic may write over what it reads.
    if (instruction.op < Op::Constant) release_operands();
    if (instruction.op != Op::Constant && !is_store(instruction.op)) {
      if (free.empty() || is_pinned(instruction))
        free.push_back(static_cast<int16_t>(task.register_count++));
      instruction.result = free.back();
      free.pop_back();
    }
    release_operands();
  }
}

std::optional<Step> assemble(const Fusion& fusion, const std::vector<bool>& wanted,
                             Buffers& buffers) {
  const std::vector<bool> live = live_terms(fusion, wanted, buffers);
  Step step{fusion.node};
  Task task{.is_double = fusion.is_double};
  std::vector<int16_t> moved(live.size());
  size_t leads = 0;
  for (size_t i = 0; i < live.size(); ++i) {
    if (!live[i]) continue;
    const Fusion::Term& term = fusion.terms[i];
    moved[i] = static_cast<int16_t>(task.code.size());
    Task::Instruction instruction{
        .op = term.op, .per_row = term.per_row, .constant = term.constant};
    std::ranges::transform(operands_of(term), instruction.operands.begin(),
                           [&](int16_t operand) { return moved[operand]; });
    if (term.tensor.defined()) {
      instruction.access = static_cast<int16_t>(task.accesses.size());
      task.accesses.push_back({buffers.place_of(term.tensor), term.tensor.scalar_type(),
                               broadcast_strides(term.tensor, fusion.sizes.size())});
      (is_store(term.op) ? step.writes : step.reads).push_back(buffers.id_of(term.tensor));
    }
    if (term.op == Op::Store) {
      if (!term.per_row) leads = instruction.access;
      Task::Instruction& source = task.code[instruction.operands[0]];
      if (source.access == Task::kNone) source.access = instruction.access;
    }
    task.code.push_back(instruction);
  }
  if (task.code.empty()) return std::nullopt;

  const bool has_whole_rows =
      std::ranges::any_of(task.code, [](const Task::Instruction& instruction) {
        return instruction.per_row || instruction.op == Op::SwapHalves ||
               instruction.op == Op::ColumnSum;
      });
  arrange(task, fusion.sizes, has_whole_rows ? fusion.axis : std::nullopt,
          has_whole_rows ? leads : choose_lead(task, fusion.sizes, leads));
  for (Task::Access& access : task.accesses) access.is_invariant = is_invariant(task, access);
  assign_registers(task);
  choose_blocks(task, has_whole_rows);
  for (const Task::Instruction& instruction : task.code) {
    if (instruction.op == Op::Load || instruction.op == Op::Store)
      classify(task, task.accesses[instruction.access], instruction.per_row);
  }
  step.task = std::move(task);
  return step;
}

}  // namespace fxx::plan
