#include "fxx/record/data_dims.h"

#include <algorithm>

namespace fxx {

void DataDimsGuess::add_tensor(c10::IntArrayRef sizes, DataDims decided) {
  for (size_t d = 0; d < std::min(sizes.size(), decided.size()); ++d) {
    if (decided[d]) {
      decided_.push_back({sizes[d], d});
    } else {
      others_.push_back(sizes[d]);
    }
  }
}

void DataDimsGuess::add_size(int64_t size, bool is_decided) {
  if (is_decided) {
    decided_.push_back({size, 0});
  } else {
    others_.push_back(size);
  }
}

DataDims DataDimsGuess::of_result(c10::IntArrayRef sizes) const {
  DataDims dims;
  for (const auto [size, dim] : decided_) {
    DataDims equal;
    for (size_t d = 0; d < std::min(sizes.size(), dims.size()); ++d) equal[d] = sizes[d] == size;
    if (equal[dim]) {
      dims.set(dim);
    } else {
      // If it has not moved, it has become part of a new size.
      dims |= equal.any() ? equal : unexplained(sizes);
    }
  }
  return dims;
}

DataDims DataDimsGuess::unexplained(c10::IntArrayRef sizes) const {
  DataDims dims;
  for (size_t d = 0; d < std::min(sizes.size(), dims.size()); ++d)
    dims[d] = std::ranges::count(others_, sizes[d]) == 0;
  return dims;
}

}  // namespace fxx
