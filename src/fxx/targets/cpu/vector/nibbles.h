// Products of a few rows with a weight of four bits.
//
// After a header, the packed weight is panels, and a panel is groups. A group has a 32-bit word for
// every eight channels of each column, then the scales, and then the zeros unless all are 0.
// A mask takes a code from its word where it lies, so as a multiple of 16^j, and the input is
// divided to match. The top code has a sign, and the others are 8 too large.
#pragma once

#include <cstring>
#include <numeric>

#include "fxx/targets/cpu/vector/narrow_weights.h"

namespace fxx::kernels::CPU_CAPABILITY {

constexpr int kCodesInWord = 8;

struct alignas(kCacheLine) NibbleHeader {
  bool has_zeros;
  bool is_bfloat16;  ///< The scales and the zeros are. Otherwise they are float.
  int64_t panel_bytes;
};

/// Nothing unless each of eight bytes, less `middle`, is within -8 and 7.
inline std::optional<uint32_t> to_word(const uint8_t* codes, uint8_t middle) {
  uint32_t word = 0;
  uint8_t all = 0;
  for (int j = 0; j < kCodesInWord; ++j) {
    const auto code = static_cast<uint8_t>(codes[j] - middle + 8);
    all |= code;
    word |= uint32_t{code} << (4 * j);
  }
  return all < 16 ? std::optional(word ^ 0x8000'0000U) : std::nullopt;
}

inline void pack_nibbles(const Gemm& task, Buffers buffers,
                         c10::function_ref<void*(size_t)> allocate) {
  if (!task.quantization || task.quantization->group % kCodesInWord != 0) return;
  const auto& [group, scale, zero, nibbles] = *task.quantization;
  const auto [columns, depth] = std::pair(task.filter.columns, task.filter.channels);
  const uint8_t* codes = task.weight.place.in<uint8_t>(buffers);
  const uint8_t middle = task.filter.dtype == c10::kByte ? 8 : 0;
  for (int64_t i = 0; i < columns * depth; i += kCodesInWord) {
    if (!to_word(codes + i, middle)) return;
  }
  const int64_t groups = depth / group;
  std::vector<float> scales(columns * groups);
  std::vector<float> zeros(columns * groups);
  read_numbers(scale, buffers, 0, std::ssize(scales), scales.data());
  if (zero) read_numbers(*zero, buffers, 0, std::ssize(zeros), zeros.data());
  for (float& number : zeros) number -= static_cast<float>(middle);

  const auto is_short = [](float number) { return c10::BFloat16(number) == number; };
  NibbleHeader header{
      std::ranges::any_of(zeros, [](float number) { return number != 0; }),
      std::ranges::all_of(scales, is_short) && std::ranges::all_of(zeros, is_short)};
  const int numbers_bytes = (header.has_zeros ? 2 : 1) * (header.is_bfloat16 ? 2 : 4);
  header.panel_bytes = groups * kPanelWidth * ((group / 2) + numbers_bytes);
  auto* to = static_cast<std::byte*>(
      allocate(sizeof header + (divide_up(columns, kPanelWidth) * header.panel_bytes)));
  const auto put = [&](const auto& value) {
    std::memcpy(to, &value, sizeof value);
    to += sizeof value;
  };
  put(header);
  for (int64_t first = 0; first < columns; first += kPanelWidth) {
    const auto each_column = [&](const auto& f) {
      for (int64_t n = first; n < first + kPanelWidth; ++n) f(std::min(n, columns - 1));
    };
    for (int64_t g = 0; g < groups; ++g) {
      for (int64_t k = g * group; k < (g + 1) * group; k += kCodesInWord)
        each_column([&](int64_t n) { put(to_word(codes + (n * depth) + k, middle).value_or(0)); });
      const auto put_numbers = [&](const std::vector<float>& numbers) {
        each_column([&](int64_t n) {
          const float number = numbers[(n * groups) + g];
          header.is_bfloat16 ? put(c10::BFloat16(number)) : put(number);
        });
      };
      put_numbers(scales);
      if (header.has_zeros) put_numbers(zeros);
    }
  }
}

/// A row of the input. Each group has its divided numbers, what the excess of the codes adds, and
/// the sum of the numbers. Says whether they are finite, as taking that excess off needs.
inline bool prepare_for_nibbles(const float* row, int64_t depth, int64_t group, float* to) {
  constexpr std::array kShares = {1.F,      0x1p-4F,  0x1p-8F,  0x1p-12F,
                                  0x1p-16F, 0x1p-20F, 0x1p-24F, 0x1p-28F};
  float check = 0;
  for (const float* end = row + depth; row < end; to += 2) {
    std::array<float, kCodesInWord> sums{};
    for (int64_t k = 0; k < group; k += kCodesInWord, row += kCodesInWord, to += kCodesInWord) {
      std::array<float, kCodesInWord> numbers;
      std::copy_n(row, kCodesInWord, numbers.data());
      for (int j = 0; j < kCodesInWord; ++j) {
        sums[j] += numbers[j];
        to[j] = numbers[j] * kShares[j];
      }
    }
    const float low = std::accumulate(sums.begin(), sums.end() - 1, 0.F);
    to[0] = -8 * low;
    to[1] = low + sums.back();
    check += 16 * to[1];
  }
  return std::isfinite(check);
}

struct NibblePanel {
  const NibbleHeader& header;
  const std::byte* data;
  const float* rows;  ///< As `prepare_for_nibbles` makes them, one after the other.
  int64_t groups;
  int64_t group;
  float* sums;  ///< Rows of `kPanelWidth`.
};

template <int kRows>
[[gnu::flatten]] void multiply_nibbles(const NibblePanel& panel) {
  using V = Vec<float>;
  using Words = Vec<int32_t>;
  constexpr int kCount = kRows * kTileVectors;
  // One row alone would wait for its sums, so two sets of them take turns.
  constexpr int kSets = kRows == 1 ? 2 : 1;
  const int64_t pitch = panel.groups * (panel.group + 2);
  const std::byte* data = panel.data;
  const auto next_numbers = [&] {
    const auto read = [&]<class T>(const T* from) {
      data += kPanelWidth * sizeof(T);
      return array_of<kTileVectors>([&](int v) { return widened(from + (v * V::size())); });
    };
    return panel.header.is_bfloat16 ? read(reinterpret_cast<const c10::BFloat16*>(data))
                                    : read(reinterpret_cast<const float*>(data));
  };
  std::fill_n(panel.sums, kCount * V::size(), 0.F);
  for (const float* x = panel.rows; x < panel.rows + pitch; x += 2) {
    auto sums = array_of<kSets * kCount>(
        [&](int i) { return i < kCount ? V(x[(i / kTileVectors * pitch) + panel.group]) : V(0); });
    for (const float* end = x + panel.group; x < end; x += kCodesInWord, data += kPanelWidth * 4) {
      unrolled<divide_up(kPanelWidth * 4, kCacheLine) + 1>(
          [&](auto line) { fetch(data + kBytesAhead + (line * kCacheLine)); });
      const auto words =
          array_of<kTileVectors>([&](int v) { return Words::loadu(data + (v * sizeof(Words))); });
      unrolled<kCodesInWord * kTileVectors>([&](auto i) {
        constexpr int kCode = i / kTileVectors;
        constexpr int kVector = i % kTileVectors;
        const Words mask(static_cast<int32_t>(0xFU << (4 * kCode)));
        const V codes = at::vec::convert_to_fp_of_same_size<float>(words[kVector] & mask);
        unrolled<kRows>([&](auto r) {
          V& sum = sums[(kCode % kSets * kCount) + (r * kTileVectors) + kVector];
          sum = at::vec::fmadd(codes, V(x[(r * pitch) + kCode]), sum);
        });
      });
    }
    if constexpr (kSets > 1)
      unrolled<kCount>([&](auto i) { sums[i] = sums[i] + sums[kCount + i]; });
    const auto scales = next_numbers();
    if (panel.header.has_zeros) {
      const auto zeros = next_numbers();
      unrolled<kCount>([&](auto i) {
        sums[i] = sums[i] - (zeros[i % kTileVectors] * V(x[(i / kTileVectors * pitch) + 1]));
      });
    }
    unrolled<kCount>([&](auto i) {
      float* total = panel.sums + (i * V::size());
      at::vec::fmadd(sums[i], scales[i % kTileVectors], V::loadu(total)).store(total);
    });
  }
}

/// Says whether it has done the panels from `first` to `end`.
inline bool run_nibbles(const Gemm& task, Buffers buffers, std::span<const float* const> rows,
                        const OutputTile& output, int64_t first, int64_t end) {
  if (!task.quantization || !task.quantization->nibbles) return false;
  const auto* header = task.quantization->nibbles->in<const NibbleHeader>(buffers);
  if (header == nullptr) return false;
  const int64_t group = task.quantization->group;
  const int64_t groups = task.filter.channels / group;
  const int64_t pitch = groups * (group + 2);
  auto* sums = static_cast<float*>(scratch(rows.size() * (kPanelWidth + pitch) * sizeof(float)));
  float* prepared = sums + (rows.size() * kPanelWidth);
  for (size_t r = 0; r < rows.size(); ++r) {
    if (!prepare_for_nibbles(rows[r], task.filter.channels, group, prepared + (r * pitch)))
      return false;
  }
  constexpr std::array kKernels = {multiply_nibbles<1>, multiply_nibbles<2>, multiply_nibbles<3>,
                                   multiply_nibbles<4>};
  for (int64_t p = first; p < end; ++p) {
    const int64_t width = std::min(kPanelWidth, task.filter.columns - (p * kPanelWidth));
    kKernels[rows.size() - 1](
        {*header, bytes(header + 1) + (p * header->panel_bytes), prepared, groups, group, sums});
    for (int64_t r = 0; r < std::ssize(rows); ++r)
      output.at(r, p * kPanelWidth).finish(sums + (r * kPanelWidth), 1, width);
  }
  return true;
}

}  // namespace fxx::kernels::CPU_CAPABILITY
