// Recognizes statements that only keep a log, or figures on `self`, such as
//
//   if elapsed > self.slowest:
//       logger.info("slow call: %s", elapsed)
//       self.slowest = elapsed
//
// What such a statement reads and decides can affect a result only through the attributes that it
// changes. This holds for the arms that do not run as well, which only the bytecode shows.
#pragma once

#include <optional>
#include <vector>

#include "fxx/python/cpython/bytecode.h"

namespace fxx {

/// The names belong to the code.
struct Bookkeeping {
  std::vector<py::handle> changed;  ///< The last attribute of each target, as `b` in `self.a.b`.
  std::vector<py::handle> roots;    ///< The first.
};

/// For the statement that holds `instruction`, with all of its arms.
std::optional<Bookkeeping> find_bookkeeping(const Bytecode& code, const Instruction& instruction);

}  // namespace fxx
