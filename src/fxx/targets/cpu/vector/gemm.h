// Matrix products, in pieces: the rows of one band of one batch, times one panel of the weight.
//
// A weight that may change is read where it lies. Each block of it is packed into the cache just
// before its use, while the tiles fetch the next from memory.
#pragma once

#include "fxx/targets/cpu/vector/few_rows.h"

namespace fxx::kernels::CPU_CAPABILITY {

class GemmKernel {
 public:
  GemmKernel(const Gemm& task, Buffers buffers)
      : task_(task),
        filter_(task.filter),
        buffers_(buffers),
        rows_(count_of(task.rows)),
        panels_(divide_up(filter_.columns, kPanelWidth)),
        block_(filter_.block_channels()),
        taps_per_run_(filter_.taps / std::ssize(task.runs)) {
    // A band's input and output should stay in the second cache while the panels pass.
    constexpr int64_t kCachedFloats = 64 << 10;
    const int64_t fitting = kCachedFloats / (filter_.channels + filter_.columns);
    // But each band reads all the weights, and wide panels make up for an input that is far away.
    const bool is_heavy = filter_.strides || filter_.depth() * filter_.columns > kCachedFloats;
    const int64_t least = is_heavy ? kLargestBand : kLeastBand;
    int64_t bands = divide_up(rows_, std::clamp(fitting, least, kLargestBand));
    // Threads that share the rows also find their own results of the layer before in their caches.
    const int64_t threads = thread_count();
    const bool suits_panels =
        filter_.columns > rows_ && filter_.columns % (threads * kPanelWidth) == 0;
    if (task.batches.empty() && !suits_panels && rows_ >= threads * kLeastShare &&
        rows_ * 16 > filter_.columns)
      bands = round_up(bands, threads);
    band_ = round_up(divide_up(rows_, bands), kTileRows);
    bands_ = divide_up(rows_, band_);
  }

  int64_t piece_count() const { return count_of(task_.batches) * bands_ * panels_; }
  int64_t cycles_each() const { return band_ * (filter_.depth() + 8); }

  void run(int64_t piece, int64_t end) const {
    while (piece < end) {
      const int64_t band = piece / panels_;
      const int64_t panel = piece - (band * panels_);
      const int64_t count = std::min(panels_ - panel, end - piece);
      run_band(band / bands_, band % bands_ * band_, panel, panel + count);
      piece += count;
    }
  }

 private:
  static constexpr int64_t kLeastShare = int64_t{4} * kTileRows;
  static constexpr int64_t kLeastBand = 96;
  static constexpr int64_t kLargestBand = 384;

  /// One piece.
  struct Panel {
    std::span<const float* const> rows;
    const float* weight;  ///< From its first column on.
    int64_t width;
    bool is_last;
    OutputTile output;
    float* sums;
  };

  float* matrix(const Gemm::Matrices& matrices, int64_t batch) const {
    return matrices.place.in<float>(buffers_) +
           Cursor(task_.batches, matrices.batch_strides, batch).offset();
  }

  /// Packing the weight costs less once there are many rows, or short ones.
  bool has_few_rows() const {
    return task_.method == Gemm::Method::Direct && filter_.taps == 1 && filter_.strides &&
           filter_.strides->channel == 1 && rows_ <= kMostFewRows &&
           2 * rows_ < std::min(filter_.channels, filter_.columns);
  }

  void run_few_rows(std::span<const float* const> rows, const float* weight, int64_t stride,
                    const OutputTile& output, int64_t first_panel, int64_t end_panel) const {
    const int64_t height = round_up(std::ssize(rows), kLanes<float>);
    auto* sums = static_cast<float*>(scratch(
        height * (kPanelWidth + round_up(filter_.channels, kLanes<float>)) * sizeof(float)));
    float* packed = sums + (height * kPanelWidth);
    if (std::ssize(rows) > kDotRows) transpose_rows(rows, filter_.channels, packed);
    for (int64_t p = first_panel; p < end_panel; ++p) {
      const int64_t column = p * kPanelWidth;
      const FewRows panel{.rows = rows,
                          .weight = weight + (column * stride),
                          .stride = stride,
                          .width = std::min(kPanelWidth, filter_.columns - column),
                          .depth = filter_.channels,
                          .next = p + 1 == panels_ ? task_.next_weight.in<float>(buffers_)
                                                   : weight + ((column + kPanelWidth) * stride),
                          .sums = sums};
      multiply(panel, packed);
      output.at(0, column).finish(sums, std::ssize(rows), panel.width);
    }
  }

  void run_band(int64_t batch, int64_t first_row, int64_t first_panel, int64_t end_panel) const {
    const int64_t count = std::min(band_, rows_ - first_row);
    std::array<const float*, kLargestBand> rows;
    const float* input = matrix(task_.input, batch);
    const float** next = rows.data();
    Cursor(task_.rows, task_.row_strides, first_row).take(count, [&](int64_t offset) {
      *next++ = input + offset;
    });
    const float* weight = matrix(task_.weight, batch);
    const int64_t column_stride = filter_.strides ? filter_.strides->column : filter_.depth();
    const OutputTile output(task_.epilogue, buffers_, matrix(task_.output, batch),
                            task_.output_stride);
    if (has_few_rows()) {
      return run_few_rows(std::span(rows).first(count), weight, column_stride,
                          output.at(first_row, 0), first_panel, end_panel);
    }
    const bool rounds = task_.method == Gemm::Method::BFloat16;
    const int64_t room = (band_ + (filter_.strides ? block_ * filter_.taps : 0)) * kPanelWidth;
    const int64_t halves = rounds ? (count + kPanelWidth) * filter_.channels : 0;
    auto* sums =
        static_cast<float*>(scratch((room * sizeof(float)) + (halves * sizeof(c10::BFloat16))));
    auto* rounded = reinterpret_cast<c10::BFloat16*>(sums + room);
    for (int64_t r = 0; rounds && r < count; ++r)
      at::vec::convert(rows[r], rounded + ((kPanelWidth + r) * filter_.channels), filter_.channels);
    for (int64_t p = first_panel; p < end_panel; ++p) {
      const int64_t column = p * kPanelWidth;
      const Panel panel{.rows = std::span(rows).first(count),
                        .weight = weight + (column * column_stride),
                        .width = std::min(kPanelWidth, filter_.columns - column),
                        .is_last = p + 1 == panels_,
                        .output = output.at(first_row, column),
                        .sums = sums};
      if (rounds) {
        run_rounded(panel, rounded);
      } else {
        run_tiles(panel, column_stride);
      }
    }
  }

  /// The weights that come after a panel, spread over the `steps` of its tiles. Memory could not
  /// keep up if the first tiles fetched them all.
  Prefetch after(const Panel& panel, int64_t column_stride, int64_t steps) const {
    const bool is_dense = column_stride == filter_.depth();
    const int64_t size = panel.is_last ? task_.next_bytes
                         : is_dense    ? kPanelWidth * column_stride * int64_t{sizeof(float)}
                                       : 0;
    return {bytes(panel.is_last ? task_.next_weight.in<float>(buffers_)
                                : panel.weight + (kPanelWidth * column_stride)),
            std::min(divide_up(size, steps), 2 * kCacheLine)};
  }

  void run_tiles(const Panel& panel, int64_t column_stride) const {
    const int64_t count = std::ssize(panel.rows);
    float* packed = panel.sums + (band_ * kPanelWidth);
    Prefetch prefetch = after(panel, column_stride, divide_up(count, kTileRows) * filter_.depth());
    for (int64_t first = 0; first < filter_.channels; first += block_) {
      const int64_t channels = std::min(block_, filter_.channels - first);
      Tile tile{.runs = task_.runs,
                .start = first,
                .length = channels * taps_per_run_,
                .panel = block_of(panel.weight, filter_, first, channels, panel.width, packed),
                .width = panel.width,
                .has_partial = first > 0};
      for (int64_t r = 0, turn = 0, height = 0; r < count; r += height, ++turn) {
        height = tile_height(count - r);
        const OutputTile output = panel.output.at(r, 0);
        tile.rows = &panel.rows[r];
        tile.prefetch = column_stride == 1 && !panel.is_last
                            ? next_rows(panel, first + channels, turn)
                            : prefetch;
        tile.partial = panel.sums + (r * kPanelWidth);
        tile.output = first + channels == filter_.channels ? &output : nullptr;
        multiply(tile, height);
        prefetch.address += prefetch.pace * channels * filter_.taps;
      }
    }
  }

  /// For a weight whose rows are dense. Each of the first tiles fetches a line of every row of the
  /// next block, which begins at `channel`.
  Prefetch next_rows(const Panel& panel, int64_t channel, int64_t turn) const {
    constexpr int64_t kLine = kCacheLine / sizeof(float);
    if (!filter_.strides || turn * kLine > kPanelWidth) return {bytes(panel.weight)};
    const int64_t stride = filter_.strides->channel;
    const int64_t start = channel < filter_.channels ? channel * stride : kPanelWidth;
    return {bytes(panel.weight + start + (turn * kLine)), stride * int64_t{sizeof(float)}};
  }

  /// `rounded` has room for the panel, in which two channels take turns, and then has the rows.
  void run_rounded(const Panel& panel, c10::BFloat16* rounded) const {
    const int64_t count = std::ssize(panel.rows);
    const int64_t depth = filter_.channels;
    const int64_t pitch = round_up(panel.width, kLanes<float>);
    for (int64_t first = 0; first < depth; first += block_) {
      const int64_t channels = std::min(block_, depth - first);
      const float* row = block_of(panel.weight, filter_, first, channels, panel.width,
                                  panel.sums + (band_ * kPanelWidth));
      for (int64_t k = first; k < first + channels; k += 2, row += 2 * kPanelWidth) {
        for (int64_t n = 0; n < pitch; n += kLanes<float>) {
          const auto [low, high] = at::vec::interleave2(Vec<float>::loadu(row + n),
                                                        Vec<float>::loadu(row + kPanelWidth + n));
          at::vec::convert_from_float<c10::BFloat16>(low, high).store(rounded + (k * pitch) +
                                                                      (2 * n));
        }
      }
    }
    multiply_bfloat16(count, pitch, depth, rounded + (kPanelWidth * depth), rounded, panel.sums);
    panel.output.finish(panel.sums, count, panel.width);
  }

  const Gemm& task_;
  const Filter& filter_;
  Buffers buffers_;
  int64_t rows_;
  int64_t panels_;
  int64_t block_;
  int64_t taps_per_run_;
  int64_t band_;
  int64_t bands_;
};

inline void run_gemm(const Gemm& task, Buffers buffers) {
  const GemmKernel kernel(task, buffers);
  in_parallel(kernel.piece_count(), kernel.cycles_each(),
              [&](int64_t begin, int64_t end) { kernel.run(begin, end); });
}

}  // namespace fxx::kernels::CPU_CAPABILITY
