// A graph as Python source, in torch.fx's form. Whatever came from a user is quoted.
#pragma once

#include "fxx/python/codegen/variables.h"

namespace fxx {

struct Source {
  std::vector<std::string> parameters;  ///< With annotations and defaults.
  /// Lines that give parameters their nodes' names, and then one for each call or attribute.
  std::vector<std::string> body;
  std::string result = "None";
  std::string return_annotation;
};

/// `globals` is a `fxx._names.Globals`, which spells functions, types and rare constants.
/// `describe` may be None, or give for each node a comment to precede it and an annotation.
Source write_source(const Variables& variables, const std::string& root, py::handle globals,
                    py::handle describe);

}  // namespace fxx
