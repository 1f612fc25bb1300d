// Matrix products. A tile of the result stays in registers for the whole depth, while one panel of
// the weight streams past it and the input is read where it lies. So a product has no setup, which
// is most of what a BLAS or oneDNN call costs on a small layer.
#pragma once

#include "fxx/targets/cpu/vector/arithmetic.h"

namespace fxx::kernels::CPU_CAPABILITY {

constexpr int kTileVectors = kLanes<float> == 8 ? 2 : 4;
constexpr int kTileRows = 6;
constexpr int64_t kPanelWidth = kTileVectors * kLanes<float>;
constexpr int64_t kLongestSum = 256;

inline void pack(const float* weight, Gemm::Strides strides, int64_t depth, int64_t columns,
                 float* panels) {
  constexpr int64_t kSide = kLanes<float>;
  for (int64_t first = 0; first < columns; first += kPanelWidth, panels += depth * kPanelWidth) {
    const int64_t width = std::min(kPanelWidth, columns - first);
    const float* from = weight + (first * strides.column);
    if (width < kPanelWidth) std::fill_n(panels, depth * kPanelWidth, 0.F);
    if (strides.column == 1) {
      for (int64_t k = 0; k < depth; ++k)
        copy_elements(from + (k * strides.depth), panels + (k * kPanelWidth), width);
      continue;
    }
    for (int64_t k = 0; k < depth; k += kSide) {
      for (int64_t n = 0; n < width; n += kSide) {
        const float* square = from + (n * strides.column) + (k * strides.depth);
        float* to = panels + (k * kPanelWidth) + n;
        if (strides.depth == 1 && k + kSide <= depth && n + kSide <= width) {
          at::vec::transpose_mxn<float, kSide, kSide>(square, strides.column, to, kPanelWidth);
          continue;
        }
        for (int64_t i = 0; i < std::min(kSide, width - n); ++i) {
          for (int64_t j = 0; j < std::min(kSide, depth - k); ++j)
            to[(j * kPanelWidth) + i] = square[(i * strides.column) + (j * strides.depth)];
        }
      }
    }
  }
}

struct Tile {
  const float* const* rows;
  const float* panel;
  const float* upcoming;  ///< A part of the next panel, to be fetched meanwhile.
  int64_t pace;           ///< How many 64ths of that panel it is, at most 16.
  const float* bias;
  const float* residual;
  float* output;
  int64_t width;
};

/// The rest of a tile at the edge, or of one whose activation would not fit beside it in registers.
inline void finish_tile(const Gemm& task, const Tile& tile, float* sums, int64_t rows) {
  using V = Vec<float>;
  for (int64_t r = 0; r < rows && tile.residual != nullptr; ++r) {
    for (int64_t n = 0; n < tile.width; n += kLanes<float>) {
      float* sum = sums + (r * kPanelWidth) + n;
      const int64_t count = std::min(kLanes<float>, tile.width - n);
      (V::loadu(sum) + V::loadu(tile.residual + (r * task.output_stride) + n, count)).store(sum);
    }
  }
  if (task.activation)
    loop_for<float> (*task.activation)(sums, {Source<float>{sums, -1}}, rows* kPanelWidth);
  for (int64_t r = 0; r < rows; ++r)
    copy_elements(sums + (r * kPanelWidth), tile.output + (r * task.output_stride), tile.width);
}

template <int kRows, int kVectors>
[[gnu::flatten]] void multiply_tile(const Gemm& task, const Tile& tile) {
  using V = Vec<float>;
  auto sums = array_of<kRows * kVectors>([](int) { return V(0); });
  const auto each_sum = [&](const auto& f) {
    unrolled<kRows * kVectors>([&](auto i) { f(sums[i], i / kVectors, i % kVectors * V::size()); });
  };

  const float* panel = tile.panel;
  const auto* upcoming = reinterpret_cast<const std::byte*>(tile.upcoming);
  const int64_t step = tile.pace * kPanelWidth * int64_t{sizeof(float)} / 64;
  const int64_t length = task.run_length;
  const auto rows = array_of<kRows>([&](int r) { return tile.rows[r]; });
  // The error of a sum grows with its length, so a long one is set aside from time to time.
  alignas(64) std::array<float, kRows * kPanelWidth> spilled;
  bool has_spilled = false;
  const auto add_spilled = [&] {
    if (has_spilled)
      each_sum(
          [&](V& sum, int r, int n) { sum = sum + V::loadu(&spilled[(r * kPanelWidth) + n]); });
  };
  const auto spill = [&] {
    each_sum([&](V& sum, int r, int n) { sum.store(&spilled[(r * kPanelWidth) + n]); });
  };
  int64_t room = kLongestSum;
  for (const int64_t run : task.runs) {
    for (int64_t k = run; k < run + length;) {
      if (room == 0) {
        add_spilled();
        spill();
        each_sum([](V& sum, int, int) { sum = V(0); });
        has_spilled = true;
        room = kLongestSum;
      }
      const int64_t end = std::min(run + length, k + room);
      room -= end - k;
      // Unrolled by hand, the loop makes GCC spill sums.
#pragma GCC unroll 4
      for (; k < end; ++k, panel += kPanelWidth, upcoming += step) {
        __builtin_prefetch(upcoming, 0, 2);
        const auto weights =
            array_of<kVectors>([&](int v) { return V::loadu(panel + (v * kLanes<float>)); });
        each_sum([&](V& sum, int r, int n) {
          sum = at::vec::fmadd(V(rows[r][k]), weights[n / V::size()], sum);
        });
      }
    }
  }
  add_spilled();

  if (const float* bias = tile.bias)
    each_sum([&](V& sum, int, int n) { sum = sum + V::loadu(bias + n); });
  if (tile.width < kVectors * kLanes<float> || task.activation.value_or(Op::Relu) != Op::Relu) {
    if (kVectors < kTileVectors) spilled.fill(0);
    spill();
    return finish_tile(task, tile, spilled.data(), kRows);
  }
  const int64_t stride = task.output_stride;
  if (const float* residual = tile.residual)
    each_sum([&](V& sum, int r, int n) { sum = sum + V::loadu(residual + (r * stride) + n); });
  if (task.activation) each_sum([](V& sum, int, int) { sum = Arithmetic<float>::Relu(sum); });
  each_sum(
      [&, output = tile.output](V& sum, int r, int n) { sum.store(output + (r * stride) + n); });
}

inline void multiply(const Gemm& task, const Tile& tile, int64_t rows) {
  static constexpr auto kTiles = []<int... kEach>(std::integer_sequence<int, kEach...>) {
    return std::array{std::array{multiply_tile<kEach + 1, kTileVectors / 2>...},
                      std::array{multiply_tile<kEach + 1, kTileVectors>...}};
  }(std::make_integer_sequence<int, kTileRows>());
  kTiles[tile.width > kPanelWidth / 2 ? 1 : 0][rows - 1](task, tile);
}

/// Goes through a product in pieces: the rows of one band of one batch, times one panel.
class Multiplier {
 public:
  Multiplier(const Gemm& task, Buffers buffers)
      : task_(task),
        buffers_(buffers),
        rows_(count_of(task.rows)),
        depth_(task.run_length * std::ssize(task.runs)),
        panels_(divide_up(task.columns, kPanelWidth)) {
    // A band's input and output should stay in the second cache while the panels pass.
    constexpr int64_t kCachedFloats = 64 << 10;
    const int64_t fitting = kCachedFloats / (task.run_length + task.columns);
    // But each band reads all the weights, and wide panels make up for an input that is far away.
    const int64_t least = depth_ * task.columns > kCachedFloats ? 6 * kPanelWidth : kLeastBand;
    const int64_t bands = divide_up(rows_, std::clamp(fitting, least, kLargestBand));
    band_ = round_up(divide_up(rows_, bands), kTileRows);
    bands_ = divide_up(rows_, band_);
  }

  int64_t piece_count() const { return count_of(task_.batches) * bands_ * panels_; }
  int64_t cycles_each() const { return band_ * (depth_ + 8); }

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
  static constexpr int64_t kLeastBand = 96;
  static constexpr int64_t kLargestBand = 384;

  float* matrix(const Gemm::Matrices& matrices, int64_t batch) const {
    return matrices.place.in<float>(buffers_) +
           Cursor(task_.batches, matrices.batch_strides, batch).offset();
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
    float* output = matrix(task_.output, batch);
    const int64_t panel_size = depth_ * kPanelWidth;
    auto* packed =
        task_.weight_strides ? static_cast<float*>(scratch(panel_size * sizeof(float))) : nullptr;
    // Memory could not keep up if the first tiles fetched all of the next panel.
    const int64_t pace = std::min<int64_t>(divide_up(64, divide_up(count, kTileRows)), 16);

    for (int64_t p = first_panel; p < end_panel; ++p) {
      const int64_t column = p * kPanelWidth;
      Tile tile{.panel = weight + (p * panel_size),
                .pace = pace,
                .bias = task_.bias ? task_.bias->in<float>(buffers_) + column : nullptr,
                .width = std::min(kPanelWidth, task_.columns - column)};
      if (const auto& strides = task_.weight_strides) {
        pack(weight + (column * strides->column), *strides, depth_, tile.width, packed);
        tile.panel = packed;
      }
      const float* next_panel = tile.panel + (packed || p + 1 == panels_ ? 0 : panel_size);
      for (int64_t r = 0, turn = 0; r < count; ++turn) {
        // Two middling tiles are quicker than a full one and a sliver.
        const int64_t left = count - r;
        const int64_t height = left <= kTileRows      ? left
                               : left / 2 < kTileRows ? (left + 1) / 2
                                                      : kTileRows;
        const int64_t offset = ((first_row + r) * task_.output_stride) + column;
        tile.rows = &rows[r];
        tile.upcoming = next_panel + (std::min(turn * pace, 64 - pace) * panel_size / 64);
        tile.residual = task_.residual ? task_.residual->in<float>(buffers_) + offset : nullptr;
        tile.output = output + offset;
        multiply(task_, tile, height);
        r += height;
      }
    }
  }

  const Gemm& task_;
  Buffers buffers_;
  int64_t rows_;
  int64_t depth_;
  int64_t panels_;
  int64_t band_;
  int64_t bands_;
};

inline void run_gemm(const Gemm& task, Buffers buffers) {
  const Multiplier multiplier(task, buffers);
  in_parallel(multiplier.piece_count(), multiplier.cycles_each(),
              [&](int64_t begin, int64_t end) { multiplier.run(begin, end); });
}

}  // namespace fxx::kernels::CPU_CAPABILITY
