// Winograd's F(2 x 2, 3 x 3): a patch of 4 x 4 pixels gives 2 x 2 with 16 products in place of 36.
// Its factors are only 1 and 1/2, so it is as accurate as the direct sum, which larger patches are
// not. The weights are transformed in the cache as they are used, so no other form of them is kept.
#pragma once

#include <atomic>
#include <cmath>

#include "fxx/targets/cpu/vector/packing.h"
#include "fxx/targets/cpu/vector/reductions.h"

namespace fxx::kernels::CPU_CAPABILITY {

/// By its first pixel.
struct Patch {
  int64_t image;
  int64_t y;
  int64_t x;
};

/// The patches of 2 x 2 results that cover each image.
struct PatchGrid {
  int64_t size() const { return divide_up(height, 2) * divide_up(width, 2); }
  Patch at(int64_t index) const {
    const int64_t across = divide_up(width, 2);
    return {index / size(), index % size() / across * 2, index % across * 2};
  }

  int64_t height;
  int64_t width;
};

/// Applies a transform of one dimension down the columns of a square, and then along its rows.
template <int kSide>
C10_ALWAYS_INLINE void both_ways(const auto& transform, const auto& load, const auto& store) {
  const auto columns = array_of<kSide>([&](int j) C10_ALWAYS_INLINE_ATTRIBUTE {
    return transform(
        array_of<kSide>([&](int i) C10_ALWAYS_INLINE_ATTRIBUTE { return load(i, j); }));
  });
  constexpr int kResults = std::tuple_size_v<typename decltype(columns)::value_type>;
  unrolled<kResults>([&](auto i) C10_ALWAYS_INLINE_ATTRIBUTE {
    const auto row = transform(array_of<kSide>([&](int j) { return columns[j][i]; }));
    unrolled<kResults>([&](auto j) C10_ALWAYS_INLINE_ATTRIBUTE { store(i, j, row[j]); });
  });
}

inline constexpr auto kTransformInput = [](const std::array<Vec<float>, 4>& d) {
  return std::array{d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]};
};

/// Goes through a convolution in pieces: one band of patches, times one panel.
class Winograd {
 public:
  Winograd(const Gemm& task, Buffers buffers)
      : task_(task),
        filter_(task.filter),
        buffers_(buffers),
        grid_{task.rows[1], task.rows[2]},
        patches_(task.rows[0] * grid_.size()),
        panels_(divide_up(filter_.columns, kPanelWidth)),
        block_(filter_.block_channels()),
        depth_(std::min(filter_.channels, std::max<int64_t>(kDepth / block_, 1) * block_)),
        pitch_(round_up(filter_.channels, kWidth) + kWidth),
        band_(round_up(divide_up(patches_, divide_up(patches_, kLargestBand)), kTileRows)) {}

  int64_t piece_count() const { return divide_up(patches_, band_) * panels_; }
  int64_t cycles_each() const { return kPoints * band_ * filter_.channels; }

  /// Says whether all sums were finite.
  bool run(int64_t first_piece, int64_t end_piece) const {
    const int64_t inputs = kPoints * band_ * pitch_;
    const int64_t weights = kPoints * point_stride(depth_);
    const int64_t sums = kPoints * point_stride(band_);
    auto* memory = static_cast<float*>(
        scratch((inputs + weights + sums + (kTaps * block_ * kPanelWidth)) * sizeof(float)));
    const Space space{memory, memory + inputs, memory + inputs + weights,
                      memory + inputs + weights + sums};
    for (int64_t piece = first_piece; piece < end_piece; ++piece) {
      const int64_t first = piece / panels_ * band_;
      const int64_t count = std::min(band_, patches_ - first);
      const int64_t column = piece % panels_ * kPanelWidth;
      if (piece == first_piece || column == 0) transform_inputs(first, count, space.inputs);
      multiply_points(count, column, space);
      if (!transform_outputs(first, count, column, space.sums)) return false;
    }
    return true;
  }

 private:
  using V = Vec<float>;
  using Four = std::array<V, 4>;
  static constexpr int64_t kWidth = kLanes<float>;
  static constexpr int64_t kTaps = 9;
  static constexpr int64_t kPoints = 16;
  static constexpr int64_t kDepth = 64;
  static constexpr int64_t kLargestBand = 72;
  static constexpr int64_t kPatchesAhead = 4;

  /// The first three have a matrix for each of the 16 points.
  struct Space {
    float* inputs;
    float* weights;
    float* sums;
    float* block;  ///< For a weight that was not packed ahead of time.
  };

  /// The spare vector keeps the matrices from falling into the same sets of the cache.
  static int64_t point_stride(int64_t rows) { return (rows * kPanelWidth) + kWidth; }

  [[gnu::flatten]] void transform_inputs(int64_t first, int64_t count, float* to) const {
    const Dims& strides = task_.row_strides;
    const int64_t channels = filter_.channels;
    const int64_t to_point = band_ * pitch_;
    for (int64_t p = 0; p < count; ++p, to += pitch_) {
      const auto [image, y, x] = grid_.at(first + p);
      const float* pixels = task_.input.place.in<float>(buffers_) + (image * strides[0]);
      // A patch that juts out repeats the last line, which only the results outside depend on.
      const auto lines = array_of<4>(
          [&, y = y](int i) { return pixels + (std::min(y + i, grid_.height + 1) * strides[1]); });
      const auto offsets =
          array_of<4>([&, x = x](int j) { return std::min(x + j, grid_.width + 1) * strides[2]; });
      for (int64_t next = 0; next < channels; next += kWidth) {
        const int64_t c = std::min(next, channels - kWidth);
        both_ways<4>(
            kTransformInput, [&](int i, int j) { return V::loadu(lines[i] + offsets[j] + c); },
            [&](int i, int j, V value) { value.store(to + (((4 * i) + j) * to_point) + c); });
      }
    }
  }

  [[gnu::flatten]] void transform_weights(const float* block, int64_t channels, int64_t width,
                                          float* to) const {
    const int64_t to_point = point_stride(depth_);
    const auto transform = [](const std::array<V, 3>& g) {
      const V ends = (g[0] + g[2]) * V(0.5F);
      return Four{g[0], at::vec::fmadd(g[1], V(0.5F), ends), at::vec::fmadd(g[1], V(-0.5F), ends),
                  g[2]};
    };
    for (int64_t row = 0; row < channels * kPanelWidth; row += kPanelWidth) {
      for (int64_t at = row; at < row + width; at += kWidth) {
        both_ways<3>(
            transform,
            [&](int i, int j) {
              return V::loadu(block + (((3 * i) + j) * channels * kPanelWidth) + at);
            },
            [&](int i, int j, V value) { value.store(to + (((4 * i) + j) * to_point) + at); });
      }
    }
  }

  void multiply_points(int64_t count, int64_t column, const Space& space) const {
    const int64_t width = std::min(kPanelWidth, filter_.columns - column);
    const int64_t column_stride = filter_.strides ? filter_.strides->column : filter_.depth();
    const float* weight = task_.weight.place.in<float>(buffers_) + (column * column_stride);
    // The tiles fetch the next panel, whatever the order of its numbers.
    const int64_t steps = kPoints * divide_up(count, kTileRows);
    Prefetch prefetch{bytes(weight + (kPanelWidth * column_stride)),
                      column + width < filter_.columns
                          ? divide_up(kTaps * kPanelWidth * sizeof(float), steps)
                          : 0};
    std::array<const float*, kTileRows> rows;
    for (int64_t first = 0; first < filter_.channels; first += depth_) {
      const int64_t depth = std::min(depth_, filter_.channels - first);
      for (int64_t c = 0; c < depth; c += block_) {
        const int64_t channels = std::min(block_, depth - c);
        transform_weights(block_of(weight, filter_, first + c, channels, width, space.block),
                          channels, width, space.weights + (c * kPanelWidth));
      }
      for (int64_t point = 0; point < kPoints; ++point) {
        for (int64_t r = 0, height = 0; r < count; r += height) {
          height = tile_height(count - r);
          for (int64_t i = 0; i < height; ++i)
            rows[i] = space.inputs + (((point * band_) + r + i) * pitch_);
          multiply(Tile{.rows = rows.data(),
                        .start = first,
                        .length = depth,
                        .panel = space.weights + (point * point_stride(depth_)),
                        .width = width,
                        .prefetch = prefetch,
                        .partial = space.sums + (point * point_stride(band_)) +
                                   (r * round_up(width, kWidth)),
                        .has_partial = first > 0},
                   height);
          prefetch.address += prefetch.pace * depth;
        }
      }
    }
  }

  [[gnu::flatten]] bool transform_outputs(int64_t first, int64_t count, int64_t column,
                                          const float* sums) const {
    const int64_t width = std::min(kPanelWidth, filter_.columns - column);
    const int64_t pitch = round_up(width, kWidth);
    const int64_t to_point = point_stride(band_);
    const OutputTile output(task_.epilogue, buffers_, task_.output.place.in<float>(buffers_),
                            task_.output_stride);
    alignas(kCacheLine) std::array<float, 4 * kPanelWidth> pixels;
    V check(0);
    const auto for_lines = [&](int64_t p, const auto& f) {
      const auto [image, y, x] = grid_.at(first + p);
      for (int64_t i = 0; i < std::min<int64_t>(2, grid_.height - y); ++i) {
        f(i, output.at((((image * grid_.height) + y + i) * grid_.width) + x, column),
          std::min<int64_t>(2, grid_.width - x));
      }
    };
    for (int64_t p = 0; p < count; ++p, sums += pitch) {
      // A panel is a short piece of each pixel, which the processor does not foresee.
      if (p + kPatchesAhead < count)
        for_lines(p + kPatchesAhead,
                  [&](int64_t, const OutputTile& line, int64_t n) { line.fetch_rows(n, width); });
      for (int64_t n = 0; n < width; n += kWidth) {
        V total(0);
        both_ways<4>(
            [](const Four& m) { return std::array{m[0] + m[1] + m[2], m[1] - m[2] - m[3]}; },
            [&](int i, int j) { return V::loadu(sums + (((4 * i) + j) * to_point) + n); },
            [&](int i, int j, V value) {
              value.store(&pixels[(((2 * i) + j) * pitch) + n]);
              total = total + value;
            });
        check = at::vec::fmadd(total, V(0), check);
      }
      for_lines(p, [&](int64_t i, const OutputTile& line, int64_t n) {
        line.finish(&pixels[2 * i * pitch], n, width);
      });
    }
    return !std::isnan(at::vec::vec_reduce_all<float>(std::plus<>(), check));
  }

  const Gemm& task_;
  const Filter& filter_;
  Buffers buffers_;
  PatchGrid grid_;
  int64_t patches_;
  int64_t panels_;
  int64_t block_;
  int64_t depth_;  ///< How many channels of the weight are transformed at a time.
  int64_t pitch_;  ///< From patch to patch among the transformed inputs.
  int64_t band_;
};

/// Says whether the result stands. The differences make NaN of an infinity, where the direct sum
/// does not.
inline bool run_winograd(const Gemm& task, Buffers buffers) {
  const Winograd winograd(task, buffers);
  std::atomic<bool> is_finite = true;
  in_parallel(winograd.piece_count(), winograd.cycles_each(), [&](int64_t begin, int64_t end) {
    if (!winograd.run(begin, end)) is_finite = false;
  });
  return is_finite;
}

}  // namespace fxx::kernels::CPU_CAPABILITY
