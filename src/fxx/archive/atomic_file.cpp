#include "fxx/archive/atomic_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <utility>

namespace fxx::archive {
namespace {

namespace fs = std::filesystem;

/// The only way to give a name to a file that has none.
constexpr const char* kDescriptors = "/proc/self/fd/";

fs::path unused_name(const fs::path& folder) {
  std::random_device random;
  return folder / ("." + std::to_string(random()) + std::to_string(random()) + ".tmp");
}

/// A link may lead to a file that does not exist yet.
fs::path behind_links(fs::path path) {
  while (fs::is_symlink(path)) path = path.parent_path() / fs::read_symlink(path);
  return path;
}

/// What the old file's group could do is not granted to another group.
void take_permissions(int descriptor, const struct stat& old) {
  const bool same_group = fchown(descriptor, old.st_uid, old.st_gid) == 0 ||
                          fchown(descriptor, static_cast<uid_t>(-1), old.st_gid) == 0;
  fchmod(descriptor, old.st_mode & (S_IRWXU | S_IRWXO | (same_group ? S_IRWXG : 0)));
}

}  // namespace

AtomicFile::AtomicFile(fs::path path, const fs::path& folder) : path_(std::move(path)) {
  struct stat old{};
  const bool exists = stat(path_.c_str(), &old) == 0;
  check(exists || (errno == ENOENT && path_.has_filename()));
  if (exists && !S_ISREG(old.st_mode)) {
    descriptor_ = open(path_.c_str(), O_WRONLY | O_CLOEXEC);
    check(descriptor_ >= 0);
    return;
  }
  target_ = behind_links(fs::absolute(path_));
  const fs::path place = folder.empty() ? target_.parent_path() : folder;
  const mode_t mode = exists ? old.st_mode & S_IRWXU : 0666;
  if (access(kDescriptors, X_OK) == 0)
    descriptor_ = open(place.c_str(), O_WRONLY | O_CLOEXEC | O_TMPFILE, mode);
  if (descriptor_ < 0) {  // Some file systems, such as NFS, have no files without a name.
    temporary_ = unused_name(place);
    descriptor_ = open(temporary_.c_str(), O_WRONLY | O_CLOEXEC | O_CREAT | O_EXCL, mode);
  }
  check(descriptor_ >= 0);
  if (exists) take_permissions(descriptor_, old);
}

AtomicFile::~AtomicFile() {
  close(descriptor_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void AtomicFile::write(std::string_view data) {
  while (!data.empty()) {
    const ssize_t count = ::write(descriptor_, data.data(), data.size());
    check(count >= 0 || errno == EINTR);
    if (count > 0) data.remove_prefix(count);
  }
}

// The last descriptor must stay open, or a file without a name would be gone.
void AtomicFile::flush() { check(close(fcntl(descriptor_, F_DUPFD_CLOEXEC, 0)) == 0); }

void AtomicFile::commit() {
  flush();
  if (target_.empty()) return;
  if (temporary_.empty()) {
    const std::string self = kDescriptors + std::to_string(descriptor_);
    const auto link_as = [&](const fs::path& name) {
      return linkat(AT_FDCWD, self.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0;
    };
    if (link_as(target_)) return;
    // A link replaces nothing.
    temporary_ = unused_name(target_.parent_path());
    check(link_as(temporary_));
  }
  check(rename(temporary_.c_str(), target_.c_str()) == 0);
  temporary_.clear();
}

void AtomicFile::check(bool succeeded) const {
  if (succeeded) return;
  const std::error_code cause(errno, std::generic_category());
  throw fs::filesystem_error("cannot write", path_, cause);
}

}  // namespace fxx::archive
