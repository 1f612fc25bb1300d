#pragma once

#include <ATen/cpu/vec/vec.h>

#include <algorithm>

#include "fxx/targets/cpu/machine.h"

namespace fxx::kernels::CPU_CAPABILITY {

template <class T>
using Vec = at::vec::Vectorized<T>;
template <class T>
constexpr int64_t kLanes = Vec<T>::size();

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

inline int64_t count_of(const Dims& sizes) {
  int64_t count = 1;
  for (const int64_t size : sizes) count *= size;
  return count;
}

constexpr int64_t kCacheLine = 64;

inline const std::byte* bytes(const void* address) {
  return static_cast<const std::byte*>(address);
}

/// Into the second cache, or only into the first. GCC would drop a lambda that does nothing else,
/// but for the empty statement.
C10_ALWAYS_INLINE void fetch(const void* address, bool is_read_once = false) {
  is_read_once ? __builtin_prefetch(address, 0, 0) : __builtin_prefetch(address, 0, 2);
  asm volatile("");
}

/// Calls `f` with each number below `kCount` as a constant, so that arrays stay in registers.
template <int kCount, class F>
C10_ALWAYS_INLINE void unrolled(const F& f) {
  [&]<int... kEach>(std::integer_sequence<int, kEach...>) C10_ALWAYS_INLINE_ATTRIBUTE {
    (f(std::integral_constant<int, kEach>()), ...);
  }(std::make_integer_sequence<int, kCount>());
}

/// The array of `f(0)` to `f(kCount - 1)`. One that is declared and then filled stays in memory,
/// since a loop runs the constructors of its vectors.
template <int kCount, class F>
C10_ALWAYS_INLINE auto array_of(const F& f) {
  return [&]<int... kEach>(std::integer_sequence<int, kEach...>) C10_ALWAYS_INLINE_ATTRIBUTE {
    return std::array{f(kEach)...};
  }(std::make_integer_sequence<int, kCount>());
}

/// Walks the offsets of a strided array in order, from its element `start` on.
class Cursor {
 public:
  Cursor(const Dims& sizes, const Dims& strides, int64_t start)
      : sizes_(sizes.data()), strides_(strides.data()), last_(std::ssize(sizes) - 1) {
    for (int64_t d = last_; d >= 0; --d) {
      index_[d] = start < sizes_[d] ? start : start % sizes_[d];
      start = start < sizes_[d] ? 0 : start / sizes_[d];
      offset_ += index_[d] * strides_[d];
    }
  }

  int64_t offset() const { return offset_; }

  /// Calls `f` on the next `count` offsets.
  template <class F>
  C10_ALWAYS_INLINE void take(int64_t count, const F& f) {
    if (last_ < 0) return f(offset_);
    const int64_t stride = strides_[last_];
    while (count > 0) {
      const int64_t straight = std::min(count, sizes_[last_] - index_[last_]);
      for (int64_t i = 0, at = offset_; i < straight; ++i, at += stride) f(at);
      count -= straight;
      offset_ += straight * stride;
      index_[last_] += straight;
      for (int64_t d = last_; d > 0 && index_[d] == sizes_[d]; --d) {
        offset_ += strides_[d - 1] - (index_[d] * strides_[d]);
        index_[d] = 0;
        ++index_[d - 1];
      }
    }
  }

 private:
  const int64_t* sizes_;
  const int64_t* strides_;
  int64_t last_;
  int64_t offset_ = 0;
  std::array<int64_t, kMaxRank> index_;
};

/// Touches nothing outside the two ranges. Unlike `memcpy`, it is quick for a few elements.
template <class T>
C10_ALWAYS_INLINE void copy_elements(const T* from, T* to, int64_t count) {
  if (count < kLanes<T>) return Vec<T>::loadu(from, count).store(to, count);
  const int64_t last = count - kLanes<T>;
  for (int64_t i = 0; i < last; i += kLanes<T>) Vec<T>::loadu(from + i).store(to + i);
  Vec<T>::loadu(from + last).store(to + last);
}

}  // namespace fxx::kernels::CPU_CAPABILITY
