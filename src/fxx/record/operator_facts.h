// What a recording on real tensors must know about an operator, beyond one run of it.
#pragma once

#include <c10/util/SmallVector.h>

#include <optional>

#include "fxx/ops/traits.h"

namespace fxx {

struct OperatorFacts {
  explicit OperatorFacts(const Operator& of);

  /// Whether the sizes of its results depend on the values of these arguments.
  bool is_sized_by_data(c10::ArrayRef<c10::IValue> arguments) const;
  /// Whether a number at this position has a say in the sizes of its results.
  bool is_sized_by(size_t position) const;
  /// Those among the arguments whose sizes have a say in them.
  c10::ArrayRef<c10::IValue> sizing_arguments(c10::ArrayRef<c10::IValue> arguments) const;
  /// Whether sizes or strides decide if its result shares the memory of its first argument.
  bool may_copy(c10::ArrayRef<c10::IValue> arguments) const;
  /// Whether it may fail on other arguments with the same sizes, strides and dtypes.
  bool may_fail(c10::ArrayRef<c10::IValue> arguments) const;
  /// The positions of the arguments that it writes to.
  Positions written(c10::ArrayRef<c10::IValue> arguments) const;

  const Operator* op;
  bool is_aten;
  bool is_ignored;      ///< It computes nothing, as the profiler's do.
  bool is_literal;      ///< It announces a tensor that was made from Python's numbers.
  bool reads_data;      ///< It gives Python something other than tensors, which the data decides.
  bool is_query;        ///< Likewise, but sizes and dtypes decide.
  bool ignores_sizes;   ///< It is a query that dtypes alone decide.
  bool counts_by_size;  ///< The number of its results follows the sizes of its arguments.
  bool ranks_by_size;   ///< Their number of dimensions does.
  bool is_random;       ///< It may draw from a generator.
  bool is_unset;        ///< Its result holds whatever the memory held.
  bool communicates;    ///< With other processes.
  bool changes_shape;   ///< Of its first argument.

 private:
  bool sized_by_data_;
  bool indexes_;
  bool may_write_;
  bool infallible_;
};

}  // namespace fxx
