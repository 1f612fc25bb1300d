#pragma once

#include <c10/util/StringUtil.h>

#include <stdexcept>

namespace fxx::archive {

/// The file is not one that can be read. The message gives the cause.
class Error : public std::runtime_error {
 public:
  template <class... Parts>
  explicit Error(const Parts&... parts) : std::runtime_error(c10::str(parts...)) {}
};

}  // namespace fxx::archive
