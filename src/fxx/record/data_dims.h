// Guesses which dimensions of a call's results the data decides, by following sizes from its
// arguments. In `x[mask] @ w` that is the first alone. Nothing may rely on a guess unchecked.
#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <bitset>

namespace fxx {

using DataDims = std::bitset<64>;

class DataDimsGuess {
 public:
  void add_tensor(c10::IntArrayRef sizes, DataDims decided);
  /// A size that is given as a number.
  void add_size(int64_t size, bool is_decided);

  DataDims of_result(c10::IntArrayRef sizes) const;
  /// For an operator that reads sizes from data itself, as indexing by a mask does.
  DataDims of_selection(c10::IntArrayRef sizes) const { return unexplained(sizes).set(0); }

 private:
  struct Decided {
    int64_t size;
    size_t dim;
  };

  DataDims unexplained(c10::IntArrayRef sizes) const;

  c10::SmallVector<Decided, 4> decided_;
  c10::SmallVector<int64_t, 16> others_;
};

}  // namespace fxx
