#include "fxx/archive/source.h"

#include <ATen/MapAllocator.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>

namespace fxx::archive {
namespace {

void check_errno(bool succeeded) {
  if (!succeeded) throw Error(std::generic_category().message(errno));
}

}  // namespace

Source Source::file(const std::filesystem::path& path, bool map) {
  struct stat status{};
  check_errno(stat(path.c_str(), &status) == 0);
  if (!S_ISREG(status.st_mode)) throw Error("it is not a regular file");
  std::FILE* opened = std::fopen(path.c_str(), "rbe");
  check_errno(opened != nullptr);
  const std::shared_ptr<std::FILE> file(opened, std::fclose);
  // Another process may have replaced the path in the meantime.
  check_errno(fstat(fileno(opened), &status) == 0);

  Source source{.size = static_cast<uint64_t>(status.st_size)};
  source.read_some = [file](uint64_t offset, std::span<char> into) {
    const ssize_t count =
        pread(fileno(file.get()), into.data(), into.size(), static_cast<off_t>(offset));
    check_errno(count >= 0);
    return static_cast<size_t>(count);
  };
  if (map && source.size > 0) {
    source.mapping = {
        c10::Storage::use_byte_size_t(), source.size,
        at::MapAllocator::makeDataPtr(path.native(), /*flags=*/0, source.size, nullptr)};
  }
  return source;
}

Source Source::memory(std::string_view data) {
  return {data.size(), [data](uint64_t offset, std::span<char> into) {
            return data.copy(into.data(), into.size(), offset);
          }};
}

void Source::read(uint64_t offset, std::span<char> into) const {
  if (offset > size || into.size() > size - offset) throw Error("it is truncated or damaged");
  while (!into.empty()) {
    const size_t count = read_some(offset, into);
    if (count == 0) throw Error("it was truncated while it was read");
    offset += count;
    into = into.subspan(count);
  }
}

}  // namespace fxx::archive
