// Products of a few rows with a weight whose columns are dense, as a linear layer has them. Packing
// that weight would cost more than the product, so these kernels read it where it lies.
#pragma once

#include "fxx/targets/cpu/vector/conversions.h"
#include "fxx/targets/cpu/vector/packing.h"

namespace fxx::kernels::CPU_CAPABILITY {

constexpr int kDotColumns = 4;
constexpr int kDotRows = kLanes<float> / kDotColumns;
/// With more rows, it pays to widen a narrow weight only once.
constexpr int64_t kMostNarrowRows = 8;
constexpr int64_t kMostFewRows = 2 * kLanes<float>;

/// A code stands for `code * scale + shift`. Both have a number for each group of each column.
struct GroupScales {
  int64_t group;  ///< Its channels, which are whole vectors.
  const float* scales;
  const float* shifts;
};

/// One panel of such a product.
template <class T>
struct FewRows {
  const T* column(int64_t n) const { return weight + (std::min(n, width - 1) * stride); }
  int64_t pitch() const { return round_up(width, kLanes<float>); }

  std::span<const float* const> rows;
  const T* weight;
  int64_t stride;  ///< From column to column.
  int64_t width;
  int64_t depth;
  const T* next;  ///< The weights that follow the panel.
  bool streams;
  float* sums;  ///< Rows of `pitch()`, with room for a multiple of a vector's lanes of them.
};

/// The weights that lie `ahead` columns after the column `n`.
template <class T>
const T* ahead_of(const FewRows<T>& panel, int64_t n, int64_t ahead) {
  const int64_t past = n + ahead - panel.width;
  return past < 0 ? panel.column(n + ahead) : panel.next + (past * panel.stride);
}

/// The vector of the totals of `kCount` vectors from `first` on, each in as many parts as fit.
template <int kCount, class Vectors>
C10_ALWAYS_INLINE Vec<float> totals_of(const Vectors& vectors, size_t first) {
  if constexpr (kCount == 1) {
    return first < vectors.size() ? vectors[first] : Vec<float>(0);
  } else {
    const auto [even, odd] =
        at::vec::deinterleave2(totals_of<kCount / 2>(vectors, first),
                               totals_of<kCount / 2>(vectors, first + (kCount / 2)));
    return even + odd;
  }
}

/// Of each row's dot products with the columns from `n` on.
template <int kRows>
C10_ALWAYS_INLINE void store_totals(const auto& panel, const auto& sums, int64_t n) {
  std::array<float, kLanes<float>> totals;
  totals_of<kLanes<float>>(sums, 0).store(totals.data());
  unrolled<kRows>([&](auto r) {
    std::copy_n(&totals[r * kDotColumns], kDotColumns, panel.sums + (r * panel.pitch()) + n);
  });
}

/// Dot products: the vectors run along the depth.
template <int kRows, class T>
[[gnu::flatten]] void multiply_by_dots(const FewRows<T>& panel) {
  using V = Vec<float>;
  const auto rows = array_of<kRows>([&](int r) { return panel.rows[r]; });
  const int64_t whole = panel.depth - (panel.depth % V::size());
  const int64_t columns_ahead =
      round_up(divide_up(2 * kBytesAhead, panel.depth * sizeof(T)), kDotColumns);
  for (int64_t n = 0; n < panel.pitch(); n += kDotColumns) {
    auto sums = array_of<kRows * kDotColumns>([](int) { return V(0); });
    const auto columns = array_of<kDotColumns>([&](int c) { return panel.column(n + c); });
    const auto step = [&](int64_t k, int64_t count) {
      const auto weights =
          array_of<kDotColumns>([&](int c) { return widened(columns[c] + k, count); });
      const auto inputs = array_of<kRows>([&](int r) { return V::loadu(rows[r] + k, count); });
      unrolled<kRows * kDotColumns>([&](auto i) {
        sums[i] = at::vec::fmadd(inputs[i / kDotColumns], weights[i % kDotColumns], sums[i]);
      });
    };
    if (whole < panel.depth) step(whole, panel.depth - whole);
    const T* ahead = ahead_of(panel, n, columns_ahead);
    for (int64_t k = 0; k < whole; k += V::size()) {
      unrolled<divide_up(sizeof(T) * kDotColumns * V::size(), kCacheLine)>(
          [&](auto line) { fetch(bytes(ahead + (k * kDotColumns)) + (line * kCacheLine)); });
      step(k, V::size());
    }
    store_totals<kRows>(panel, sums, n);
  }
}

/// The same for codes in groups.
template <int kRows, class T>
[[gnu::flatten]] void multiply_groups(const FewRows<T>& panel, const GroupScales& numbers) {
  using V = Vec<float>;
  const auto rows = array_of<kRows>([&](int r) { return panel.rows[r]; });
  const int64_t group = numbers.group;
  const int64_t groups = panel.depth / group;
  const int64_t columns_ahead = round_up(divide_up(kBytesAhead, panel.depth), kDotColumns);
  for (int64_t n = 0; n < panel.pitch(); n += kDotColumns) {
    auto sums = array_of<kRows * kDotColumns>([](int) { return V(0); });
    const auto columns = array_of<kDotColumns>([&](int c) { return panel.column(n + c); });
    const T* ahead = ahead_of(panel, n, columns_ahead);
    for (int64_t k = 0, g = n * groups; k < panel.depth; ++g) {
      const auto spread = [&](const float* each) {
        return array_of<kDotColumns>([&](int c) { return V(each[g + (c * groups)]); });
      };
      const auto scales = spread(numbers.scales);
      const auto shifts = spread(numbers.shifts);
      for (const int64_t end = k + group; k < end; k += V::size()) {
        fetch(ahead + (k * kDotColumns), panel.streams);
        const auto inputs = array_of<kRows>([&](int r) { return V::loadu(rows[r] + k); });
        unrolled<kDotColumns>([&](auto c) {
          const V weight = at::vec::fmadd(widened(columns[c] + k), scales[c], shifts[c]);
          unrolled<kRows>([&](auto r) {
            V& sum = sums[(r * kDotColumns) + c];
            sum = at::vec::fmadd(inputs[r], weight, sum);
          });
        });
      }
    }
    store_totals<kRows>(panel, sums, n);
  }
}

/// For a single row. Reading one column after the other is what memory does best.
template <class T>
[[gnu::flatten]] void multiply_row(const FewRows<T>& panel) {
  using V = Vec<float>;
  constexpr int kSums = 4;
  constexpr int64_t kStep = int64_t{kSums} * V::size();
  const float* row = panel.rows[0];
  const bool streams = panel.streams;
  const int64_t columns_ahead = divide_up(kBytesAhead, panel.depth * sizeof(T));
  std::array<V, V::size()> totals;
  for (int64_t n = 0; n < panel.pitch(); ++n) {
    const T* column = panel.column(n);
    const T* ahead = ahead_of(panel, n, columns_ahead);
    auto sums = array_of<kSums>([](int) { return V(0); });
    int64_t k = 0;
    for (; k + kStep <= panel.depth; k += kStep) {
      unrolled<divide_up(kStep * sizeof(T), kCacheLine)>(
          [&](auto line) { fetch(bytes(ahead + k) + (line * kCacheLine), streams); });
      unrolled<kSums>([&](auto i) {
        const int64_t at = k + (i * V::size());
        sums[i] = at::vec::fmadd(V::loadu(row + at), widened(column + at), sums[i]);
      });
    }
    for (; k < panel.depth; k += V::size()) {
      fetch(ahead + k, streams);
      sums[0] = at::vec::fmadd(widened(row + k, panel.depth - k),
                               widened(column + k, panel.depth - k), sums[0]);
    }
    totals[n % V::size()] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    if ((n + 1) % V::size() == 0)
      totals_of<V::size()>(totals, 0).store(panel.sums + n + 1 - V::size());
  }
}

/// For each channel, whole vectors with its number in each row.
inline void transpose_rows(std::span<const float* const> rows, int64_t depth, float* to) {
  constexpr int64_t kSide = kLanes<float>;
  const int64_t pitch = round_up(std::ssize(rows), kSide);
  alignas(kCacheLine) std::array<float, kSide * kSide> square;
  for (int64_t first = 0; first < pitch; first += kSide) {
    const int64_t count = std::min(kSide, std::ssize(rows) - first);
    std::fill(square.begin() + (count * kSide), square.end(), 0.F);
    for (int64_t k = 0; k < depth; k += kSide) {
      for (int64_t r = 0; r < count; ++r)
        Vec<float>::loadu(rows[first + r] + k, std::min(kSide, depth - k))
            .store(&square[r * kSide]);
      transpose_square(square.data(), kSide, to + (k * pitch) + first, pitch);
    }
  }
}

/// The transposed product: the vectors run across the rows, which `transpose_rows` has packed.
template <int kVectors>
[[gnu::flatten]] void multiply_transposed(const FewRows<float>& panel, const float* packed) {
  using V = Vec<float>;
  constexpr int64_t kSide = V::size();
  constexpr int64_t kPitch = kVectors * kSide;
  constexpr int kColumns = kVectors > 1 && kTileVectors == 2 ? 4 : 8;
  alignas(kCacheLine) std::array<float, kSide * kPitch> totals;
  for (int64_t n = 0; n < panel.pitch(); n += kColumns) {
    const auto columns = array_of<kColumns>([&](int c) { return panel.column(n + c); });
    const float* ahead = ahead_of(panel, n, int64_t{2} * kColumns);
    float* total = &totals[n % kSide * kPitch];
    for (int64_t first = 0; first < panel.depth; first += kLongestSum) {
      auto sums = array_of<kColumns * kVectors>([](int) { return V(0); });
      const int64_t end = std::min(first + kLongestSum, panel.depth);
      const auto step = [&](int64_t k) {
        const auto inputs = array_of<kVectors>(
            [&](int v) { return V::loadu(packed + (k * kPitch) + (v * kSide)); });
        unrolled<kColumns * kVectors>([&](auto i) {
          sums[i] = at::vec::fmadd(V(columns[i / kVectors][k]), inputs[i % kVectors], sums[i]);
        });
      };
      constexpr int kStepsInLine = kCacheLine / sizeof(float) / kColumns;
      int64_t k = first;
      for (; k + kStepsInLine <= end; k += kStepsInLine) {
        fetch(ahead + (k * kColumns));
        unrolled<kStepsInLine>([&](auto i) { step(k + i); });
      }
      for (; k < end; ++k) step(k);
      unrolled<kColumns * kVectors>([&](auto i) {
        (first > 0 ? sums[i] + V::loadu(total + (i * kSide)) : sums[i]).store(total + (i * kSide));
      });
    }
    if ((n + kColumns) % kSide != 0) continue;
    for (int64_t row = 0; row < kPitch; row += kSide) {
      transpose_square(&totals[row], kPitch,
                       panel.sums + (row * panel.pitch()) + n + kColumns - kSide, panel.pitch());
    }
  }
}

/// Calls the kernel for as many rows as it takes, again and again. The panel stays in the cache.
template <class T>
void for_all_rows(FewRows<T> panel, const auto& kernels, const auto&... more) {
  while (!panel.rows.empty()) {
    const size_t count = std::min(panel.rows.size(), kernels.size());
    kernels[count - 1](panel, more...);
    panel.rows = panel.rows.subspan(count);
    panel.sums += count * panel.pitch();
  }
}

/// A float weight needs the rows `packed` if there are more than `kDotRows`.
template <class T>
void multiply(const FewRows<T>& panel, const float* packed) {
  static constexpr auto kDots = []<int... kEach>(std::integer_sequence<int, kEach...>) {
    return std::array{multiply_row<T>, multiply_by_dots<kEach + 2, T>...};
  }(std::make_integer_sequence<int, kDotRows - 1>());
  if constexpr (std::is_same_v<T, float>) {
    if (const int64_t rows = std::ssize(panel.rows); rows > kDotRows)
      return (rows <= kLanes<float> ? multiply_transposed<1> : multiply_transposed<2>)(panel,
                                                                                       packed);
  }
  for_all_rows(panel, kDots);
}

/// The `numbers` cover the whole pitch of the panel.
template <class T>
void multiply(const FewRows<T>& panel, const GroupScales& numbers) {
  static constexpr auto kDots = []<int... kEach>(std::integer_sequence<int, kEach...>) {
    return std::array{multiply_groups<kEach + 1, T>...};
  }(std::make_integer_sequence<int, kDotRows>());
  for_all_rows(panel, kDots, numbers);
}

}  // namespace fxx::kernels::CPU_CAPABILITY
