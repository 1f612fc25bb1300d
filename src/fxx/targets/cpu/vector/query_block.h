// Which keys a block of queries sees. Those that a mask hides at either end of a row are never
// multiplied. They are found by reading the mask, so it does not matter how the model has built it.
#pragma once

#include "fxx/targets/cpu/vector/tiles.h"

namespace fxx::kernels::CPU_CAPABILITY {

/// What both passes of attention know of the block at hand.
class QueryBlock {
 protected:
  QueryBlock(const Attention& task, Buffers buffers) : task_(task), buffers_(buffers) {}

  using V = Vec<float>;
  using Masking = Attention::Masking;
  static constexpr int64_t kWidth = kLanes<float>;
  static constexpr float kNever = -std::numeric_limits<float>::infinity();

  /// Of keys. It begins at a whole vector.
  struct Range {
    int64_t begin;
    int64_t end;
  };

  static Range hull(std::span<const Range> ranges) {
    return {std::ranges::min(ranges, {}, &Range::begin).begin,
            std::ranges::max(ranges, {}, &Range::end).end};
  }

  template <class T = float>
  T* row_of(const Attention::Heads& heads, int64_t head, int64_t row) const {
    return heads.place.in<T>(buffers_) + (batch_ * heads.batch_stride) +
           (head * heads.head_stride) + (row * heads.row_stride);
  }

  C10_ALWAYS_INLINE V rounded(V weights) const {
    if (task_.weight_dtype == c10::kFloat) return weights;
    return task_.weight_dtype == c10::kHalf ? Arithmetic<float>::ToHalf(weights)
                                            : Arithmetic<float>::ToBFloat16(weights);
  }

  /// The sum of the absolute values.
  static float magnitude(const float* row, int64_t stride, int64_t rows, int64_t length) {
    V total(0);
    for (int64_t r = 0; r < rows; ++r, row += stride) {
      V sum(0);
      for (int64_t i = 0; i < length; i += kWidth)
        sum = sum + V::loadu(row + i, std::min(kWidth, length - i)).abs();
      total = total + sum;
    }
    return at::vec::vec_reduce_all<float>(std::plus<>(), total);
  }

  /// For each new head of keys and values.
  void measure_keys() {
    if (task_.masking == Masking::None) return;
    const auto of = [&](const Attention::Heads& heads, int64_t depth) {
      return magnitude(row_of(heads, head_ / task_.group, 0), heads.row_stride, task_.keys, depth);
    };
    magnitude_ = of(task_.key, task_.depth) + (0 * of(task_.value, task_.value_depth));
  }

  /// Whether hidden keys make no difference. One does if a number is huge or not finite.
  bool may_skip(int64_t count) const {
    if (task_.masking == Masking::None) return false;
    const float queries =
        magnitude(row_of(task_.query, head_, first_), task_.query.row_stride, count, task_.depth);
    return magnitude_ * queries * std::max(std::abs(task_.scale), 1.F) < 1e25F;
  }

  /// What a mask adds to the scores of the keys from `key` on.
  C10_ALWAYS_INLINE V added(const float* mask, int64_t key) const {
    const int64_t count = task_.keys - key;
    return count >= kWidth ? V::loadu(mask + key)
                           : V::set(V(kNever), V::loadu(mask + key, count), count);
  }
  C10_ALWAYS_INLINE V added(const uint8_t* mask, int64_t key) const {
    const int64_t count = task_.keys - key;
    const auto truths =
        count >= kWidth
            ? Vec<uint8_t>::loadu(mask + key, kWidth)
            : Vec<uint8_t>::set(Vec<uint8_t>(0), Vec<uint8_t>::loadu(mask + key, count), count);
    return V(kNever) & (at::vec::convert<float>(truths) == V(0));
  }
  static V added(std::nullptr_t, int64_t /*key*/) { return {0}; }

  /// Calls `f` with the mask's row for a query of the block, or with a null pointer.
  auto with_mask(int64_t row, const auto& f) const {
    if (task_.masking == Masking::Bool) return f(row_of<uint8_t>(task_.mask, head_, first_ + row));
    if (task_.masking == Masking::Float) return f(row_of(task_.mask, head_, first_ + row));
    return f(nullptr);
  }

  /// Models also hide a key with the lowest finite number. A row of nothing else sees all of them.
  Range visible_keys(int64_t row, bool skips) const {
    if (task_.masking == Masking::Causal) return {0, std::min(task_.keys, first_ + row + 1)};
    if (!skips) return {0, task_.keys};
    return with_mask(row, [&](auto mask) {
      const auto is_hidden = [&](int64_t key) {
        return (added(mask, key) <= V(-1e37F)).zero_mask() == 0;
      };
      Range range{0, round_up(task_.keys, kWidth)};
      while (range.end > 0 && is_hidden(range.end - kWidth)) range.end -= kWidth;
      if (range.end == 0) return Range{0, task_.keys};
      while (is_hidden(range.begin)) range.begin += kWidth;
      return Range{range.begin, std::min(range.end, task_.keys)};
    });
  }

  const Attention& task_;
  Buffers buffers_;
  float magnitude_ = 0;  ///< Of the keys. It is NaN if a value is not finite.
  int64_t batch_ = 0;
  int64_t head_ = 0;
  int64_t first_ = 0;  ///< The block's first query.
};

}  // namespace fxx::kernels::CPU_CAPABILITY
