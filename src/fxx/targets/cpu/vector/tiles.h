// The innermost parts of matrix products. A tile of the result stays in registers while one panel
// of the weight streams past it, and the input is read where it lies. So a product has no setup,
// which is most of what a BLAS or oneDNN call costs on a small layer.
#pragma once

#include <span>

#include "fxx/targets/cpu/vector/arithmetic.h"

namespace fxx::kernels::CPU_CAPABILITY {

constexpr int kTileVectors = kLanes<float> == 8 ? 2 : 4;
constexpr int kTileRows = 6;
constexpr int64_t kPanelWidth = kTileVectors * kLanes<float>;
constexpr int64_t kLongestSum = 384;
/// How far a stream of weights is fetched before its use.
constexpr int64_t kBytesAhead = 8192;

/// An epilogue and its output, from some row and column on.
struct OutputTile {
  OutputTile(float* output, int64_t stride) : output(output), stride(stride) {}
  OutputTile(const Epilogue& epilogue, Buffers buffers, float* output, int64_t stride)
      : output(output), stride(stride), activation(epilogue.activation) {
    const auto find = [&](const std::optional<BufferRef>& place) {
      return place ? place->in<const float>(buffers) : nullptr;
    };
    bias = find(epilogue.bias);
    scale = find(epilogue.scale);
    shift = find(epilogue.shift);
    residual = find(epilogue.residual);
  }

  OutputTile at(int64_t row, int64_t column) const {
    OutputTile part = *this;
    for (const float** channels : {&part.bias, &part.scale, &part.shift}) {
      if (*channels != nullptr) *channels += column;
    }
    if (residual != nullptr) part.residual += (row * stride) + column;
    part.output += (row * stride) + column;
    return part;
  }

  /// All of the epilogue but its activation, for `count` columns of one row.
  C10_ALWAYS_INLINE Vec<float> adjust(Vec<float> sum, int64_t row, int64_t column,
                                      int64_t count) const {
    using V = Vec<float>;
    if (bias != nullptr) sum = sum + V::loadu(bias + column, count);
    if (scale != nullptr)
      sum = at::vec::fmadd(sum, V::loadu(scale + column, count), V::loadu(shift + column, count));
    return residual != nullptr ? sum + V::loadu(residual + (row * stride) + column, count) : sum;
  }

  /// `sums` has rows of `width`, each rounded up to whole vectors.
  void finish(float* sums, int64_t rows, int64_t width) const {
    if (width == kPanelWidth && rows > 1) return finish_panel(sums, rows);
    const int64_t pitch = round_up(width, kLanes<float>);
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t n = 0; n < width; n += kLanes<float>) {
        float* sum = sums + (r * pitch) + n;
        adjust(Vec<float>::loadu(sum), r, n, std::min(kLanes<float>, width - n)).store(sum);
      }
    }
    activate_and_store(sums, rows, width);
  }

  /// The same, with what the rows share in registers.
  [[gnu::flatten]] void finish_panel(float* sums, int64_t rows) const {
    using V = Vec<float>;
    const auto shared = [](const float* numbers, float neutral) {
      return array_of<kTileVectors>(
          [&](int64_t v) { return numbers ? V::loadu(numbers + (v * V::size())) : V(neutral); });
    };
    const auto biases = shared(bias, -0.F);
    const auto scales = shared(scale, 1);
    const auto shifts = shared(shift, -0.F);
    const bool is_relu = activation == Op::Relu;
    const bool is_final = is_relu || !activation;
    const auto [added, results, step] = std::tuple(residual, output, stride);
    for (int64_t r = 0; r < rows; ++r) {
      float* row = sums + (r * kPanelWidth);
      float* to = is_final ? results + (r * step) : row;
      unrolled<kTileVectors>([&](auto v) {
        constexpr int64_t kAt = v * V::size();
        V sum = at::vec::fmadd(V::loadu(row + kAt) + biases[v], scales[v], shifts[v]);
        if (added != nullptr) sum = sum + V::loadu(added + (r * step) + kAt);
        (is_relu ? Arithmetic<float>::Relu(sum) : sum).store(to + kAt);
      });
    }
    if (!is_final) activate_and_store(sums, rows, kPanelWidth);
  }

  /// The memory that `finish` will touch.
  void fetch_rows(int64_t rows, int64_t width) const {
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t n = 0; n < width; n += kCacheLine / sizeof(float)) {
        fetch(output + (r * stride) + n);
        if (residual != nullptr) fetch(residual + (r * stride) + n);
      }
    }
  }

  void activate_and_store(float* sums, int64_t rows, int64_t width) const {
    const int64_t pitch = round_up(width, kLanes<float>);
    if (activation) activate(*activation, sums, rows * pitch);
    for (int64_t r = 0; r < rows; ++r)
      copy_elements(sums + (r * pitch), output + (r * stride), width);
  }

  float* output = nullptr;
  int64_t stride = 0;
  const float* bias = nullptr;
  const float* scale = nullptr;
  const float* shift = nullptr;
  const float* residual = nullptr;
  std::optional<Op> activation;
};

/// Memory that later work will read, to be fetched by one `pace` for each step of a tile.
struct Prefetch {
  const std::byte* address = nullptr;
  int64_t pace = 0;
};

inline constexpr std::array<int64_t, 1> kOneRun = {0};

struct Tile {
  const float* const* rows;
  std::span<const int64_t> runs = kOneRun;
  int64_t start = 0;  ///< In each run.
  int64_t length;
  const float* panel;
  int64_t width;
  Prefetch prefetch;
  float* partial;            ///< Room for the sums of a whole tile, from one block to the next.
  bool has_partial = false;  ///< Whether an earlier block has left its sums there.
  const OutputTile* output;  ///< Null unless this is the last block.
};

template <int kRows, int kVectors>
[[gnu::flatten]] void multiply_tile(const Tile& tile) {
  using V = Vec<float>;
  constexpr int64_t kPitch = kVectors * kLanes<float>;
  auto sums = array_of<kRows * kVectors>([](int) { return V(0); });
  const auto each_sum = [&](const auto& f) {
    unrolled<kRows * kVectors>([&](auto i) { f(sums[i], i / kVectors, i % kVectors * V::size()); });
  };

  const float* panel = tile.panel;
  const std::byte* prefetch = tile.prefetch.address;
  const int64_t pace = tile.prefetch.pace;
  const auto rows = array_of<kRows>([&](int r) { return tile.rows[r] + tile.start; });
  float* const partial = tile.partial;
  bool has_partial = tile.has_partial;
  const auto add_partial = [&] {
    if (has_partial)
      each_sum([&](V& sum, int r, int n) { sum = sum + V::loadu(partial + (r * kPitch) + n); });
  };
  const auto set_aside = [&] {
    each_sum([&](V& sum, int r, int n) { sum.store(partial + (r * kPitch) + n); });
  };
  // The error of a sum grows with its length, so a long one is set aside from time to time.
  int64_t room = kLongestSum;
  for (const int64_t run : tile.runs) {
    for (int64_t k = run; k < run + tile.length;) {
      if (room == 0) {
        add_partial();
        set_aside();
        each_sum([](V& sum, int, int) { sum = V(0); });
        has_partial = true;
        room = kLongestSum;
      }
      const int64_t end = std::min(run + tile.length, k + room);
      room -= end - k;
      // Unrolled by hand, the loop makes GCC spill sums.
#pragma GCC unroll 4
      for (; k < end; ++k, panel += kPanelWidth, prefetch += pace) {
        __builtin_prefetch(prefetch, 0, 2);
        if (pace > kCacheLine) __builtin_prefetch(prefetch + kCacheLine, 0, 2);
        const auto weights =
            array_of<kVectors>([&](int v) { return V::loadu(panel + (v * kLanes<float>)); });
        each_sum([&](V& sum, int r, int n) {
          sum = at::vec::fmadd(V(rows[r][k]), weights[n / V::size()], sum);
        });
      }
    }
  }
  add_partial();

  if (tile.output == nullptr) return set_aside();
  const OutputTile& to = *tile.output;
  if (tile.width < kPitch) {
    set_aside();
    return to.finish(partial, kRows, tile.width);
  }
  const int64_t stride = to.stride;
  if (const float* bias = to.bias)
    each_sum([&](V& sum, int, int n) { sum = sum + V::loadu(bias + n); });
  if (const float* scale = to.scale) {
    each_sum([&, shift = to.shift](V& sum, int, int n) {
      sum = at::vec::fmadd(sum, V::loadu(scale + n), V::loadu(shift + n));
    });
  }
  if (const float* residual = to.residual)
    each_sum([&](V& sum, int r, int n) { sum = sum + V::loadu(residual + (r * stride) + n); });
  // Any other activation would not fit beside the sums in registers.
  if (to.activation.value_or(Op::Relu) != Op::Relu) {
    set_aside();
    return to.activate_and_store(partial, kRows, kPitch);
  }
  if (to.activation) each_sum([](V& sum, int, int) { sum = Arithmetic<float>::Relu(sum); });
  each_sum([&, output = to.output](V& sum, int r, int n) { sum.store(output + (r * stride) + n); });
}

inline void multiply(const Tile& tile, int64_t rows) {
  static constexpr auto kTiles = []<int... kEach>(std::integer_sequence<int, kEach...>) {
    return std::array{multiply_tile<(kEach % kTileRows) + 1, (kEach / kTileRows) + 1>...};
  }(std::make_integer_sequence<int, kTileRows * kTileVectors>());
  kTiles[((tile.width - 1) / kLanes<float> * kTileRows) + rows - 1](tile);
}

/// Two middling tiles are quicker than a full one and a sliver.
constexpr int64_t tile_height(int64_t rows_left) {
  if (rows_left <= kTileRows) return rows_left;
  return rows_left / 2 < kTileRows ? (rows_left + 1) / 2 : kTileRows;
}

}  // namespace fxx::kernels::CPU_CAPABILITY
