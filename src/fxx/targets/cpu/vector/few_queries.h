// Attention for a decoding step. Each query reads the keys and values where they lie, in any dtype.
#pragma once

#include "fxx/targets/cpu/vector/few_rows.h"
#include "fxx/targets/cpu/vector/reductions.h"

namespace fxx::kernels::CPU_CAPABILITY {

/// One query of one head.
template <class T>
class Query {
 public:
  Query(const Attention& task, Buffers buffers, int64_t index)
      : task_(task),
        buffers_(buffers),
        batch_(index / task.queries / task.heads),
        head_(index / task.queries % task.heads),
        row_(index % task.queries),
        length_(round_up(task.keys, kWidth)),
        scores_(static_cast<float*>(scratch(length_ * sizeof(float)))) {}

  void run() const {
    compute_scores();
    const auto highest = row_max<float>({scores_, scores_ + length_});
    const V center(highest == kNever ? 0 : highest);
    for (int64_t key = 0; key < length_; key += kWidth)
      inline_exp(V::loadu(scores_ + key) - center).store(scores_ + key);
    const auto total = row_sum<float>({scores_, scores_ + length_});
    const V factor(total == 0 ? 0 : 1 / total);
    int64_t n = 0;
    for (; n + (4 * kWidth) <= task_.value_depth; n += 4 * kWidth)
      weigh_values<4>(n, kWidth, factor);
    for (; n < task_.value_depth; n += kWidth)
      weigh_values<1>(n, std::min(kWidth, task_.value_depth - n), factor);
  }

 private:
  using V = Vec<float>;
  static constexpr int64_t kWidth = kLanes<float>;
  static constexpr float kNever = -std::numeric_limits<float>::infinity();

  template <class Element = T>
  Element* row_of(const Attention::Heads& heads, int64_t head, int64_t row) const {
    return heads.place.in<Element>(buffers_) + (batch_ * heads.batch_stride) +
           (head * heads.head_stride) + (row * heads.row_stride);
  }

  V masked(V scores, int64_t key, int64_t count) const {
    if (task_.masking == Attention::Masking::Float)
      return scores + widened(row_of(task_.mask, head_, row_) + key, count);
    if (task_.masking != Attention::Masking::Bool) return scores;
    return scores +
           (V(kNever) & (widened(row_of<uint8_t>(task_.mask, head_, row_) + key, count) == V(0)));
  }

  [[gnu::flatten]] void compute_scores() const {
    const T* query = row_of(task_.query, head_, row_);
    const T* keys = row_of(task_.key, head_ / task_.group, 0);
    const int64_t whole = task_.depth - (task_.depth % kWidth);
    for (int64_t key = 0; key < length_; key += kWidth) {
      const int64_t count = std::min(kWidth, task_.keys - key);
      const auto sums = array_of<kWidth>([&](int64_t i) {
        const T* row = keys + ((key + std::min(i, count - 1)) * task_.key.row_stride);
        V sum(0);
        for (int64_t d = 0; d < whole; d += kWidth)
          sum = at::vec::fmadd(widened(query + d), widened(row + d), sum);
        return whole == task_.depth ? sum : sum + last_products(query + whole, row + whole);
      });
      const V scores = masked(totals_of<kWidth>(sums, 0) * V(task_.scale), key, count);
      (count < kWidth ? V::set(V(kNever), scores, count) : scores).store(scores_ + key);
    }
  }

  [[gnu::noinline]] V last_products(const T* query, const T* key) const {
    return widened(query, task_.depth % kWidth) * widened(key, task_.depth % kWidth);
  }

  /// For `kVectors` vectors of `count` numbers, from the number `first` of each value on.
  template <int kVectors>
  [[gnu::flatten]] void weigh_values(int64_t first, int64_t count, V factor) const {
    const T* value = row_of(task_.value, head_ / task_.group, 0) + first;
    auto totals = array_of<kVectors>([](int) { return V(0); });
    for (int64_t key = 0; key < task_.keys;) {
      auto sums = array_of<kVectors>([](int) { return V(0); });
      for (const int64_t end = std::min(key + kLongestSum, task_.keys); key < end; ++key) {
        unrolled<kVectors>([&](auto v) {
          const V numbers = kVectors > 1 ? widened(value + (v * kWidth)) : widened(value, count);
          sums[v] = at::vec::fmadd(V(scores_[key]), numbers, sums[v]);
        });
        value += task_.value.row_stride;
      }
      unrolled<kVectors>([&](auto v) { totals[v] = totals[v] + sums[v]; });
    }
    std::array<float, kVectors * kWidth> result;
    unrolled<kVectors>([&](auto v) { (totals[v] * factor).store(&result[v * kWidth]); });
    convert_row(result.data(), 1, row_of(task_.output, head_, row_) + first, 1, kVectors * count);
  }

  const Attention& task_;
  Buffers buffers_;
  int64_t batch_;
  int64_t head_;
  int64_t row_;
  int64_t length_;
  float* scores_;
};

inline void run_few_queries(const Attention& task, Buffers buffers) {
  const int64_t cycles = (task.keys * (task.depth + task.value_depth + 32) / kLanes<float>)+1;
  in_parallel(task.batches * task.heads * task.queries, cycles, [&](int64_t begin, int64_t end) {
    with_real_type(task.dtype, [&]<class T>(T*) {
      for (int64_t index = begin; index < end; ++index) Query<T>(task, buffers, index).run();
    });
  });
}

}  // namespace fxx::kernels::CPU_CAPABILITY
