#include "fxx/api/draft.h"

#include <cerrno>
#include <random>
#include <utility>

#include "fxx/fxx.h"

namespace fxx {
namespace {

namespace fs = std::filesystem;

std::error_code last_error() { return {errno, std::generic_category()}; }

}  // namespace

Draft::Draft(fs::path path) : path_(std::move(path)) {
  std::error_code error;
  const fs::file_status status = fs::status(path_, error);
  if (fs::exists(status) && !fs::is_regular_file(status)) {
    file_ = std::fopen(path_.c_str(), "wbe");
  } else {
    target_ = fs::weakly_canonical(path_, error);
    if (error) fail(error);
    std::random_device random;
    temporary_ = target_.parent_path() / c10::str('.', random(), random(), ".tmp");
    file_ = std::fopen(temporary_.c_str(), "wbxe");
  }
  if (file_ == nullptr) fail(last_error());
  if (fs::is_regular_file(status)) fs::permissions(temporary_, status.permissions(), error);
}

Draft::~Draft() {
  if (file_ != nullptr) std::fclose(file_);
  std::error_code ignored;
  if (!temporary_.empty()) fs::remove(temporary_, ignored);
}

void Draft::write(std::string_view data) {
  if (!data.empty() && std::fwrite(data.data(), data.size(), 1, file_) != 1) fail(last_error());
}

void Draft::close() {
  if (file_ != nullptr && std::fclose(std::exchange(file_, nullptr)) != 0) fail(last_error());
}

void Draft::commit() {
  close();
  std::error_code error;
  if (!temporary_.empty()) fs::rename(temporary_, target_, error);
  if (error) fail(error);
  temporary_.clear();
}

void Draft::fail(std::error_code cause) const {
  throw Error(Error::Kind::File, "cannot write '", path_.string(), "': ", cause.message());
}

}  // namespace fxx
