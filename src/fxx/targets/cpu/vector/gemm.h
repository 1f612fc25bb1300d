// Matrix products, in pieces: the rows of one band of one batch, times one panel of the weight.
//
// A weight that may change is read where it lies. Each block of it is packed into the cache just
// before its use, while the tiles fetch the next from memory.
#pragma once

#include "fxx/targets/cpu/vector/bfloat16.h"
#include "fxx/targets/cpu/vector/few_rows.h"
#include "fxx/targets/cpu/vector/nibbles.h"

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
    if (is_narrow() && filter_.strides) filter_.strides = NarrowPanel::wide_strides(filter_);
    // A band's input and output should stay in the second cache while the panels pass.
    constexpr int64_t kCachedFloats = 64 << 10;
    const int64_t fitting = kCachedFloats / (filter_.channels + filter_.columns);
    // But each band reads all the weights, and wide panels make up for an input that is far away.
    const bool is_heavy = filter_.strides || filter_.depth() * filter_.columns > kCachedFloats;
    const int64_t least = is_heavy ? kLargestBand : kLeastBand;
    int64_t bands = divide_up(rows_, std::clamp(fitting, least, kLargestBand));
    // Every panel reads the copy of such a band whole.
    if (task.method == Gemm::Method::BFloat16)
      bands = std::max(
          bands, divide_up(rows_, std::max(4 * kCachedFloats / filter_.channels, kLeastBand)));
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
  int64_t cycles_each() const {
    constexpr int64_t kBytesInCycle = 8;
    const auto bytes_each = static_cast<int64_t>(c10::elementSize(filter_.dtype));
    return std::max(band_, kPanelWidth * bytes_each / kBytesInCycle) * (filter_.depth() + 8);
  }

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

  bool is_narrow() const { return filter_.dtype != c10::kFloat; }

  /// The floats of a panel, from its first column on.
  const float* panel_at(int64_t batch, int64_t column) const {
    if (is_narrow()) return NarrowPanel(task_, buffers_, column).as_floats();
    return matrix(task_.weight, batch) + (column * column_stride());
  }
  int64_t column_stride() const {
    return filter_.strides ? filter_.strides->column : filter_.depth();
  }

  /// Packing the weight costs less once there are many rows, or short ones.
  bool has_few_rows() const {
    return task_.method == Gemm::Method::Direct && filter_.taps == 1 && filter_.strides &&
           filter_.strides->channel == 1 && rows_ <= kMostFewRows &&
           2 * rows_ < std::min(filter_.channels, filter_.columns);
  }

  /// `weight_at` gives the weight from a column on, with its columns `stride` apart.
  void run_few_rows(std::span<const float* const> rows, const auto& weight_at, int64_t stride,
                    const OutputTile& output, int64_t first_panel, int64_t end_panel) const {
    using T = std::remove_cvref_t<decltype(*weight_at(0))>;
    const int64_t height = round_up(std::ssize(rows), kLanes<float>);
    auto* sums = static_cast<float*>(scratch(
        height * (kPanelWidth + round_up(filter_.channels, kLanes<float>)) * sizeof(float)));
    float* packed = sums + (height * kPanelWidth);
    if (std::is_same_v<T, float> && std::ssize(rows) > kDotRows)
      transpose_rows(rows, filter_.channels, packed);
    for (int64_t p = first_panel; p < end_panel; ++p) {
      const int64_t column = p * kPanelWidth;
      const T* weight = weight_at(column);
      const FewRows<T> panel{.rows = rows,
                             .weight = weight,
                             .stride = stride,
                             .width = std::min(kPanelWidth, filter_.columns - column),
                             .depth = filter_.channels,
                             .next = p + 1 == panels_ ? reinterpret_cast<const T*>(next_weight())
                                                      : weight + (kPanelWidth * stride),
                             .streams = task_.streams,
                             .sums = sums};
      if constexpr (std::is_integral_v<T>) {
        task_.quantization ? multiply(panel, NarrowPanel(task_, buffers_, column).group_scales())
                           : multiply(panel, packed);
      } else {
        multiply(panel, packed);
      }
      output.at(0, column).finish(sums, std::ssize(rows), panel.width);
    }
  }

  const std::byte* next_weight() const { return task_.next_weight.in<std::byte>(buffers_); }

  /// Makes dense copies of rows that lie side by side, and points to those.
  void transpose_band(std::span<const float*> rows) const {
    constexpr int64_t kSide = kLanes<float>;
    const int64_t pitch = round_up(filter_.channels, kSide) + kSide;
    const int64_t count = std::ssize(rows);
    auto* band = static_cast<float*>(scratch(count * pitch * sizeof(float), Scratch::Rows));
    transpose(rows[0], task_.input_step, filter_.channels, count, band, pitch);
    for (int64_t r = 0; r < count; ++r) rows[r] = band + (r * pitch);
  }

  void run_band(int64_t batch, int64_t first_row, int64_t first_panel, int64_t end_panel) const {
    const int64_t count = std::min(band_, rows_ - first_row);
    const OutputTile output =
        OutputTile(task_.epilogue, buffers_, matrix(task_.output, batch), task_.output_stride)
            .at(first_row, 0);
    if (task_.method == Gemm::Method::BFloat16) {
      const BFloat16Band band(task_, buffers_, first_row, count);
      for (int64_t p = first_panel; p < end_panel; ++p)
        band.multiply_panel(p * kPanelWidth, output.at(0, p * kPanelWidth));
      return;
    }
    std::array<const float*, kLargestBand> starts;
    const float* input = matrix(task_.input, batch);
    const float** next = starts.data();
    Cursor(task_.rows, task_.row_strides, first_row).take(count, [&](int64_t offset) {
      *next++ = input + offset;
    });
    if (task_.input_step != 1) transpose_band(std::span(starts).first(count));
    const std::span<const float* const> rows = std::span(starts).first(count);
    if (run_nibbles(task_, buffers_, rows, output, first_panel, end_panel)) return;
    const bool splits_vectors =
        task_.quantization && task_.quantization->group % kLanes<float> != 0;
    if (has_few_rows() && is_narrow() && !splits_vectors && rows_ <= kMostNarrowRows) {
      return with_weight_type(filter_.dtype, [&]<class T>(T*) {
        const int64_t stride = task_.filter.strides.value_or(Filter::Strides{}).column;
        const T* weight = task_.weight.place.in<T>(buffers_);
        run_few_rows(
            rows, [&](int64_t column) { return weight + (column * stride); }, stride, output,
            first_panel, end_panel);
      });
    }
    if (has_few_rows()) {
      return run_few_rows(
          rows, [&](int64_t column) { return panel_at(batch, column); }, column_stride(), output,
          first_panel, end_panel);
    }
    const int64_t room = (band_ + (filter_.strides ? block_ * filter_.taps : 0)) * kPanelWidth;
    auto* sums = static_cast<float*>(scratch(room * sizeof(float)));
    for (int64_t p = first_panel; p < end_panel; ++p) {
      const int64_t column = p * kPanelWidth;
      run_tiles({.rows = rows,
                 .weight = panel_at(batch, column),
                 .width = std::min(kPanelWidth, filter_.columns - column),
                 .is_last = p + 1 == panels_,
                 .output = output.at(0, column),
                 .sums = sums},
                column_stride());
    }
  }

  /// The weights that come after a panel, spread over the `steps` of its tiles. Memory could not
  /// keep up if the first tiles fetched them all.
  Prefetch after(const Panel& panel, int64_t column_stride, int64_t steps) const {
    const bool is_dense = column_stride == filter_.depth();
    const int64_t size = panel.is_last ? task_.next_bytes
                         : is_dense    ? kPanelWidth * column_stride * int64_t{sizeof(float)}
                                       : 0;
    return {panel.is_last ? next_weight() : bytes(panel.weight + (kPanelWidth * column_stride)),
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

  const Gemm& task_;
  Filter filter_;  ///< With the strides of a widened panel, if the weight is narrow.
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

inline void run_blas(const Gemm& task, Buffers buffers) {
  multiply_by_blas(task, buffers);
  const auto& [bias, scale, shift, residual, activation] = task.epilogue;
  if (!bias && !scale && !residual && !activation) return;
  const OutputTile output(task.epilogue, buffers, task.output.place.in<float>(buffers),
                          task.output_stride);
  const int64_t columns = task.filter.columns;
  in_parallel(count_of(task.rows), columns / 2, [&](int64_t begin, int64_t end) {
    auto* sums = static_cast<float*>(scratch((columns + kLanes<float>)*sizeof(float)));
    std::fill_n(sums + columns, kLanes<float>, 0.F);
    for (int64_t r = begin; r < end; ++r) {
      const OutputTile row = output.at(r, 0);
      copy_elements(row.output, sums, columns);
      row.finish(sums, 1, columns);
    }
  });
}

}  // namespace fxx::kernels::CPU_CAPABILITY
