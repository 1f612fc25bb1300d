#pragma once

#include <filesystem>
#include <string_view>

namespace fxx::archive {

/// A file that takes the place of another only once it is whole. Until then it has no name, so that
/// nobody can read it and a killed process leaves nothing behind. A pipe or a device is written
/// directly. Failures throw `std::filesystem::filesystem_error`.
class AtomicFile {
 public:
  /// The file is made in `folder`, if the one of `path` does not exist yet.
  explicit AtomicFile(std::filesystem::path path, const std::filesystem::path& folder = {});
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  int descriptor() const { return descriptor_; }
  void write(std::string_view data);
  /// A full disk may show only here. So flush all files before committing any.
  void flush();
  void commit();

 private:
  void check(bool succeeded) const;

  std::filesystem::path path_;
  std::filesystem::path target_;     ///< After any symbolic links. Empty for a pipe or a device.
  std::filesystem::path temporary_;  ///< Its name, if it has one yet.
  int descriptor_ = -1;
};

}  // namespace fxx::archive
