// Products on the processor's instructions for bfloat16, through oneDNN's micro-kernel. The rows of
// a band are copied side by side, and each panel has the numbers of two channels in turns.
#pragma once

#include <ATen/cpu/vec/functional.h>

#include "fxx/targets/cpu/vector/narrow_weights.h"

namespace fxx::kernels::CPU_CAPABILITY {

/// Rounds two rows into whole vectors of pairs. A row that is null has zeros.
inline void interleave_rows(const float* even, const float* odd, int64_t width, float* pairs) {
  for (int64_t n = 0; n < width; n += kLanes<float>) {
    const auto load = [&](const float* row) {
      return row != nullptr ? widened(row + n, width - n) : Vec<float>(0);
    };
    const auto [low, high] = at::vec::interleave2(load(even), load(odd));
    at::vec::convert_from_float<c10::BFloat16>(low, high).store(pairs + n);
  }
}

class BFloat16Band {
 public:
  BFloat16Band(const Gemm& task, Buffers buffers, int64_t first_row, int64_t count)
      : task_(task), buffers_(buffers), count_(count), depth_(task.filter.channels) {
    const int64_t floats = (kPieceRows + task.filter.block_channels() + (depth_ / 2)) * kPanelWidth;
    sums_ = static_cast<float*>(scratch((floats + (count * depth_ / 2)) * sizeof(float)));
    pairs_ = sums_ + (kPieceRows * kPanelWidth);
    block_ = pairs_ + (depth_ / 2 * kPanelWidth);
    rows_ = reinterpret_cast<c10::BFloat16*>(sums_ + floats);
    with_real_type(task.input_dtype, [&]<class T>(T*) {
      const T* input = task.input.place.in<T>(buffers);
      const int64_t length = depth_ / std::ssize(task.runs);
      c10::BFloat16* to = rows_;
      Cursor(task.rows, task.row_strides, first_row).take(count, [&](int64_t offset) {
        for (const int64_t run : task.runs)
          convert_row(input + offset + run, 1, std::exchange(to, to + length), 1, length);
      });
    });
  }

  void multiply_panel(int64_t column, const OutputTile& output) const {
    const int64_t width = std::min(kPanelWidth, task_.filter.columns - column);
    const auto* panel = static_cast<const c10::BFloat16*>(pairs_of(column, width));
    for (int64_t r = 0; r < count_; r += kPieceRows) {
      const int64_t height = std::min(kPieceRows, count_ - r);
      const int64_t pitch = round_up(width, kLanes<float>);
      output.at(r, 0).fetch_rows(height, width);
      multiply_bfloat16(
          {height, pitch, depth_, rows_ + (r * depth_), depth_, panel, kPanelWidth, sums_, pitch});
      output.at(r, 0).finish(sums_, height, width);
    }
  }

 private:
  /// Their sums stay in the first cache for the epilogue.
  static constexpr int64_t kPieceRows = 24;

  const void* pairs_of(int64_t column, int64_t width) const {
    Filter filter = task_.filter;
    if (filter.dtype == c10::kFloat) {
      const int64_t stride = filter.strides ? filter.strides->column : depth_;
      interleave(task_.weight.place.in<float>(buffers_) + (column * stride), filter, width);
    } else if (!filter.strides) {
      return task_.weight.place.in<c10::BFloat16>(buffers_) + (column * depth_);
    } else if (filter.strides->channel == 1) {
      NarrowPanel(task_, buffers_, column).pack_pairs(pairs_);
    } else {
      filter.strides = NarrowPanel::wide_strides(filter);
      interleave(NarrowPanel(task_, buffers_, column).as_floats(), filter, width);
    }
    return pairs_;
  }

  void interleave(const float* weight, const Filter& filter, int64_t width) const {
    for (int64_t first = 0, block = filter.block_channels(); first < depth_; first += block) {
      const int64_t channels = std::min(block, depth_ - first);
      const float* row = block_of(weight, filter, first, channels, width, block_);
      for (int64_t k = first; k < first + channels; k += 2, row += 2 * kPanelWidth)
        interleave_rows(row, row + kPanelWidth, width, pairs_ + (k / 2 * kPanelWidth));
    }
  }

  const Gemm& task_;
  Buffers buffers_;
  int64_t count_;
  int64_t depth_;
  float* sums_;
  float* pairs_;
  float* block_;
  c10::BFloat16* rows_;
};

}  // namespace fxx::kernels::CPU_CAPABILITY
