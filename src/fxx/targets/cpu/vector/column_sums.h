// The sums over all rows of an elementwise task, as the gradients of biases and norms are.
#pragma once

#include <mutex>

#include "fxx/targets/cpu/vector/basics.h"

namespace fxx::kernels::CPU_CAPABILITY {

/// One row of totals for each `ColumnSum`. They are doubles, so neither the number of rows nor the
/// order in which threads end shows in a float.
class ColumnSums {
 public:
  explicit ColumnSums(const Elementwise& task)
      : task_(task),
        totals_(std::ranges::count(task.code, Op::ColumnSum, &Elementwise::Instruction::op) *
                task.length) {}

  /// What one thread has added.
  class Share {
   public:
    explicit Share(ColumnSums& all)
        : all_(all), recent_(all.totals_.size()), totals_(all.totals_.size()) {}

    /// The rows of a block, for the next `ColumnSum` of the code.
    void add(const float* rows, int64_t count) {
      using V = Vec<float>;
      const int64_t length = all_.task_.length;
      float* sums = recent_.data() + std::exchange(next_, next_ + length);
      const auto add_columns = [&](int64_t c, int width) C10_ALWAYS_INLINE_ATTRIBUTE {
        const auto at = [&](int64_t row) { return V::loadu(rows + (row * length) + c, width); };
        V sum(0);
        int64_t row = 0;
        // In a single chain each addition would wait for the last.
        for (; row + 4 <= count; row += 4)
          sum += (at(row) + at(row + 1)) + (at(row + 2) + at(row + 3));
        for (; row < count; ++row) sum += at(row);
        (V::loadu(sums + c, width) + sum).store(sums + c, width);
      };
      int64_t c = 0;
      for (; c + kLanes<float> <= length; c += kLanes<float>) add_columns(c, kLanes<float>);
      if (c < length) add_columns(c, static_cast<int>(length - c));
    }

    void end_block() {
      constexpr int64_t kBlocksInFloat = 16;
      if (std::exchange(next_, 0) > 0 && ++blocks_ % kBlocksInFloat == 0) widen();
    }

    void finish() {
      if (totals_.empty()) return;
      widen();
      const std::scoped_lock lock(all_.mutex_);
      for (size_t i = 0; i < totals_.size(); ++i) all_.totals_[i] += totals_[i];
    }

   private:
    void widen() {
      for (size_t i = 0; i < totals_.size(); ++i) totals_[i] += std::exchange(recent_[i], 0);
    }

    ColumnSums& all_;
    std::vector<float> recent_;
    std::vector<double> totals_;
    int64_t next_ = 0;
    int64_t blocks_ = 0;
  };

  void store(Buffers buffers) const {
    if (totals_.empty()) return;
    const double* next = totals_.data();
    for (const Elementwise::Instruction& instruction : task_.code) {
      if (instruction.op != Op::ColumnSum) continue;
      auto* sums = task_.accesses[instruction.access].place.in<float>(buffers);
      for (int64_t c = 0; c < task_.length; ++c)
        sums[c] = static_cast<float>(*next++ * instruction.constant);
    }
  }

 private:
  const Elementwise& task_;
  std::vector<double> totals_;
  std::mutex mutex_;
};

}  // namespace fxx::kernels::CPU_CAPABILITY
