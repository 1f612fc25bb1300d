// The elementwise interpreter. Its registers are small enough to stay in the first cache, and large
// enough that choosing an instruction costs little beside running it.
#pragma once

#include "fxx/targets/cpu/vector/arithmetic.h"
#include "fxx/targets/cpu/vector/column_sums.h"
#include "fxx/targets/cpu/vector/conversions.h"
#include "fxx/targets/cpu/vector/lookahead.h"
#include "fxx/targets/cpu/vector/reductions.h"

namespace fxx::kernels::CPU_CAPABILITY {

/// One thread's share of a task.
template <class T>
class Machine {
 public:
  using Instruction = Elementwise::Instruction;
  using Access = Elementwise::Access;
  using V = Vec<T>;

  Machine(const Elementwise& task, Buffers buffers, ColumnSums& sums)
      : task_(task),
        buffers_(buffers),
        sums_(sums),
        // The spare vector lets a row be filled with whole ones.
        register_size_(round_up(task.block_rows * task.block_length, kLanes<T>) + kLanes<T>) {
    const int64_t in_registers = task.register_count * register_size_;
    registers_ =
        static_cast<T*>(scratch((in_registers + (task.code.size() * kConstant)) * sizeof(T)));
    for (size_t i = 0; i < task.code.size(); ++i) {
      values_[i] = {nullptr, -1};
      if (task.code[i].op != Op::Constant) continue;
      T* constant = registers_ + in_registers + (i * kConstant);
      fill(constant, static_cast<T>(task.code[i].constant), kConstant);
      values_[i] = {constant, 0};
    }
  }

  void run(int64_t first_block, int64_t end_block) {
    const int64_t pieces = divide_up(task_.length, task_.block_length);
    const int64_t rows = count_of(task_.rows);
    constexpr int64_t kCachedElements = 1 << 14;
    const int64_t shares = std::ranges::count_if(
        task_.code, [](const Instruction& instruction) { return instruction.op < Op::Constant; });
    const bool is_large = shares > 0 && rows * task_.length > kCachedElements;
    const auto code = std::span(task_.code);
    for (int64_t block = first_block; block < end_block; ++block) {
      row_ = block / pieces * task_.block_rows;
      column_ = block % pieces * task_.block_length;
      rows_ = std::min(task_.block_rows, rows - row_);
      length_ = std::min(task_.block_length, task_.length - column_);
      if (is_large) look_ahead(shares);
      for (size_t i = 0; i < code.size(); ++i) run(code[i], values_[i]);
      sums_.end_block();
    }
    sums_.finish();
  }

 private:
  static constexpr int64_t kConstant = kTurn * kLanes<T>;

  void look_ahead(int64_t shares) {
    lookahead_.clear();
    for (const Instruction& instruction : task_.code) {
      if (instruction.per_row || (instruction.op != Op::Load && instruction.op != Op::Store))
        continue;
      if (const T* block = in_place(instruction)) lookahead_.add(block + (rows_ * length_));
    }
    lookahead_.spread(rows_ * length_ * sizeof(T), shares);
  }

  int64_t width(const Instruction& instruction) const { return instruction.per_row ? 1 : length_; }

  /// The block's own place in memory, if that can serve as its register.
  T* in_place(const Instruction& instruction) const {
    if (instruction.access == Elementwise::kNone) return nullptr;
    const Access& access = task_.accesses[instruction.access];
    if (!access.is_dense || rows_ * width(instruction) % kLanes<T> != 0) return nullptr;
    return start<T>(access) + Cursor(task_.rows, access.row_strides, row_).offset();
  }

  template <class Element>
  Element* start(const Access& access) const {
    return access.place.in<Element>(buffers_) + (column_ * access.step);
  }

  void run(const Instruction& instruction, Source<T>& value) {
    if (instruction.op == Op::Constant) return;
    const auto [a, b, c] = instruction.operands;
    if constexpr (std::is_same_v<T, float>) {
      if (instruction.op == Op::ColumnSum) return sums_.add(values_[a].data, rows_);
    }
    T* const direct = in_place(instruction);
    if (instruction.op == Op::Store) {
      if (values_[a].data != direct) store(instruction, values_[a]);
      return;
    }
    T* const result =
        direct != nullptr ? direct : registers_ + (instruction.result * register_size_);
    switch (instruction.op) {
      case Op::Load:
        if (direct == nullptr && !(value.data && task_.accesses[instruction.access].is_invariant))
          load(instruction, result);
        break;
      case Op::Spread: spread(values_[a].data, result); break;
      case Op::SwapHalves: swap_halves(values_[a].data, result); break;
      case Op::Gather: gather(instruction, values_[a].data, result); break;
      case Op::RowSum: for_rows<row_sum<T>>(values_[a].data, result); break;
      case Op::RowMean: for_rows<row_mean<T>>(values_[a].data, result); break;
      case Op::RowMax: for_rows<row_max<T>>(values_[a].data, result); break;
      default:
        lookahead_.fetch_share();
        loop_for<T>(instruction.op)(result, {values_[a], values_[b], values_[c]},
                                    rows_ * width(instruction));
    }
    value.data = result;
  }

  static void fill(T* to, T number, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes<T>) V(number).store(to + i);
  }

  void load(const Instruction& instruction, T* result) const {
    const Access& access = task_.accesses[instruction.access];
    with_element_type(access.dtype, [&]<class Element>(Element*) {
      const Element* from = start<Element>(access);
      const int64_t count = width(instruction);
      const int64_t step = access.step;
      T* to = result;
      Cursor(task_.rows, access.row_strides, row_).take(rows_, [&](int64_t offset) {
        if (step == 0) {
          fill(to, c10::convert<T>(c10::load(from + offset)), count);
        } else {
          convert_row(from + offset, step, to, 1, count);
        }
        to += count;
      });
    });
  }

  void store(const Instruction& instruction, Source<T> value) const {
    const Access& access = task_.accesses[instruction.access];
    with_element_type(access.dtype, [&]<class Element>(Element*) {
      auto* to = start<Element>(access);
      const int64_t count = width(instruction);
      const int64_t step = access.step;
      const T* from = value.data;
      Cursor(task_.rows, access.row_strides, row_).take(rows_, [&](int64_t offset) {
        convert_row(from, 1, to + offset, step, count);
        from += count;
      });
    });
  }

  void gather(const Instruction& instruction, const T* positions, T* result) const {
    const Access& access = task_.accesses[instruction.access];
    with_element_type(access.dtype, [&]<class Element>(Element*) {
      for (int64_t row = 0; row < rows_; ++row) {
        TORCH_CHECK_INDEX(positions[row] >= 0 && positions[row] < instruction.constant,
                          "index out of range in self");
        const int64_t offset = static_cast<int64_t>(positions[row]) * length_;
        convert_row(start<Element>(access) + offset, 1, result + (row * length_), 1, length_);
      }
    });
  }

  void spread(const T* numbers, T* result) const {
    for (int64_t row = 0, length = length_; row < rows_; ++row)
      fill(result + (row * length), numbers[row], length);
  }

  void swap_halves(const T* from, T* result) const {
    const int64_t half = length_ / 2;
    for (int64_t at = 0, end = rows_ * length_; at < end; at += 2 * half) {
      copy_elements(from + at + half, result + at, half);
      copy_elements(from + at, result + at + half, half);
    }
  }

  template <auto kReduce>
  [[gnu::flatten]] void for_rows(const T* from, T* result) const {
    for (int64_t row = 0, length = length_; row < rows_; ++row)
      result[row] = kReduce(std::span(from + (row * length), length));
  }

  const Elementwise& task_;
  Buffers buffers_;
  ColumnSums::Share sums_;
  int64_t register_size_;
  T* registers_;
  Lookahead lookahead_;
  std::array<Source<T>, Elementwise::kMaxInstructions> values_;
  // The block.
  int64_t row_ = 0;
  int64_t column_ = 0;
  int64_t rows_ = 0;
  int64_t length_ = 0;
};

inline void run_elementwise(const Elementwise& task, Buffers buffers) {
  const int64_t blocks =
      divide_up(count_of(task.rows), task.block_rows) * divide_up(task.length, task.block_length);
  const int64_t cycles = (task.block_rows * task.block_length * std::ssize(task.code) / 4) + 1;
  ColumnSums sums(task);
  in_parallel(blocks, cycles, [&](int64_t begin, int64_t end) {
    if (task.is_double) return Machine<double>(task, buffers, sums).run(begin, end);
    Machine<float>(task, buffers, sums).run(begin, end);
  });
  sums.store(buffers);
}

}  // namespace fxx::kernels::CPU_CAPABILITY
