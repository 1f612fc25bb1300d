// Weights of 16 or 8 bits, made ready for a kernel one panel at a time. Only the narrow numbers
// come from memory, and the panel stays in the cache.
#pragma once

#include "fxx/targets/cpu/vector/few_rows.h"

namespace fxx::kernels::CPU_CAPABILITY {

inline void read_numbers(const Quantization::Numbers& numbers, Buffers buffers, int64_t first,
                         int64_t count, float* to) {
  with_weight_type(numbers.dtype, [&]<class T>(T*) {
    const T* from = numbers.place.in<T>(buffers) + first;
    int64_t i = 0;
    for (; i + kLanes<float> <= count; i += kLanes<float>) {
      fetch(from + i + count);  // Those of the next panel.
      widened(from + i).store(to + i);
    }
    if (i < count) widened(from + i, count - i).store(to + i, count - i);
  });
}

/// The columns of a weight from `column` on, as many as a panel has.
class NarrowPanel {
 public:
  NarrowPanel(const Gemm& task, Buffers buffers, int64_t column)
      : task_(task),
        buffers_(buffers),
        strides_(task.filter.strides.value_or(Filter::Strides{})),
        column_(column),
        width_(std::min(kPanelWidth, task.filter.columns - column)),
        depth_(task.filter.channels),
        groups_(task.quantization ? depth_ / task.quantization->group : 0) {}

  /// Those of what `as_floats` gives.
  static Filter::Strides wide_strides(const Filter& filter) {
    return filter.strides.value_or(Filter::Strides{}).channel == 1
               ? Filter::Strides{filter.channels, 1}
               : Filter::Strides{1, kPanelWidth};
  }

  const float* as_floats() {
    float* wide = prepare(kPanelWidth * depth_);
    if (strides_.channel == 1) {
      for (int64_t n = 0; n < width_; ++n) widen_column(n, wide + (n * depth_));
      return wide;
    }
    with_weight_type(task_.filter.dtype, [&]<class T>(T*) {
      const T* row = task_.weight.place.in<T>(buffers_) + column_;
      for (int64_t k = 0; k < depth_; ++k, row += strides_.channel) {
        for (int64_t n = 0; n < width_; n += kLanes<float>)
          widened(row + n, width_ - n).store(wide + (k * kPanelWidth) + n);
      }
    });
    return wide;
  }

  /// For a kernel that reads the codes themselves.
  GroupScales group_scales() {
    using V = Vec<float>;
    prepare(0);
    for (int64_t i = 0; i < kPanelWidth * groups_; i += V::size())
      (V::loadu(zeros_ + i) * V::loadu(scales_ + i)).neg().store(zeros_ + i);
    return {depth_ / groups_, scales_, zeros_};
  }

  /// For dense channels. Two numbers of bfloat16 move as one float, so this packs them in pairs.
  void pack_pairs(float* pairs) {
    const auto pack = [&](const void* columns, int64_t stride) {
      pack_block(static_cast<const float*>(columns), {stride / 2, 1}, depth_ / 2, 1, width_, pairs);
    };
    if (task_.filter.dtype == c10::kBFloat16 && strides_.column % 2 == 0) {
      return pack(task_.weight.place.in<c10::BFloat16>(buffers_) + (column_ * strides_.column),
                  strides_.column);
    }
    float* wide = prepare(depth_ + (kPanelWidth * depth_ / 2));
    auto* rounded = reinterpret_cast<c10::BFloat16*>(wide + depth_);
    for (int64_t n = 0; n < width_; ++n) {
      widen_column(n, wide);
      at::vec::convert(wide, rounded + (n * depth_), depth_);
    }
    pack(rounded, depth_);
  }

 private:
  /// Reads the scales and zeros, and gives room for `count` floats.
  float* prepare(int64_t count) {
    const int64_t whole = kPanelWidth * groups_;
    auto* room = static_cast<float*>(
        scratch((count + (2 * whole) + kLanes<float>)*sizeof(float), Scratch::Weights));
    scales_ = room + count + kLanes<float>;
    zeros_ = scales_ + whole;
    const auto read = [&](const std::optional<Quantization::Numbers>& numbers, float* to) {
      const int64_t given = numbers ? width_ * groups_ : 0;
      if (numbers) read_numbers(*numbers, buffers_, column_ * groups_, given, to);
      std::fill(to + given, to + whole, 0.F);
    };
    if (const std::optional<Quantization>& codes = task_.quantization) {
      read(codes->scale, scales_);
      read(codes->zero, zeros_);
    }
    return room;
  }

  void widen_column(int64_t n, float* to) const {
    using V = Vec<float>;
    with_weight_type(task_.filter.dtype, [&]<class T>(T*) {
      const T* from = task_.weight.place.in<T>(buffers_) + ((column_ + n) * strides_.column);
      const auto each_vector = [&](int64_t count, const auto& f) {
        int64_t k = 0;
        for (; k + V::size() <= count; k += V::size()) {
          fetch(bytes(from + k) + kBytesAhead);
          f(widened(from + k)).store(to + k);
        }
        if (k < count) f(widened(from + k, count - k)).store(to + k, count - k);
        from += count;
        to += count;
      };
      if (groups_ == 0) return each_vector(depth_, std::identity());
      for (int64_t g = n * groups_, size = depth_ / groups_; g < (n + 1) * groups_; ++g)
        each_vector(
            size, [zero = V(zeros_[g]), scale = V(scales_[g])](V x) { return (x - zero) * scale; });
    });
  }

  const Gemm& task_;
  Buffers buffers_;
  Filter::Strides strides_;
  int64_t column_;
  int64_t width_;
  int64_t depth_;
  int64_t groups_;
  float* scales_ = nullptr;
  float* zeros_ = nullptr;
};

}  // namespace fxx::kernels::CPU_CAPABILITY
