// Reads a zip file, whichever tool wrote it. libtorch's reader verifies no checksums, and wants
// every entry in the folder of the first.
#pragma once

#include <map>
#include <string>

#include "fxx/archive/source.h"

namespace fxx::archive {

class Zip {
 public:
  struct Entry {
    uint64_t offset;  ///< Of its data.
    uint64_t stored_size;
    uint64_t size;
    uint64_t checksum;
    uint64_t method;
    bool is_encrypted;
  };
  using Entries = std::map<std::string, Entry>;

  /// Reads the directory.
  explicit Zip(const Source& source);

  /// The files, by their path.
  const Entries& entries() const { return entries_; }
  const Entry& entry(const std::string& name) const;
  /// Makes the outermost folder that has a file of this name the root, and forgets all outside it.
  /// False if there is none.
  bool enter_folder_of(std::string_view name);

  std::string text(const std::string& name);
  /// The memory of tensors that take `needed` bytes of it. Mapped memory is not verified, since
  /// that would read it all.
  c10::Storage storage(const std::string& name, uint64_t needed);

 private:
  const Entry& admit(const std::string& name, uint64_t needed);
  void extract(const std::string& name, std::span<char> into) const;

  const Source& source_;
  Entries entries_;
  uint64_t allowance_;  ///< How many more bytes may be unpacked that no tensor accounts for.
};

}  // namespace fxx::archive
