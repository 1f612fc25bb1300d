// The gradients of attention. The weights P are computed again, for a block of queries and a panel
// of keys at a time. With G for the gradient of the output O, that of the scores is
//
//     S = P * (G @ value.T - sum(G * O)) * scale
//
// and those of the query, the key and the value are S @ key, S.T @ query and P.T @ G. The last two
// are summed as their transposes, for which P and S are panels just as they come.
#pragma once

#include "fxx/targets/cpu/vector/packing.h"
#include "fxx/targets/cpu/vector/query_block.h"

namespace fxx::kernels::CPU_CAPABILITY {

/// One thread's share of a task.
class AttentionBackwardKernel : QueryBlock {
 public:
  AttentionBackwardKernel(const AttentionBackward& task, Buffers buffers)
      : QueryBlock(task.forward, buffers),
        gradients_(task),
        padded_keys_(round_up(task_.keys, kPanelWidth)),
        // The spare vector keeps the rows from falling into the same sets of the cache.
        pitch_(padded_keys_ + kWidth) {
    const int64_t both = task_.depth + task_.value_depth;
    const int64_t by_rows = round_up(task_.depth, kPanelWidth) * task_.keys;
    const int64_t floats = (2 * padded_keys_ * both) + by_rows + (kBlockRows * (both + pitch_));
    auto* next = static_cast<float*>(scratch(floats * sizeof(float)));
    const auto take = [&](int64_t count) { return std::exchange(next, next + count); };
    for (Side* side : {&keys_, &values_}) {
      side->panels = take(padded_keys_ * side->depth);
      side->sums = take(padded_keys_ * side->depth);
      side->columns = take(kBlockRows * side->depth);
    }
    keys_by_rows_ = take(by_rows);
    score_rows_ = take(kBlockRows * pitch_);
  }

  /// The heads of keys and values are counted through all batches.
  void run(int64_t first_head, int64_t end_head) {
    const int64_t shared_heads = task_.heads / task_.group;
    for (int64_t index = first_head; index < end_head; ++index) {
      const int64_t shared = index % shared_heads;
      batch_ = index / shared_heads;
      head_ = shared * task_.group;
      pack_keys_and_values(shared);
      for (; head_ < (shared + 1) * task_.group; ++head_) {
        for (first_ = 0; first_ < task_.queries; first_ += kBlockRows)
          run_block(std::min(kBlockRows, task_.queries - first_));
      }
      store_sums(keys_, gradients_.key, shared);
      store_sums(values_, gradients_.value, shared);
    }
  }

 private:
  static constexpr int64_t kBlockRows = int64_t{16} * kTileRows;
  using Panel = std::array<float, kBlockRows * kPanelWidth>;

  /// The keys go with the queries, and the values with the gradient of the output.
  struct Side {
    const Attention::Heads& own;
    const Attention::Heads& partner;
    int64_t depth;
    float* panels = nullptr;   ///< A column for each key.
    float* sums = nullptr;     ///< The gradient, likewise.
    float* columns = nullptr;  ///< The partner's block, transposed.
  };

  int64_t width_at(int64_t key) const { return std::min(kPanelWidth, task_.keys - key); }
  int64_t pitch_at(int64_t key) const { return round_up(width_at(key), kWidth); }

  void pack_keys_and_values(int64_t head) {
    measure_keys();
    for (const Side* side : {&keys_, &values_}) {
      for (int64_t key = 0; key < task_.keys; key += kPanelWidth) {
        pack_block(row_of(side->own, head, key), {side->own.row_stride, 1}, side->depth, 1,
                   width_at(key), side->panels + (key * side->depth));
      }
      std::fill_n(side->sums, padded_keys_ * side->depth, 0.F);
    }
    for (int64_t n = 0; n < task_.depth; n += kPanelWidth) {
      pack_block(row_of(task_.key, head, 0) + n, {1, task_.key.row_stride}, task_.keys, 1,
                 std::min(kPanelWidth, task_.depth - n), keys_by_rows_ + (n * task_.keys));
    }
  }

  void store_sums(const Side& side, const Attention::Heads& to, int64_t head) const {
    for (int64_t key = 0; key < task_.keys; key += kPanelWidth) {
      transpose(side.sums + (key * side.depth), pitch_at(key), side.depth, width_at(key),
                row_of(to, head, key), to.row_stride);
    }
  }

  /// `count` rows, a `stride` apart, times a panel. The sums of a row take whole vectors.
  static void multiply_rows(const float* row, int64_t stride, int64_t count, Tile tile) {
    std::array<const float*, kTileRows> rows;
    tile.rows = rows.data();
    tile.prefetch = {bytes(tile.panel)};
    for (int64_t height = 0; count > 0; count -= height) {
      height = tile_height(count);
      for (int64_t r = 0; r < height; ++r, row += stride) rows[r] = row;
      multiply(tile, height);
      tile.partial += height * round_up(tile.width, kWidth);
    }
  }

  float output_times_gradient(int64_t row) const {
    const float* output = row_of(task_.output, head_, first_ + row);
    const float* gradient = row_of(gradients_.output, head_, first_ + row);
    V sum(0);
    for (int64_t i = 0; i < task_.value_depth; i += kWidth) {
      const int64_t count = std::min(kWidth, task_.value_depth - i);
      sum = at::vec::fmadd(V::loadu(output + i, count), V::loadu(gradient + i, count), sum);
    }
    return at::vec::vec_reduce_all<float>(std::plus<>(), sum);
  }

  /// One row of P and of S for the panel at `key`, from the products in their `index`th rows.
  [[gnu::flatten]] void differentiate(int64_t row, int64_t index, int64_t key, auto mask) {
    const V scale(task_.scale);
    const int64_t pitch = pitch_at(key);
    for (int64_t n = 0; n < pitch; n += kWidth) {
      const int64_t from = (index * pitch) + n;
      V score = (V::loadu(&scores_[from]) * scale) + added(mask, key + n);
      if (const int64_t seen = visible_[row].end - key - n; seen < kWidth)
        score = V::set(V(kNever), score, std::max<int64_t>(seen, 0));
      const V weight = inline_exp(score - V(logsumexps_[row]));
      const V slope = rounded(weight * (V::loadu(&products_[from]) - V(shifts_[row]))) * scale;
      rounded(weight).store(&weights_[(index * kPanelWidth) + n]);
      slope.store(&slopes_[(index * kPanelWidth) + n]);
      slope.store(score_rows_ + (row * pitch_) + key + n);
    }
  }

  /// For the queries from `first` on, of which `count` see the panel at `key`.
  void run_panel(int64_t key, int64_t first, int64_t count) {
    const int64_t width = width_at(key);
    for (const auto& [side, result] : {std::pair(&keys_, &scores_), {&values_, &products_}}) {
      multiply_rows(row_of(side->partner, head_, first_ + first), side->partner.row_stride, count,
                    {.length = side->depth,
                     .panel = side->panels + (key * side->depth),
                     .width = width,
                     .partial = result->data()});
    }
    for (int64_t r = 0; r < count; ++r)
      with_mask(first + r, [&](auto mask) { differentiate(first + r, r, key, mask); });
    for (const auto& [side, factor] : {std::pair(&keys_, &slopes_), {&values_, &weights_}}) {
      multiply_rows(side->columns + first, kBlockRows, side->depth,
                    {.length = count,
                     .panel = factor->data(),
                     .width = width,
                     .partial = side->sums + (key * side->depth),
                     .has_partial = true});
    }
  }

  void store_query_gradients(int64_t count) {
    std::array<const float*, kTileRows> rows;
    for (int64_t row = 0, height = 0; row < count; row += height) {
      height = tile_height(count - row);
      const Range keys = hull(std::span(visible_).subspan(row, height));
      for (int64_t r = 0; r < height; ++r) rows[r] = score_rows_ + ((row + r) * pitch_);
      for (int64_t n = 0; n < task_.depth; n += kPanelWidth) {
        const OutputTile to(row_of(gradients_.query, head_, first_ + row) + n,
                            gradients_.query.row_stride);
        multiply(Tile{.rows = rows.data(),
                      .start = keys.begin,
                      .length = keys.end - keys.begin,
                      .panel = keys_by_rows_ + (n * task_.keys) + (keys.begin * kPanelWidth),
                      .width = std::min(kPanelWidth, task_.depth - n),
                      .prefetch = {bytes(keys_by_rows_)},
                      .partial = scores_.data(),
                      .output = &to},
                 height);
      }
    }
  }

  void run_block(int64_t count) {
    const bool skips = may_skip(count);
    for (int64_t r = 0; r < count; ++r) {
      visible_[r] = visible_keys(r, skips);
      logsumexps_[r] = *row_of(task_.logsumexp.value_or(Attention::Heads{}), head_, first_ + r);
      shifts_[r] = output_times_gradient(r);
    }
    for (const Side* side : {&keys_, &values_}) {
      transpose(row_of(side->partner, head_, first_), side->partner.row_stride, count, side->depth,
                side->columns, kBlockRows);
    }
    const Range keys = hull(std::span(visible_).first(count));
    for (int64_t key = keys.begin - (keys.begin % kPanelWidth); key < keys.end;
         key += kPanelWidth) {
      const auto passes_over = [&](int64_t r) {
        if (visible_[r].begin < key + kPanelWidth && key < visible_[r].end) return false;
        std::fill_n(score_rows_ + (r * pitch_) + key, kPanelWidth, 0.F);
        return true;
      };
      int64_t first = 0;
      int64_t end = count;
      while (first < end && passes_over(first)) ++first;
      while (first < end && passes_over(end - 1)) --end;
      if (first < end) run_panel(key, first, end - first);
    }
    store_query_gradients(count);
  }

  const AttentionBackward& gradients_;
  int64_t padded_keys_;
  int64_t pitch_;
  Side keys_{task_.key, task_.query, task_.depth};
  Side values_{task_.value, gradients_.output, task_.value_depth};
  float* keys_by_rows_;
  float* score_rows_;  ///< S, for all keys.
  // For each query of the block.
  std::array<Range, kBlockRows> visible_;
  std::array<float, kBlockRows> logsumexps_;
  std::array<float, kBlockRows> shifts_;
  // For one panel of keys.
  alignas(kCacheLine) Panel scores_;
  alignas(kCacheLine) Panel products_;
  alignas(kCacheLine) Panel weights_;
  alignas(kCacheLine) Panel slopes_;
};

inline void run_attention_backward(const AttentionBackward& task, Buffers buffers) {
  const Attention& forward = task.forward;
  const int64_t work = forward.group * forward.queries * forward.keys;
  in_parallel(
      forward.batches * forward.heads / forward.group,
      (work * (forward.depth + forward.value_depth + 8) / kLanes<float>)+1,
      [&](int64_t begin, int64_t end) { AttentionBackwardKernel(task, buffers).run(begin, end); });
}

}  // namespace fxx::kernels::CPU_CAPABILITY
