// Reductions of one row.
#pragma once

#include <ATen/cpu/vec/functional.h>

#include <cmath>
#include <limits>
#include <span>

#include "fxx/targets/cpu/vector/basics.h"

namespace fxx::kernels::CPU_CAPABILITY {

// Four totals take turns, and a long row goes by halves. That keeps the error of a sum small.
constexpr int kTotals = 4;
template <class T>
constexpr int64_t kRound = kTotals * kLanes<T>;

/// The length of `row` is a multiple of `kRound`.
template <class T, class Term, class Combine>
Vec<T> reduce_rounds(std::span<const T> row, Term term, Combine combine) {
  const int64_t count = std::ssize(row);
  if (count > 16 * kRound<T>) [[unlikely]] {
    const int64_t half = round_up(count / 2, kRound<T>);
    return combine(reduce_rounds(row.first(half), term, combine),
                   reduce_rounds(row.subspan(half), term, combine));
  }
  const auto at = [&](int64_t i)
                      C10_ALWAYS_INLINE_ATTRIBUTE { return term(Vec<T>::loadu(&row[i])); };
  auto totals = array_of<kTotals>([&](int t) { return at(t * kLanes<T>); });
  for (int64_t i = kRound<T>; i < count; i += kRound<T>) {
    unrolled<kTotals>([&](auto t) C10_ALWAYS_INLINE_ATTRIBUTE {
      totals[t] = combine(totals[t], at(i + (t * kLanes<T>)));
    });
  }
  return combine(combine(totals[0], totals[1]), combine(totals[2], totals[3]));
}

template <class T, class Term, class Combine>
C10_ALWAYS_INLINE T reduce_row(std::span<const T> row, T identity, Term term, Combine combine) {
  using V = Vec<T>;
  const int64_t count = std::ssize(row);
  int64_t i = count > 2 * kRound<T> ? count - (count % kRound<T>) : 0;
  V total = i > 0 ? reduce_rounds(row.first(i), term, combine) : V(identity);
  for (; i + kLanes<T> <= count; i += kLanes<T>) total = combine(total, term(V::loadu(&row[i])));
  if (i < count)
    total = combine(total, V::set(V(identity), term(V::loadu(&row[i], count - i)), count - i));
  return at::vec::vec_reduce_all<T>(combine, total);
}

template <class T>
T row_sum(std::span<const T> row) {
  return reduce_row(row, T{0}, std::identity(), std::plus<>());
}

template <class T>
T row_max(std::span<const T> row) {
  return reduce_row(row, -std::numeric_limits<T>::infinity(), std::identity(),
                    [](Vec<T> a, Vec<T> b) { return at::vec::maximum(a, b); });
}

/// A second pass adds the mean of what the first has left. So equal numbers have their own value as
/// their mean, where a normalization would magnify the least rounding.
template <class T>
T row_mean(std::span<const T> row) {
  const T fraction = 1 / static_cast<T>(row.size());
  const auto share = [scale = Vec<T>(fraction)](Vec<T> x) { return x * scale; };
  const T rough = reduce_row(row, T{0}, share, std::plus<>());
  const auto deviation = [center = Vec<T>(rough)](Vec<T> x) { return x - center; };
  const T rest = reduce_row(row, T{0}, deviation, std::plus<>()) * fraction;
  // Any more than this is no rounding of the first pass: the numbers differ widely, or are not
  // finite.
  using Limits = std::numeric_limits<T>;
  return std::abs(rest) <= (32 * Limits::epsilon() * std::abs(rough)) + Limits::min() ? rough + rest
                                                                                      : rough;
}

}  // namespace fxx::kernels::CPU_CAPABILITY
