// Sorts what a model changed in itself into what a program can repeat and what it cannot.
#pragma once

#include "fxx/python/model/snapshot.h"

namespace fxx {

struct StateChanges {
  /// One tensor took the place of another, as in `self.total = self.total + x`.
  struct Assignment {
    std::string path;
    py::object before;
    py::object after;
    bool everywhere;  ///< False if the model still holds `before`, or replaced it in two ways.
  };

  explicit StateChanges(Snapshot& snapshot);

  std::vector<Assignment> assignments;  ///< One for each replaced tensor.
  std::vector<std::string> dropped;  ///< The paths of counters, and of tensors that came or went.
  std::vector<std::string> noticeable;  ///< Those, and any others that a later call could read.
  size_t longest_sequence = 0;
};

}  // namespace fxx
