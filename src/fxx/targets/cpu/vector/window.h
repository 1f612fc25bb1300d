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
    if (const Strips strips = find_strips()) {
      (this->*strips)(input, output, down);
    } else {
      for (int64_t x = 0; x < length; ++x)
        run_pixel(input, output + (x * channels), down, Taps(task_.width, x));
    }
    if (epilogue_.activation) activate(*epilogue_.activation, output, length * channels);
  }

 private:
  using V = Vec<float>;
  using Kind = Window::Kind;
  static constexpr int64_t kWidth = kLanes<float>;
  static constexpr int kStrip = 7;
  static constexpr bool kIsMean = kKind == Kind::Mean || kKind == Kind::MeanWithPadding;

  using Strips = void (Slider::*)(const float* input, float* output, const Taps& down) const;

  /// Null unless the window is one of the usual depthwise filters.
  Strips find_strips() const {
    const Window::Axis& width = task_.width;
    if constexpr (kKind == Kind::Weighted) {
      constexpr std::array<std::array<Strips, 2>, 3> kStrips = {
          {{&Slider::run_strips<3, 1>, &Slider::run_strips<3, 2>},
           {&Slider::run_strips<5, 1>, &Slider::run_strips<5, 2>},
           {&Slider::run_strips<7, 1>, &Slider::run_strips<7, 2>}}};
      if (width.dilation == 1 && width.stride <= 2 && width.output >= kStrip &&
          task_.channels >= kWidth && (width.taps == 3 || width.taps == 5 || width.taps == 7))
        return kStrips[(width.taps / 2) - 1][width.stride - 1];
    }
    return nullptr;
  }

  /// The pixels of a strip share their loads. The last strip and the last vector step back to fit.
  template <int kTaps, int kStride>
  [[gnu::flatten]] void run_strips(const float* input, float* output, const Taps& down) const {
    const auto [height, width] = std::pair(task_.height, task_.width);
    const int64_t channels = task_.channels;
    const float* weights = task_.weight.in<float>(buffers_);
    const OutputTile epilogue = epilogue_;
    for (int64_t next = 0; next < width.output; next += kStrip) {
      const int64_t x = std::min(next, width.output - kStrip);
      const int64_t origin = (x * kStride) - width.padding;
      for (int64_t lane = 0; lane < channels; lane += kWidth) {
        const int64_t c = std::min(lane, channels - kWidth);
        auto totals = array_of<kStrip>([](int) { return V(0); });
        for (int64_t i = down.first; i < down.end; ++i) {
          const float* line =
              input + ((down.origin + (i * height.dilation)) * width.input * channels) + c;
          const auto taps = array_of<kTaps>(
              [&](int j) { return V::loadu(weights + (((i * kTaps) + j) * channels) + c); });
          unrolled<((kStrip - 1) * kStride) + kTaps>([&](auto column) {
            if (static_cast<uint64_t>(origin + column) >= static_cast<uint64_t>(width.input))
                [[unlikely]]
              return;
            const float* address = line + ((origin + column) * channels);
            const V pixel = V::loadu(address);
            __builtin_prefetch(address + (channels * kStrip * kStride));
            unrolled<kStrip>([&](auto p) {
              constexpr int kTap = decltype(column)::value - (decltype(p)::value * kStride);
              if constexpr (kTap >= 0 && kTap < kTaps)
                totals[p] = at::vec::fmadd(pixel, taps[kTap], totals[p]);
            });
          });
        }
        unrolled<kStrip>([&](auto p) { totals[p] = epilogue.adjust(totals[p], 0, c, kWidth); });
        unrolled<kStrip>([&](auto p) { totals[p].store(output + ((x + p) * channels) + c); });
      }
    }
  }

  void run_pixel(const float* input, float* output, const Taps& down, const Taps& across) const {
    const int64_t channels = task_.channels;
    int64_t c = 0;
    for (; c + (6 * kWidth) <= channels; c += 6 * kWidth) reduce<6>(input, output, down, across, c);
    for (; c + (2 * kWidth) <= channels; c += 2 * kWidth) reduce<2>(input, output, down, across, c);
    for (; c + kWidth <= channels; c += kWidth) reduce<1>(input, output, down, across, c);
    if (c < channels) reduce<1>(input, output, down, across, c, channels - c);
  }

  template <int kVectors>
  void reduce(const float* input, float* output, const Taps& down, const Taps& across,
              int64_t channel, int64_t count = kWidth) const {
    const auto& [height, width] = std::tie(task_.height, task_.width);
    const int64_t channels = task_.channels;
    const float* weights = task_.weight.in<float>(buffers_) + channel;
    auto totals = array_of<kVectors>([&](int) C10_ALWAYS_INLINE_ATTRIBUTE {
      return V(kKind == Kind::Max ? -std::numeric_limits<float>::infinity() : 0);
    });
    for (int64_t i = down.first; i < down.end; ++i) {
      const int64_t line = ((down.origin + (i * height.dilation)) * width.input) + across.origin;
      // A mean has many taps, and adding them line by line keeps its error small.
      const auto above = totals;
      if constexpr (kIsMean) unrolled<kVectors>([&](auto t) { totals[t] = V(0); });
      for (int64_t j = across.first; j < across.end; ++j) {
        const float* pixel = input + ((line + (j * width.dilation)) * channels) + channel;
        unrolled<kVectors>([&](auto t) {
          const int64_t lane = t * kWidth;
          const V x = V::loadu(pixel + lane, count);
          if constexpr (kKind == Kind::Weighted) {
            const float* weight = weights + (((i * width.taps) + j) * channels) + lane;
            totals[t] = at::vec::fmadd(x, V::loadu(weight, count), totals[t]);
          } else {
            totals[t] = kKind == Kind::Max ? at::vec::maximum(x, totals[t]) : totals[t] + x;
          }
        });
      }
      if constexpr (kIsMean) unrolled<kVectors>([&](auto t) { totals[t] = above[t] + totals[t]; });
    }
    if constexpr (kIsMean) {
      const int64_t divisor = kKind == Kind::Mean
                                  ? (down.end - down.first) * (across.end - across.first)
                                  : down.with_padding * across.with_padding;
      unrolled<kVectors>([&](auto t) { totals[t] = totals[t] / V(static_cast<float>(divisor)); });
    }
    const OutputTile epilogue = epilogue_;
    unrolled<kVectors>([&](auto t) {
      const int64_t column = channel + (t * kWidth);
      if constexpr (kKind == Kind::Weighted)
        totals[t] = epilogue.adjust(totals[t], 0, column, count);
      totals[t].store(output + column, count);
    });
  }

  const Window& task_;
  Buffers buffers_;
  OutputTile epilogue_;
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

/// The sums of one row of taps for one vector of channels, with at most `kTaps` taps in a row.
template <int kTaps>
[[gnu::flatten]] void sum_tap_row(const Window& task, Buffers buffers, int64_t row,
                                  int64_t channel) {
  using V = Vec<float>;
  const auto [height, width, channels] = std::tuple(task.height, task.width, task.channels);
  const int64_t count = std::min<int64_t>(kLanes<float>, channels - channel);
  const auto zeros = [] { return array_of<kTaps>([](int) { return V(0); }); };
  auto totals = zeros();
  for (int64_t image = 0; image < task.images; ++image) {
    auto sums = zeros();  // Adding image by image keeps the error small.
    for (int64_t y = 0; y < height.output; ++y) {
      const int64_t source = (y * height.stride) - height.padding + (row * height.dilation);
      if (source < 0 || source >= height.input) continue;
      const float* line = task.input.in<float>(buffers) +
                          (((image * height.input) + source) * width.input * channels) + channel;
      const float* slopes = task.weight.in<float>(buffers) +
                            (((image * height.output) + y) * width.output * channels) + channel;
      for (int64_t x = 0; x < width.output; ++x) {
        const V slope = V::loadu(slopes + (x * channels), count);
        unrolled<kTaps>([&](auto j) {
          const int64_t column = (x * width.stride) - width.padding + (j * width.dilation);
          if (static_cast<uint64_t>(column) < static_cast<uint64_t>(width.input)) [[likely]]
            sums[j] = at::vec::fmadd(slope, V::loadu(line + (column * channels), count), sums[j]);
        });
      }
    }
    unrolled<kTaps>([&](auto j) { totals[j] += sums[j]; });
  }
  for (int64_t j = 0; j < width.taps; ++j)
    totals[j].store(
        task.output.in<float>(buffers) + (((row * width.taps) + j) * channels) + channel, count);
}

inline void sum_taps(const Window& task, Buffers buffers) {
  const int64_t rows = task.height.taps;
  const auto sum = task.width.taps <= 3   ? sum_tap_row<3>
                   : task.width.taps <= 5 ? sum_tap_row<5>
                                          : sum_tap_row<Window::kMostGradientTaps>;
  const int64_t cycles = task.images * task.height.output * task.width.output * task.width.taps;
  in_parallel(divide_up(task.channels, kLanes<float>) * rows, cycles,
              [&](int64_t begin, int64_t end) {
                for (int64_t i = begin; i < end; ++i)
                  sum(task, buffers, i % rows, i / rows * kLanes<float>);
              });
}

inline void run_window(const Window& task, Buffers buffers) {
  using enum Window::Kind;
  constexpr std::array kSlides = {slide<Weighted>, slide<Max>, slide<Mean>, slide<MeanWithPadding>,
                                  sum_taps};
  kSlides[static_cast<size_t>(task.kind)](task, buffers);
}

}  // namespace fxx::kernels::CPU_CAPABILITY
