// What can be told about a function from its code. It is worked out once for each.
#pragma once

#include <vector>

#include "fxx/python/convert/authors.h"

namespace fxx {

struct CodeFacts {
  static const CodeFacts& of(py::handle code);
  bool is_users() const { return author == Author::User; }

  Author author;

  // The rest is known only for the user's code.
  std::vector<py::handle> globals;
  std::vector<py::handle> stored_globals;
  std::vector<py::handle> attributes;
  std::vector<py::handle> stored_attributes;
  bool stores_cells = false;
  bool names_source = false;   ///< Of random numbers or times.
  bool asks_identity = false;  ///< With `is` between two variables.
  bool asks_type = false;      ///< It names `type`, and a type of numbers or `__name__`.
  bool asks_class = false;     ///< It names `Parameter`, or both `type` and `Tensor`.
};

/// Whether the running function is the user's, or at most `depth` of PyTorch's calls away from one.
/// Those of Python's own library do not count.
bool is_called_by_user(int depth = 0);

}  // namespace fxx
