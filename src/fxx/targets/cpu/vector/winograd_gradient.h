// The gradient of a weight by the transpose of Winograd's F(2 x 2, 3 x 3). Each of the 16 points is
// one product of the transformed gradient with the transformed input, summed over all patches.
#pragma once

#include "fxx/targets/cpu/vector/winograd.h"

namespace fxx::kernels::CPU_CAPABILITY {

/// A piece is a block of filters times a block of channels. No sum depends on how they are cut.
class WinogradGradient {
 public:
  WinogradGradient(const WeightGradient& task, Buffers buffers)
      : task_(task),
        buffers_(buffers),
        grid_{task.gradient.height, task.gradient.width},
        patches_(task.images * grid_.size()),
        band_(divide_up(patches_, divide_up(patches_, kLargestBand))),
        filters_(even_block(task.gradient.channels, kWidth)),
        channels_(even_block(task.input.channels, kPanelWidth)) {
    while (piece_count() < thread_count() && std::max(filters_, channels_) > kPanelWidth) {
      (filters_ >= channels_ ? filters_ : channels_) =
          round_up(std::max(filters_, channels_) / 2, kPanelWidth);
    }
  }

  int64_t piece_count() const { return divide_up(task_.gradient.channels, filters_) * across(); }
  int64_t cycles_each() const { return patches_ * filters_ * channels_; }

  void run(int64_t piece) const {
    const auto cut = [](int64_t index, int64_t block, int64_t all) {
      return Range{index * block, std::min(block, all - (index * block))};
    };
    const Range filters = cut(piece / across(), filters_, task_.gradient.channels);
    const Range channels = cut(piece % across(), channels_, task_.input.channels);
    const int64_t sum_rows = round_up(filters_, kTileRows);
    const int64_t floats = kPoints * (point_stride(band_, pitch()) +
                                      point_stride(band_ + sum_rows, channels_) + kLine);
    auto* memory = static_cast<float*>(scratch(floats * sizeof(float)));
    std::fill_n(memory, floats, 0.F);
    const Points gradients{memory, point_stride(band_, pitch())};
    const Points inputs{gradients[kPoints], point_stride(band_, channels_)};
    const Points sums{inputs[kPoints], point_stride(sum_rows, channels_)};
    for (int64_t first = 0; first < patches_; first += band_) {
      const int64_t count = std::min(band_, patches_ - first);
      for (int64_t p = 0; p < count; ++p) {
        transform_gradient(grid_.at(first + p), filters, gradients.from(p * pitch()));
        transform_input(grid_.at(first + p), channels, inputs.from(p * kPanelWidth));
      }
      for (int64_t point = 0; point < kPoints; ++point) {
        for (int64_t c = 0; c < channels.count; c += kPanelWidth) {
          for (int64_t f = 0; f < filters.count; f += kTileRows) {
            add_tile(gradients[point] + f, inputs[point] + (c * band_), count,
                     sums[point] + (f * channels_) + c);
          }
        }
      }
    }
    for (int64_t f = 0; f < filters.count; ++f)
      transform_sums(sums.from(f * channels_), filters.first + f, channels);
  }

 private:
  using V = Vec<float>;
  static constexpr int64_t kWidth = kLanes<float>;
  static constexpr int64_t kLine = kCacheLine / sizeof(float);
  static constexpr int64_t kPoints = 16;
  static constexpr int64_t kLargestBand = 96;
  static constexpr int64_t kLargestBlock = 128;

  struct Range {
    int64_t first;
    int64_t count;
  };
  /// A matrix for each point.
  struct Points {
    float* operator[](int64_t point) const { return data + (point * stride); }
    Points from(int64_t offset) const { return {data + offset, stride}; }

    float* data;
    int64_t stride;
  };

  static int64_t even_block(int64_t all, int64_t unit) {
    return round_up(divide_up(all, divide_up(all, kLargestBlock)), unit);
  }
  /// The spare line keeps the matrices from falling into the same sets of the cache.
  static int64_t point_stride(int64_t rows, int64_t columns) { return (rows * columns) + kLine; }
  int64_t across() const { return divide_up(task_.input.channels, channels_); }
  /// From patch to patch among the transformed gradients. The last tile reads past the filters.
  int64_t pitch() const { return filters_ + kLine; }

  /// Null outside the image.
  const float* pixel(const WeightGradient::Images& images, int64_t image, int64_t y,
                     int64_t x) const {
    if (y < 0 || y >= images.height || x < 0 || x >= images.width) return nullptr;
    return images.place.in<float>(buffers_) +
           (((((image * images.height) + y) * images.width) + x) * images.channels);
  }

  /// `offset_of` says where in a matrix a vector of the `range` goes.
  template <int kSide>
  C10_ALWAYS_INLINE void transform(const WeightGradient::Images& images, const Patch& patch,
                                   Range range, const auto& one_way, Points to,
                                   const auto& offset_of) const {
    const auto pixels = array_of<kSide * kSide>([&](int i) {
      return pixel(images, patch.image, patch.y + (i / kSide), patch.x + (i % kSide));
    });
    const auto step = [&](int64_t c, int64_t count) {
      const Points at = to.from(offset_of(c));
      both_ways<kSide>(
          one_way,
          [&](int i, int j) {
            const float* from = pixels[(kSide * i) + j];
            return from != nullptr ? V::loadu(from + range.first + c, count) : V(0);
          },
          [&](int i, int j, V value) { value.store(at[(4 * i) + j]); });
    };
    int64_t c = 0;
    for (; c + kWidth <= range.count; c += kWidth) step(c, kWidth);
    if (c < range.count) step(c, range.count - c);
  }

  [[gnu::flatten]] void transform_gradient(const Patch& patch, Range filters, Points to) const {
    const auto one_way = [](const std::array<V, 2>& g) {
      return std::array{g[0], g[0] + g[1], g[0] - g[1], g[1].neg()};
    };
    transform<2>(task_.gradient, patch, filters, one_way, to, std::identity());
  }

  /// Into panels, each with a row for every patch of the band.
  [[gnu::flatten]] void transform_input(const Patch& patch, Range channels, Points to) const {
    const Patch corner{patch.image, patch.y - task_.padding[0], patch.x - task_.padding[1]};
    transform<4>(task_.input, corner, channels, kTransformInput, to, [this](int64_t c) {
      return ((c - (c % kPanelWidth)) * band_) + (c % kPanelWidth);
    });
  }

  [[gnu::flatten]] void add_tile(const float* gradients, const float* panel, int64_t count,
                                 float* to) const {
    auto sums = array_of<kTileRows * kTileVectors>([](int) { return V(0); });
    const auto [step, stride] = std::pair(pitch(), channels_);
#pragma GCC unroll 4
    for (int64_t p = 0; p < count; ++p, gradients += step, panel += kPanelWidth) {
      const auto inputs =
          array_of<kTileVectors>([&](int v) { return V::loadu(panel + (v * kWidth)); });
      unrolled<kTileRows * kTileVectors>([&](auto i) {
        sums[i] = at::vec::fmadd(V(gradients[i / kTileVectors]), inputs[i % kTileVectors], sums[i]);
      });
    }
    unrolled<kTileRows * kTileVectors>([&](auto i) {
      float* sum = to + (i / kTileVectors * stride) + (i % kTileVectors * kWidth);
      (V::loadu(sum) + sums[i]).store(sum);
    });
  }

  [[gnu::flatten]] void transform_sums(Points sums, int64_t filter, Range channels) const {
    const auto one_way = [](const std::array<V, 4>& m) {
      const V middle = (m[1] + m[2]) * V(0.5F);
      return std::array{m[0] + middle, (m[1] - m[2]) * V(0.5F), middle + m[3]};
    };
    const auto [to_filter, to_channel, to_line, to_tap] = task_.output_strides;
    float* output = task_.output.in<float>(buffers_) + (filter * to_filter);
    std::array<float, kWidth> lanes;
    for (int64_t c = 0; c < channels.count; c += kWidth) {
      both_ways<4>(
          one_way, [&](int i, int j) { return V::loadu(sums[(4 * i) + j] + c); },
          [&](int i, int j, V value) {
            value.store(lanes.data());
            for (int64_t n = 0; n < std::min(kWidth, channels.count - c); ++n) {
              const int64_t channel = channels.first + c + n;
              output[(channel * to_channel) + (i * to_line) + (j * to_tap)] =
                  std::isfinite(lanes[n]) ? lanes[n] : direct_sum(filter, channel, i, j);
            }
          });
    }
  }

  /// The differences make NaN of an infinity, and spread it to taps that never meet it.
  [[gnu::noinline]] float direct_sum(int64_t filter, int64_t channel, int64_t i, int64_t j) const {
    const WeightGradient::Images& gradient = task_.gradient;
    const int64_t pixels = gradient.height * gradient.width;
    const float* g = gradient.place.in<float>(buffers_) + filter;
    double sum = 0;
    for (int64_t n = 0; n < task_.images * pixels && !std::isnan(sum); ++n) {
      const float* x =
          pixel(task_.input, n / pixels, (n % pixels / gradient.width) + i - task_.padding[0],
                (n % gradient.width) + j - task_.padding[1]);
      if (x != nullptr) sum += double{g[n * gradient.channels]} * x[channel];
    }
    return static_cast<float>(sum);
  }

  const WeightGradient& task_;
  Buffers buffers_;
  PatchGrid grid_;
  int64_t patches_;
  int64_t band_;
  int64_t filters_;   ///< In a piece.
  int64_t channels_;  ///< Likewise.
};

inline void run_weight_gradient(const WeightGradient& task, Buffers buffers) {
  const WinogradGradient kernel(task, buffers);
  in_parallel(kernel.piece_count(), kernel.cycles_each(), [&](int64_t begin, int64_t end) {
    for (int64_t piece = begin; piece < end; ++piece) kernel.run(piece);
  });
}

}  // namespace fxx::kernels::CPU_CAPABILITY
