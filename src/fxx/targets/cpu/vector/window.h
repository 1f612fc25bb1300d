// Depthwise convolutions and pooling. The vectors run along the channels.
#pragma once

#include <limits>

#include "fxx/targets/cpu/vector/tiles.h"

namespace fxx::kernels::CPU_CAPABILITY {

/// The taps of one window that fall inside the image, along one axis.
struct Taps {
  Taps(const Window::Axis& axis, int64_t position)
      : origin((position * axis.stride) - axis.padding), end(axis.taps) {
    while (first < end && origin + (first * axis.dilation) < 0) ++first;
    while (first < end && origin + ((end - 1) * axis.dilation) >= axis.input) --end;
    with_padding = std::min(axis.taps, axis.input + axis.padding - origin);
  }

  int64_t origin;
  int64_t first = 0;
  int64_t end;
  int64_t with_padding;
};

template <Window::Kind kKind>
class Slider {
 public:
  Slider(const Window& task, Buffers buffers)
      : task_(task), buffers_(buffers), epilogue_(task.epilogue, buffers, nullptr, 0) {}

  /// The lines of the output are counted through all images.
  [[gnu::flatten]] void run_line(int64_t line) const {
    const int64_t channels = task_.channels;
    const int64_t length = task_.width.output;
    const int64_t image = line / task_.height.output;
    const float* input = task_.input.in<float>(buffers_) +
                         (image * task_.height.input * task_.width.input * channels);
    float* output = task_.output.in<float>(buffers_) + (line * length * channels);
    const Taps down(task_.height, line % task_.height.output);
    for (int64_t x = 0; x < length;) {
      const Taps across(task_.width, x);
      // Neighbours whose taps are all inside share the loads of the weights.
      if (kKind == Kind::Weighted && across.first == 0 && x + kNeighbours <= length &&
          Taps(task_.width, x + kNeighbours - 1).end == task_.width.taps) {
        run_pixels<kNeighbours, kTileVectors>(input, output + (x * channels), down, across);
        x += kNeighbours;
      } else {
        run_pixels<1, 6>(input, output + (x * channels), down, across);
        ++x;
      }
    }
    if (epilogue_.activation) activate(*epilogue_.activation, output, length * channels);
  }

 private:
  using V = Vec<float>;
  using Kind = Window::Kind;
  static constexpr int64_t kWidth = kLanes<float>;
  static constexpr int kNeighbours = kKind == Kind::Weighted ? 4 : 1;
  static constexpr bool kIsMean = kKind == Kind::Mean || kKind == Kind::MeanWithPadding;

  template <int kPixels, int kVectors>
  void run_pixels(const float* input, float* output, const Taps& down, const Taps& across) const {
    const int64_t channels = task_.channels;
    int64_t c = 0;
    for (; c + (kVectors * kWidth) <= channels; c += kVectors * kWidth)
      reduce<kPixels, kVectors>(input, output, down, across, c);
    for (; c + (2 * kWidth) <= channels; c += 2 * kWidth)
      reduce<kPixels, 2>(input, output, down, across, c);
    for (; c < channels; c += kWidth)
      reduce<kPixels, 1>(input, output, down, across, c, std::min(kWidth, channels - c));
  }

  template <int kPixels, int kVectors>
  void reduce(const float* input, float* output, const Taps& down, const Taps& across,
              int64_t channel, int64_t count = kWidth) const {
    constexpr int kTotals = kPixels * kVectors;
    const auto& [height, width] = std::tie(task_.height, task_.width);
    const int64_t channels = task_.channels;
    const int64_t to_neighbour = width.stride * channels;
    const float* weights = task_.weight.in<float>(buffers_) + channel;
    auto totals = array_of<kTotals>([&](int) C10_ALWAYS_INLINE_ATTRIBUTE {
      return V(kKind == Kind::Max ? -std::numeric_limits<float>::infinity() : 0);
    });
    for (int64_t i = down.first; i < down.end; ++i) {
      const int64_t line = ((down.origin + (i * height.dilation)) * width.input) + across.origin;
      // A mean has many taps, and adding them line by line keeps its error small.
      const auto above = totals;
      if constexpr (kIsMean) unrolled<kTotals>([&](auto t) { totals[t] = V(0); });
      for (int64_t j = across.first; j < across.end; ++j) {
        const float* pixel = input + ((line + (j * width.dilation)) * channels) + channel;
        unrolled<kTotals>([&](auto t) {
          const int64_t lane = t / kPixels * kWidth;
          const V x = V::loadu(pixel + (t % kPixels * to_neighbour) + lane, count);
          if constexpr (kKind == Kind::Weighted) {
            const float* weight = weights + (((i * width.taps) + j) * channels) + lane;
            totals[t] = at::vec::fmadd(x, V::loadu(weight, count), totals[t]);
          } else {
            totals[t] = kKind == Kind::Max ? at::vec::maximum(x, totals[t]) : totals[t] + x;
          }
        });
      }
      if constexpr (kIsMean) unrolled<kTotals>([&](auto t) { totals[t] = above[t] + totals[t]; });
    }
    if constexpr (kIsMean) {
      const int64_t divisor = kKind == Kind::Mean
                                  ? (down.end - down.first) * (across.end - across.first)
                                  : down.with_padding * across.with_padding;
      unrolled<kTotals>([&](auto t) { totals[t] = totals[t] / V(static_cast<float>(divisor)); });
    }
    const Destination epilogue = epilogue_;
    unrolled<kTotals>([&](auto t) {
      const int64_t column = channel + (t / kPixels * kWidth);
      if constexpr (kKind == Kind::Weighted)
        totals[t] = epilogue.adjust(totals[t], 0, column, count);
      totals[t].store(output + (t % kPixels * channels) + column, count);
    });
  }

  const Window& task_;
  Buffers buffers_;
  Destination epilogue_;
};

template <Window::Kind kKind>
void slide(const Window& task, Buffers buffers) {
  const Slider<kKind> slider(task, buffers);
  const int64_t taps = task.height.taps * task.width.taps;
  const int64_t cycles = task.width.output * taps * divide_up(task.channels, kLanes<float>);
  in_parallel(task.images * task.height.output, cycles, [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) slider.run_line(line);
  });
}

inline void run_window(const Window& task, Buffers buffers) {
  using enum Window::Kind;
  constexpr std::array kSlides = {slide<Weighted>, slide<Max>, slide<Mean>, slide<MeanWithPadding>};
  kSlides[static_cast<size_t>(task.kind)](task, buffers);
}

}  // namespace fxx::kernels::CPU_CAPABILITY
