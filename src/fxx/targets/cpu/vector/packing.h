// A packed weight is panels of `kPanelWidth` columns. A panel is blocks of channels, a block is
// taps, and a tap has one row of the panel for each channel of the block.
#pragma once

#include "fxx/targets/cpu/vector/tiles.h"

namespace fxx::kernels::CPU_CAPABILITY {

/// Of as many rows as a vector has lanes.
[[gnu::flatten]] inline void transpose_square(const float* from, int64_t stride, float* to,
                                              int64_t pitch) {
  [[maybe_unused]] constexpr int kSide = kLanes<float>;
  // ATen's own goes through memory.
#ifdef CPU_CAPABILITY_AVX2
  unrolled<2>([&](auto half) {
    // With the rows `i` and `i + 4` in one vector, no shuffle crosses its middle.
    const auto rows = array_of<4>([&](int i) -> Vec<float> {
      const float* row = from + (i * stride) + (4 * half);
      return _mm256_loadu2_m128(row + (4 * stride), row);
    });
    const auto shuffled = [](const std::array<Vec<float>, 4>& v) {
      return std::array<Vec<float>, 4>{
          _mm256_unpacklo_ps(v[0], v[2]), _mm256_unpackhi_ps(v[0], v[2]),
          _mm256_unpacklo_ps(v[1], v[3]), _mm256_unpackhi_ps(v[1], v[3])};
    };
    const auto columns = shuffled(shuffled(rows));
    unrolled<4>([&](auto i) { columns[i].store(to + (((4 * half) + i) * pitch)); });
  });
#elif defined(CPU_CAPABILITY_AVX512)
  // Four perfect shuffles.
  const auto shuffled = [](const auto& rows) {
    return array_of<kSide>([&](int i) {
      const auto [low, high] = at::vec::interleave2(rows[i / 2], rows[(i + kSide) / 2]);
      return i % 2 == 0 ? low : high;
    });
  };
  const auto rows = array_of<kSide>([&](int i) { return Vec<float>::loadu(from + (i * stride)); });
  const auto columns = shuffled(shuffled(shuffled(shuffled(rows))));
  unrolled<kSide>([&](auto i) { columns[i].store(to + (i * pitch)); });
#else
  at::vec::transpose_mxn<float, kSide, kSide>(from, stride, to, pitch);
#endif
}

/// `count` rows of `length` numbers become columns.
inline void transpose(const float* from, int64_t stride, int64_t count, int64_t length, float* to,
                      int64_t pitch) {
  constexpr int64_t kSide = kLanes<float>;
  for (int64_t r = 0; r < count; r += kSide) {
    for (int64_t n = 0; n < length; n += kSide) {
      const auto height = static_cast<int>(std::min(kSide, count - r));
      const auto width = static_cast<int>(std::min(kSide, length - n));
      const float* source = from + (r * stride) + n;
      float* target = to + (n * pitch) + r;
      (height == kSide && width == kSide)
          ? transpose_square(source, stride, target, pitch)
          : at::vec::transpose_mxn<float>(source, stride, target, pitch, height, width);
    }
  }
}

/// `count` numbers of each column lie side by side. They are `taps` for each channel, and become
/// rows in the order of a block.
inline void transpose_into_panel(const float* from, int64_t stride, int64_t count, int64_t taps,
                                 int64_t width, float* panel) {
  constexpr int kSide = kLanes<float>;
  const int64_t channels = count / taps;
  alignas(kCacheLine) std::array<float, kLanes<float> * kSide> square{};
  for (int64_t n = 0; n < width; n += kSide) {
    const auto columns = static_cast<int>(std::min<int64_t>(kSide, width - n));
    for (int64_t k = 0, channel = 0, tap = 0; k < count; k += kSide) {
      const auto rows = static_cast<int>(std::min<int64_t>(kSide, count - k));
      const float* source = from + (n * stride) + k;
      float* to = taps == 1 ? panel + (k * kPanelWidth) + n : square.data();
      const int64_t pitch = taps == 1 ? kPanelWidth : kSide;
      if (columns == kSide && rows == kSide) {
        transpose_square(source, stride, to, pitch);
      } else {
        at::vec::transpose_mxn<float>(source, stride, to, pitch, columns, rows);
      }
      for (int64_t row = 0; taps > 1 && row < rows; ++row) {
        Vec<float>::loadu(&square[row * kSide])
            .store(panel + (((tap * channels) + channel) * kPanelWidth) + n);
        if (++tap < taps) continue;
        tap = 0;
        ++channel;
      }
    }
  }
}

inline void pack_block(const float* weight, const Filter::Strides& strides, int64_t channels,
                       int64_t taps, int64_t width, float* block) {
  // The lanes past the last column are computed too, and must not be slow subnormal numbers.
  if (const int64_t rest = width % kLanes<float>; rest > 0) {
    for (int64_t k = 0; k < channels * taps; ++k)
      Vec<float>(0).store(block + (k * kPanelWidth) + width - rest);
  }
  if (strides.tap == 1 && strides.channel == taps)
    return transpose_into_panel(weight, strides.column, channels * taps, taps, width, block);
  for (int64_t tap = 0; tap < taps; ++tap, weight += strides.tap, block += channels * kPanelWidth) {
    if (strides.channel == 1) {
      transpose_into_panel(weight, strides.column, channels, 1, width, block);
      continue;
    }
    for (int64_t k = 0; k < channels; ++k) {
      const float* from = weight + (k * strides.channel);
      float* to = block + (k * kPanelWidth);
      if (strides.column == 1) {
        copy_elements(from, to, width);
      } else {
        for (int64_t n = 0; n < width; ++n) to[n] = from[n * strides.column];
      }
    }
  }
}

/// The block of a panel that begins at the channel `first`. It is packed into `room` if need be.
inline const float* block_of(const float* panel, const Filter& filter, int64_t first,
                             int64_t channels, int64_t width, float* room) {
  if (!filter.strides) return panel + (first * filter.taps * kPanelWidth);
  pack_block(panel + (first * filter.strides->channel), *filter.strides, channels, filter.taps,
             width, room);
  return room;
}

inline void pack(const float* weight, const Filter& filter, float* panels) {
  const Filter::Strides strides = filter.strides.value_or(Filter::Strides{});
  const int64_t block = filter.block_channels();
  for (int64_t column = 0; column < filter.columns; column += kPanelWidth) {
    for (int64_t first = 0; first < filter.channels; first += block) {
      const int64_t channels = std::min(block, filter.channels - first);
      pack_block(weight + (column * strides.column) + (first * strides.channel), strides, channels,
                 filter.taps, std::min(kPanelWidth, filter.columns - column), panels);
      panels += channels * filter.taps * kPanelWidth;
    }
  }
}

inline void unpack(const float* panels, const Filter& filter, float* weight) {
  const Filter::Strides strides = filter.strides.value_or(Filter::Strides{});
  const int64_t block = filter.block_channels();
  for (int64_t column = 0; column < filter.columns; column += kPanelWidth) {
    const int64_t width = std::min(kPanelWidth, filter.columns - column);
    for (int64_t first = 0; first < filter.channels; first += block) {
      const int64_t channels = std::min(block, filter.channels - first);
      for (int64_t row = 0; row < channels * filter.taps; ++row, panels += kPanelWidth) {
        float* to = weight + (column * strides.column) +
                    ((first + (row % channels)) * strides.channel) + (row / channels * strides.tap);
        for (int64_t n = 0; n < width; ++n) to[n * strides.column] = panels[n];
      }
    }
  }
}

}  // namespace fxx::kernels::CPU_CAPABILITY
