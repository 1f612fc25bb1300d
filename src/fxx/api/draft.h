#pragma once

#include <cstdio>
#include <filesystem>
#include <string_view>

namespace fxx {

/// A file that takes the place of another only once it is whole. Failures throw `Error`.
class Draft {
 public:
  explicit Draft(std::filesystem::path path);
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  /// Leaves no trace unless it was committed.
  ~Draft();

  void write(std::string_view data);
  /// A full disk may show only here. So close all drafts before committing any.
  void close();
  void commit();

 private:
  [[noreturn]] void fail(std::error_code cause) const;

  std::filesystem::path path_;
  std::filesystem::path target_;
  std::filesystem::path temporary_;  ///< Empty for a pipe or a device, which is written directly.
  std::FILE* file_ = nullptr;
};

}  // namespace fxx
