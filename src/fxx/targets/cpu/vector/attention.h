// Attention, for a block of queries at a time, whose scores stay in the cache.
#pragma once

#include "fxx/targets/cpu/vector/bfloat16.h"
#include "fxx/targets/cpu/vector/query_block.h"
#include "fxx/targets/cpu/vector/reductions.h"

namespace fxx::kernels::CPU_CAPABILITY {

/// One thread's share of a task.
class AttentionKernel : QueryBlock {
 public:
  static constexpr int64_t kBlockRows = int64_t{4} * kTileRows;

  AttentionKernel(const Attention& task, Buffers buffers)
      : QueryBlock(task, buffers),
        // The spare vector keeps the rows from falling into the same sets of the cache.
        pitch_(round_up(task.keys, kPanelWidth) + kWidth) {
    const int64_t keys = round_up(task.keys, kPanelWidth) * task.depth;
    const int64_t values =
        round_up(task.value_depth, kPanelWidth) * round_up(task.keys, kPanelWidth);
    const int64_t scores = kBlockRows * pitch_;
    const int64_t rounded = task.in_bfloat16 ? std::max(scores, kPanelWidth * task.depth) : 0;
    keys_ = static_cast<float*>(scratch((keys + values + scores + rounded) * sizeof(float)));
    values_ = keys_ + keys;
    scores_ = values_ + values;
    rounded_ = reinterpret_cast<c10::BFloat16*>(scores_ + scores);
  }

  /// The blocks are counted through all heads of all batches.
  void run(int64_t first_block, int64_t end_block) {
    const int64_t blocks = divide_up(task_.queries, kBlockRows);
    for (int64_t block = first_block; block < end_block; ++block) {
      batch_ = block / blocks / task_.heads;
      head_ = block / blocks % task_.heads;
      first_ = block % blocks * kBlockRows;
      if (block == first_block || (first_ == 0 && head_ % task_.group == 0)) pack_keys_and_values();
      const int64_t count = std::min(kBlockRows, task_.queries - first_);
      if (head_ + 1 < task_.heads) fetch_next_head(count);
      run_block(count);
    }
  }

 private:
  /// The rows of a head are short and far apart, so the processor would not fetch them by itself.
  void fetch_next_head(int64_t count) const {
    const auto fetch_rows = [&](const Attention::Heads& heads, int64_t head, int64_t length) {
      for (int64_t r = 0; r < count; ++r) {
        for (int64_t i = 0; i < length; i += kCacheLine / sizeof(float))
          fetch(row_of(heads, head, first_ + r) + i);
      }
    };
    fetch_rows(task_.query, head_ + 1, task_.depth);
    if (first_ >= task_.keys) return;
    fetch_rows(task_.key, (head_ + 1) / task_.group, task_.depth);
    fetch_rows(task_.value, (head_ + 1) / task_.group, task_.value_depth);
  }

  void pack_keys_and_values() {
    const float* key = row_of(task_.key, head_ / task_.group, 0);
    const float* value = row_of(task_.value, head_ / task_.group, 0);
    const int64_t key_stride = task_.key.row_stride;
    const int64_t value_stride = task_.value.row_stride;
    measure_keys();
    // The pairs cover hidden keys too, which must then be harmless.
    has_pairs_ = task_.in_bfloat16 && !std::isnan(magnitude_);
    if (has_pairs_) return pack_pairs(key, value);
    for (int64_t n = 0; n < task_.keys; n += kPanelWidth) {
      pack_block(key + (n * key_stride), {key_stride, 1}, task_.depth, 1,
                 std::min(kPanelWidth, task_.keys - n), keys_ + (n * task_.depth));
    }
    for (int64_t n = 0; n < task_.value_depth; n += kPanelWidth) {
      pack_block(value + n, {1, value_stride}, task_.keys, 1,
                 std::min(kPanelWidth, task_.value_depth - n), values_ + (n * task_.keys));
    }
  }

  /// `count` dense rows of the depth.
  void round_rows(const float* row, int64_t stride, int64_t count) const {
    for (int64_t r = 0; r < count; ++r)
      at::vec::convert(row + (r * stride), rounded_ + (r * task_.depth), task_.depth);
  }

  /// Whole panels of both, in which two numbers of bfloat16 stand for one float.
  void pack_pairs(const float* key, const float* value) {
    const int64_t pairs = task_.depth / 2;
    const int64_t all = round_up(task_.keys, kPanelWidth);
    for (int64_t n = 0; n < all; n += kPanelWidth) {
      const int64_t width = std::min(kPanelWidth, task_.keys - n);
      round_rows(key + (n * task_.key.row_stride), task_.key.row_stride, width);
      std::fill(rounded_ + (width * task_.depth), rounded_ + (kPanelWidth * task_.depth), 0);
      pack_block(reinterpret_cast<const float*>(rounded_), {pairs, 1}, pairs, 1, kPanelWidth,
                 keys_ + (n * pairs));
    }
    for (int64_t n = 0; n < task_.value_depth; n += kPanelWidth) {
      const auto row = [&](int64_t k) {
        return k < task_.keys ? value + (k * task_.value.row_stride) + n : nullptr;
      };
      for (int64_t k = 0; k < all; k += 2) {
        interleave_rows(row(k), row(k + 1), std::min(kPanelWidth, task_.value_depth - n),
                        values_ + (((n * all) + (k * kPanelWidth)) / 2));
      }
    }
  }

  /// Scales and masks a row, and gives what must be taken from it before `exp`.
  [[gnu::flatten]] float prepare_scores(float* scores, Range keys, auto mask) const {
    const V scale(task_.scale);
    V top(kNever);
    for (int64_t key = keys.begin; key < keys.end; key += kWidth) {
      V score = (V::loadu(scores + key) * scale) + added(mask, key);
      if (keys.end - key < kWidth) score = V::set(V(kNever), score, keys.end - key);
      score.store(scores + key);
      top = at::vec::clamp_min(top, score);
    }
    const auto highest =
        at::vec::vec_reduce_all<float>([](V a, V b) { return at::vec::clamp_min(a, b); }, top);
    return highest == kNever ? 0 : highest;
  }

  /// Turns scores into weights, and gives for each row what makes those add up to 1. Each pass
  /// takes all rows, so that the processor need not wait for the end of a short one.
  [[gnu::flatten]] std::array<float, kTileRows> exponentiate(int64_t row,
                                                             std::span<const Range> visible,
                                                             Range keys) const {
    const auto each_row = [&](const auto& f) {
      for (int64_t r = 0; r < std::ssize(visible); ++r) f(r, scores_ + ((row + r) * pitch_));
    };
    std::array<float, kTileRows> numbers;
    each_row([&](int64_t r, float* scores) {
      numbers[r] =
          with_mask(row + r, [&](auto mask) { return prepare_scores(scores, visible[r], mask); });
    });
    each_row([&](int64_t r, float* scores) {
      const auto [begin, end] = visible[r];
      const V center(numbers[r]);
      int64_t key = keys.begin;
      for (; key < begin; key += kWidth) V(0).store(scores + key);
      for (; key < end; key += kWidth)
        inline_exp(V::loadu(scores + key) - center).store(scores + key);
      for (; key < keys.end; key += kWidth) V(0).store(scores + key);
    });
    each_row([&](int64_t r, float* scores) {
      const auto total =
          row_sum<float>({scores + visible[r].begin, scores + round_up(visible[r].end, kWidth)});
      if (task_.logsumexp)
        *row_of(*task_.logsumexp, head_, first_ + row + r) =
            numbers[r] + std::log(total == 0 ? 1 : total);
      numbers[r] = total == 0 ? 0 : 1 / total;
    });
    if (task_.weight_dtype == c10::kFloat) return numbers;
    each_row([&](int64_t r, float* scores) {
      for (int64_t key = visible[r].begin; key < visible[r].end; key += kWidth)
        rounded(V::loadu(scores + key)).store(scores + key);
    });
    return numbers;
  }

  void compute_scores(std::span<const Range> visible) {
    const int64_t count = std::ssize(visible);
    std::array<const float*, kBlockRows> rows;
    for (int64_t r = 0; r < count; ++r) rows[r] = row_of(task_.query, head_, first_ + r);
    const Range keys = hull(visible);
    for (int64_t key = keys.begin - (keys.begin % kPanelWidth); key < keys.end;
         key += kPanelWidth) {
      for (int64_t r = 0, height = 0; r < count; r += height) {
        height = tile_height(count - r);
        const OutputTile to(scores_ + (r * pitch_) + key, pitch_);
        multiply(Tile{.rows = &rows[r],
                      .length = task_.depth,
                      .panel = keys_ + (key * task_.depth),
                      .width = std::min(kPanelWidth, round_up(keys.end - key, kWidth)),
                      .prefetch = {bytes(keys_)},
                      .partial = partial_.data(),
                      .output = &to},
                 height);
      }
    }
  }

  /// For the queries from `row` on, which see no more than the `keys`.
  void weigh_values(int64_t row, std::span<const Range> visible, Range keys) {
    const int64_t height = std::ssize(visible);
    const std::array factors = exponentiate(row, visible, keys);
    std::array<const float*, kTileRows> rows;
    for (int64_t r = 0; r < height; ++r) rows[r] = scores_ + ((row + r) * pitch_);
    for (int64_t n = 0; n < task_.value_depth; n += kPanelWidth) {
      const int64_t width = std::min(kPanelWidth, task_.value_depth - n);
      multiply(Tile{.rows = rows.data(),
                    .start = keys.begin,
                    .length = keys.end - keys.begin,
                    .panel = values_ + (n * task_.keys) + (keys.begin * kPanelWidth),
                    .width = width,
                    .prefetch = {bytes(values_)},
                    .partial = partial_.data()},
               height);
      store_rows(row, std::span(factors).first(height), n);
    }
  }

  /// The sums at hand, for one panel from `column` on, each row times its factor.
  void store_rows(int64_t row, std::span<const float> factors, int64_t column) const {
    const int64_t width = std::min(kPanelWidth, task_.value_depth - column);
    const float* sums = partial_.data();
    for (const float factor : factors) {
      float* output = row_of(task_.output, head_, first_ + row++) + column;
      for (int64_t i = 0; i < width; i += kWidth, sums += kWidth)
        (V::loadu(sums) * V(factor))
            .store(output + i, static_cast<int>(std::min(kWidth, width - i)));
    }
  }

  /// Each new size or pitch costs oneDNN a kernel, so the products take whole tiles and panels.
  void run_in_pairs(std::span<const Range> visible) {
    constexpr int64_t kMostKeys = 4 * kPanelWidth;
    const int64_t count = std::ssize(visible);
    const int64_t rows = round_up(count, kTileRows);
    const Range seen = hull(visible);
    const Range keys{seen.begin - (seen.begin % kPanelWidth), round_up(seen.end, kPanelWidth)};
    const auto pairs = [](const float* panels) {
      return reinterpret_cast<const c10::BFloat16*>(panels);
    };
    round_rows(row_of(task_.query, head_, first_), task_.query.row_stride, count);
    for (int64_t key = keys.begin; key < keys.end; key += kPanelWidth) {
      multiply_bfloat16({rows, kPanelWidth, task_.depth, rounded_, task_.depth,
                         pairs(keys_) + (key * task_.depth), kPanelWidth, scores_ + key, pitch_});
    }
    std::array<float, kBlockRows> factors;
    for (int64_t r = 0; r < count; r += kTileRows) {
      const int64_t height = std::min<int64_t>(kTileRows, count - r);
      std::copy_n(exponentiate(r, visible.subspan(r, height), keys).begin(), height, &factors[r]);
      for (int64_t at = (r * pitch_) + keys.begin; at < (r + height) * pitch_; at += pitch_)
        at::vec::convert(scores_ + at, rounded_ + at, keys.end - keys.begin);
    }
    for (int64_t n = 0; n < task_.value_depth; n += kPanelWidth) {
      const int64_t width = round_up(std::min(kPanelWidth, task_.value_depth - n), kWidth);
      const c10::BFloat16* panel = pairs(values_) + (n * round_up(task_.keys, kPanelWidth));
      for (int64_t key = keys.begin; key < keys.end; key += kMostKeys) {
        multiply_bfloat16({rows, width, std::min(kMostKeys, keys.end - key), rounded_ + key, pitch_,
                           panel + (key * kPanelWidth), kPanelWidth, partial_.data(), width,
                           /*adds=*/key > keys.begin});
      }
      store_rows(0, std::span(factors).first(count), n);
    }
  }

  void run_block(int64_t count) {
    // ATen's causal kernel reads the values in bands of this many, and lets a NaN among them
    // through.
    constexpr int64_t kCausalBand = 512;
    const bool skips = may_skip(count);
    const bool reads_bands = task_.masking == Masking::Causal && !skips;
    std::array<Range, kBlockRows> visible;
    for (int64_t r = 0; r < count; ++r) visible[r] = visible_keys(r, skips);
    if (has_pairs_) return run_in_pairs(std::span(visible).first(count));
    compute_scores(std::span(visible).first(count));
    for (int64_t r = 0, height = 0; r < count; r += height) {
      height = reads_bands ? 1 : tile_height(count - r);
      const std::span rows = std::span(visible).subspan(r, height);
      Range keys = hull(rows);
      if (reads_bands) keys.end = std::min(task_.keys, round_up(keys.end, kCausalBand));
      weigh_values(r, rows, keys);
    }
  }

  int64_t pitch_;
  float* keys_;
  float* values_;
  float* scores_;
  c10::BFloat16* rounded_;
  bool has_pairs_ = false;
  alignas(kCacheLine) std::array<float, kBlockRows * kPanelWidth> partial_;
};

inline void run_attention(const Attention& task, Buffers buffers) {
  constexpr int64_t kBlockRows = AttentionKernel::kBlockRows;
  const int64_t blocks = task.batches * task.heads * divide_up(task.queries, kBlockRows);
  const int64_t work = std::min(task.queries + kTileRows, kBlockRows) * task.keys;
  in_parallel(blocks, (work * (task.depth + task.value_depth + 32) / (2 * kLanes<float>)) + 1,
              [&](int64_t begin, int64_t end) { AttentionKernel(task, buffers).run(begin, end); });
}

}  // namespace fxx::kernels::CPU_CAPABILITY
