#pragma once

#include <c10/core/Storage.h>
#include <c10/util/StringUtil.h>

#include <filesystem>
#include <functional>
#include <span>
#include <stdexcept>
#include <string_view>

namespace fxx::archive {

/// The file is not one that can be read. The message gives the cause.
class Error : public std::runtime_error {
 public:
  template <class... Parts>
  explicit Error(const Parts&... parts) : std::runtime_error(c10::str(parts...)) {}
};

/// The bytes of an archive, wherever they are.
struct Source {
  static Source file(const std::filesystem::path& path, bool map);
  /// `data` must outlive it.
  static Source memory(std::string_view data);

  /// Throws unless it can fill all of `into`.
  void read(uint64_t offset, std::span<char> into) const;

  uint64_t size = 0;
  /// Gives the number of bytes that it has read, which may be fewer. Zero is the end.
  std::function<size_t(uint64_t offset, std::span<char> into)> read_some;
  /// All of the file, if its tensors are to stay there. Writes do not leave this process.
  c10::Storage mapping;
};

}  // namespace fxx::archive
