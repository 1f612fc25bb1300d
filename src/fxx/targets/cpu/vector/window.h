// Depthwise convolutions and pooling. The vectors run along the channels.
#pragma once

#include <limits>

#include "fxx/targets/cpu/vector/basics.h"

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
  Slider(const Window& task, Buffers buffers) : task_(task), buffers_(buffers) {}

  /// The lines of the output are counted through all images.
  [[gnu::flatten]] void run_line(int64_t line) const {
    const int64_t channels = task_.channels;
    const int64_t image = line / task_.height.output;
    const float* input = task_.input.in<float>(buffers_) +
                         (image * task_.height.input * task_.width.input * channels);
    float* output = task_.output.in<float>(buffers_) + (line * task_.width.output * channels);
    const Taps down(task_.height, line % task_.height.output);
    for (int64_t x = 0; x < task_.width.output; ++x, output += channels) {
      const Taps across(task_.width, x);
      int64_t c = 0;
      for (; c + (6 * kWidth) <= channels; c += 6 * kWidth)
        reduce<6>(input, output, down, across, c);
      for (; c + (2 * kWidth) <= channels; c += 2 * kWidth)
        reduce<2>(input, output, down, across, c);
      for (; c + kWidth <= channels; c += kWidth) reduce<1>(input, output, down, across, c);
      if (c < channels) reduce<1>(input, output, down, across, c, channels - c);
    }
  }

 private:
  using V = Vec<float>;
  using Kind = Window::Kind;
  static constexpr int64_t kWidth = kLanes<float>;
  static constexpr bool kIsMean = kKind == Kind::Mean || kKind == Kind::MeanWithPadding;

  template <int kVectors>
  void reduce(const float* input, float* output, const Taps& down, const Taps& across,
              int64_t channel, int64_t count = kWidth) const {
    const auto& [height, width] = std::tie(task_.height, task_.width);
    const int64_t channels = task_.channels;
    const float* weights = task_.weight.in<float>(buffers_) + channel;
    auto totals = array_of<kVectors>([&](int v) C10_ALWAYS_INLINE_ATTRIBUTE {
      if constexpr (kKind == Kind::Weighted) {
        return V::loadu(weights + (height.taps * width.taps * channels) + (v * kWidth), count);
      } else {
        return V(kKind == Kind::Max ? -std::numeric_limits<float>::infinity() : 0);
      }
    });
    for (int64_t i = down.first; i < down.end; ++i) {
      const int64_t line = ((down.origin + (i * height.dilation)) * width.input) + across.origin;
      // A mean has many taps, and adding them line by line keeps its error small.
      const auto above = totals;
      if constexpr (kIsMean) unrolled<kVectors>([&](auto v) { totals[v] = V(0); });
      for (int64_t j = across.first; j < across.end; ++j) {
        const float* pixel = input + ((line + (j * width.dilation)) * channels) + channel;
        unrolled<kVectors>([&](auto v) {
          const V x = V::loadu(pixel + (v * kWidth), count);
          if constexpr (kKind == Kind::Weighted) {
            const float* weight = weights + (((i * width.taps) + j) * channels) + (v * kWidth);
            totals[v] = at::vec::fmadd(x, V::loadu(weight, count), totals[v]);
          } else {
            totals[v] = kKind == Kind::Max ? at::vec::maximum(x, totals[v]) : totals[v] + x;
          }
        });
      }
      if constexpr (kIsMean) unrolled<kVectors>([&](auto v) { totals[v] = above[v] + totals[v]; });
    }
    if constexpr (kIsMean) {
      const int64_t divisor = kKind == Kind::Mean
                                  ? (down.end - down.first) * (across.end - across.first)
                                  : down.with_padding * across.with_padding;
      unrolled<kVectors>([&](auto v) { totals[v] = totals[v] / V(static_cast<float>(divisor)); });
    }
    unrolled<kVectors>([&](auto v) { totals[v].store(output + channel + (v * kWidth), count); });
  }

  const Window& task_;
  Buffers buffers_;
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
