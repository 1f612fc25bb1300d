// Where the supported versions of torch differ.
#pragma once

#include <exception>
#include <string_view>

namespace fxx {

/// Whether a kernel has failed since it asked a symbolic tensor for plain sizes. Up to 2.13 it
/// turns to Python for those, and then fails in one of several other ways.
inline bool wanted_plain_sizes(const std::exception& error) {
  const std::string_view text = error.what();
  return text.find("with symbolic sizes") != std::string_view::npos ||
         text.find("cannot access PyObject") != std::string_view::npos ||
         text.find("Cannot access Python interpreter") != std::string_view::npos ||
         text.find("dispatch_on_subclass") != std::string_view::npos;
}

}  // namespace fxx
