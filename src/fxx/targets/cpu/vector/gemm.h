// Matrix products, in pieces: the rows of one band of one batch, times one panel of the weight.
//
// A weight that may change is read where it lies. Each block of it is packed into the cache just
// before its use, while the tiles fetch the next from memory.
#pragma once

#include "fxx/targets/cpu/vector/packing.h"

namespace fxx::kernels::CPU_CAPABILITY {

class Multiplier {
 public:
  Multiplier(const Gemm& task, Buffers buffers)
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
    const int64_t bands = divide_up(rows_, std::clamp(fitting, least, kLargestBand));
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
  static constexpr int64_t kMostDotRows = 16;
  static constexpr int64_t kLeastBand = 96;
  static constexpr int64_t kLargestBand = 384;

  /// One piece.
  struct Panel {
    std::span<const float* const> rows;
    const float* weight;  ///< From its first column on.
    int64_t width;
    bool is_last;
    Destination destination;
    float* sums;
  };

  float* matrix(const Gemm::Matrices& matrices, int64_t batch) const {
    return matrices.place.in<float>(buffers_) +
           Cursor(task_.batches, matrices.batch_strides, batch).offset();
  }

  /// Packing costs less once there are many rows, or short ones.
  bool suits_dots() const {
    return filter_.taps == 1 && filter_.strides && filter_.strides->channel == 1 &&
           rows_ <= std::min(filter_.channels / kLanes<float>, kMostDotRows);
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
    const Destination output(task_.epilogue, buffers_, matrix(task_.output, batch),
                             task_.output_stride);
    const int64_t room = band_ + (filter_.strides ? block_ * filter_.taps : 0);
    auto* sums = static_cast<float*>(scratch(room * kPanelWidth * sizeof(float)));
    for (int64_t p = first_panel; p < end_panel; ++p) {
      const int64_t column = p * kPanelWidth;
      const Panel panel{.rows = std::span(rows).first(count),
                        .weight = weight + (column * column_stride),
                        .width = std::min(kPanelWidth, filter_.columns - column),
                        .is_last = p + 1 == panels_,
                        .destination = output.at(first_row, column),
                        .sums = sums};
      if (suits_dots()) {
        run_dots(panel, column_stride);
      } else {
        run_tiles(panel, column_stride);
      }
    }
  }

  void run_tiles(const Panel& panel, int64_t column_stride) const {
    const int64_t count = std::ssize(panel.rows);
    float* packed = panel.sums + (band_ * kPanelWidth);
    // Memory could not keep up if the first tiles fetched all of the next panel.
    const bool follows_on = column_stride == filter_.depth() && !panel.is_last;
    const int64_t pace = divide_up(kPanelWidth * sizeof(float), divide_up(count, kTileRows));
    Upcoming upcoming{bytes(panel.weight + (follows_on ? kPanelWidth * column_stride : 0)),
                      follows_on ? std::min(pace, kCacheLine) : 0};

    for (int64_t first = 0; first < filter_.channels; first += block_) {
      const int64_t channels = std::min(block_, filter_.channels - first);
      Tile tile{.runs = task_.runs,
                .start = first,
                .length = channels * taps_per_run_,
                .panel = packed,
                .width = panel.width,
                .has_partial = first > 0};
      if (const auto& strides = filter_.strides) {
        pack_block(panel.weight + (first * strides->channel), *strides, channels, filter_.taps,
                   panel.width, packed);
      } else {
        tile.panel = panel.weight + (first * filter_.taps * kPanelWidth);
      }
      for (int64_t r = 0, turn = 0, height = 0; r < count; r += height, ++turn) {
        height = tile_height(count - r);
        const Destination destination = panel.destination.at(r, 0);
        tile.rows = &panel.rows[r];
        tile.upcoming = column_stride == 1 ? next_rows(panel, first + channels, turn) : upcoming;
        tile.partial = panel.sums + (r * kPanelWidth);
        tile.destination = first + channels == filter_.channels ? &destination : nullptr;
        multiply(tile, height);
        upcoming.address += upcoming.pace * channels * filter_.taps;
      }
    }
  }

  /// For a weight whose rows are dense. Each of the first tiles fetches a line of every row of the
  /// next block, which begins at `channel`.
  Upcoming next_rows(const Panel& panel, int64_t channel, int64_t turn) const {
    constexpr int64_t kLine = kCacheLine / sizeof(float);
    if (!filter_.strides || turn * kLine > kPanelWidth) return {bytes(panel.weight)};
    const int64_t stride = filter_.strides->channel;
    const int64_t start = channel < filter_.channels ? channel * stride : kPanelWidth;
    return {bytes(panel.weight + start + (turn * kLine)), stride * int64_t{sizeof(float)}};
  }

  void run_dots(const Panel& panel, int64_t column_stride) const {
    const int64_t count = std::ssize(panel.rows);
    const int64_t depth = filter_.channels;
    const int64_t pitch = round_up(panel.width, kLanes<float>);
    // A block of all the rows stays in the first cache. With a few, memory is the limit anyway.
    constexpr int64_t kCachedFloats = 6 << 10;
    const int64_t blocks = count <= 2 * kDotRows ? 1 : divide_up(count * depth, kCachedFloats);
    const int64_t block = round_up(divide_up(depth, blocks), kLanes<float>);
    const int64_t columns_ahead = blocks > 1 ? kPanelWidth : 2 * kDotColumns;
    DotTile tile{
        .upcoming = {bytes(panel.weight + (columns_ahead * column_stride)),
                     divide_up(kDotColumns * sizeof(Vec<float>), divide_up(count, kDotRows))},
        .pitch = pitch};
    std::fill_n(panel.sums, count * pitch, 0.F);
    for (; tile.start < depth; tile.start += block) {
      tile.length = std::min(block, depth - tile.start);
      for (int64_t n = 0; n < panel.width; n += kDotColumns) {
        tile.columns = array_of<kDotColumns>([&](int c) {
          return panel.weight + (std::min(n + c, panel.width - 1) * column_stride);
        });
        for (int64_t r = 0; r < count; r += kDotRows) {
          tile.rows = &panel.rows[r];
          tile.sums = panel.sums + (r * pitch) + n;
          multiply(tile, std::min<int64_t>(kDotRows, count - r));
          tile.upcoming.address += tile.upcoming.pace * (tile.length / kLanes<float>);
        }
      }
    }
    panel.destination.finish(panel.sums, count, panel.width);
  }

  static const std::byte* bytes(const float* address) {
    return reinterpret_cast<const std::byte*>(address);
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
  const Multiplier multiplier(task, buffers);
  in_parallel(multiplier.piece_count(), multiplier.cycles_each(),
              [&](int64_t begin, int64_t end) { multiplier.run(begin, end); });
}

}  // namespace fxx::kernels::CPU_CAPABILITY
