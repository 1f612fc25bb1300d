// Means and deviations of groups of channels, in one pass. Sums in double of the distances from the
// first pixel stay accurate beside a large mean.
#pragma once

#include <cmath>
#include <numeric>

#include "fxx/targets/cpu/vector/basics.h"

namespace fxx::kernels::CPU_CAPABILITY {

/// For the groups from `first` to `end` of one image.
inline void find_moments(const Moments& task, Buffers buffers, int64_t image, int64_t first,
                         int64_t end) {
  const int64_t size = task.channels / task.groups;
  const int64_t count = (end - first) * size;
  const int64_t start = (image * task.channels) + (first * size);
  const float* pixel =
      task.input.in<float>(buffers) + (image * task.pixels * task.channels) + (first * size);
  auto* __restrict pivots = static_cast<double*>(scratch(3 * count * sizeof(double)));
  double* __restrict sums = pivots + count;
  double* __restrict squares = sums + count;
  for (int64_t c = 0; c < count; ++c) pivots[c] = pixel[c - (c % size)];
  std::fill_n(sums, count, 0.);
  std::fill_n(squares, count, 0.);
  for (int64_t p = 0; p < task.pixels; ++p, pixel += task.channels) {
    for (int64_t c = 0; c < count; ++c) {
      const double distance = pixel[c] - pivots[c];
      sums[c] += distance;
      squares[c] += distance * distance;
    }
  }
  const auto elements = static_cast<double>(task.pixels * size);
  for (int64_t c = 0; c < count; c += size) {
    const double mean = std::accumulate(sums + c, sums + c + size, 0.) / elements;
    const double variance =
        (std::accumulate(squares + c, squares + c + size, 0.) / elements) - (mean * mean);
    std::fill_n(task.mean.in<float>(buffers) + start + c, size, pivots[c] + mean);
    std::fill_n(task.scale.in<float>(buffers) + start + c, size,
                1 / std::sqrt(std::max(variance, 0.) + task.epsilon));
  }
}

inline void run_moments(const Moments& task, Buffers buffers) {
  const int64_t cycles = (task.pixels * task.channels / task.groups / 2) + 1;
  in_parallel(task.images * task.groups, cycles, [&](int64_t begin, int64_t end) {
    for (int64_t image = begin / task.groups; image * task.groups < end; ++image) {
      const int64_t before = image * task.groups;
      find_moments(task, buffers, image, std::max<int64_t>(begin - before, 0),
                   std::min(end - before, task.groups));
    }
  });
}

}  // namespace fxx::kernels::CPU_CAPABILITY
