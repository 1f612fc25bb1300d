// NumPy's `.npy` format, and safetensors. A file may hold anything, so each size in it is checked
// against the length of the file before memory is set aside for it. Failures throw `Error`.
#pragma once

#include <fstream>
#include <span>

#include "fxx/archive/atomic_file.h"
#include "fxx/fxx.h"

namespace fxx::cli {

using archive::AtomicFile;

static_assert(std::endian::native == std::endian::little);

/// The tensor of a `.npy` file has no name. The contents tell the format, and the name does not.
NamedTensors read_tensors(const std::filesystem::path& path);

void write_npy(const std::string& name, const at::Tensor& tensor, AtomicFile& output);
void write_safetensors(NamedTensors tensors, AtomicFile& output);

// What the two formats share.

struct Dtype {
  c10::ScalarType type;
  std::string_view npy;  ///< Without the byte order. Empty if the format lacks it.
  std::string_view safetensors;
};
/// The row with `value` in `column`, or null.
const Dtype* find_dtype(std::string_view Dtype::* column, std::string_view value);
/// What a column says for a type. Empty if there is no such row.
std::string_view spell_dtype(std::string_view Dtype::* column, c10::ScalarType type);

class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);

  uint64_t size() const { return size_; }
  std::string text(uint64_t offset, uint64_t count);
  /// An unsigned one of `count` bytes.
  uint64_t integer(uint64_t offset, uint64_t count);
  /// A contiguous tensor that takes exactly the bytes from `begin` to `end`.
  at::Tensor tensor(c10::ScalarType dtype, std::span<const int64_t> sizes, uint64_t begin,
                    uint64_t end);

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    throw Error(Error::Kind::File, "cannot read '", path_.string(), "': ", parts...);
  }

 private:
  void require(uint64_t offset, uint64_t count) const;
  void read(uint64_t offset, uint64_t count, void* into);

  std::filesystem::path path_;
  std::ifstream stream_;
  uint64_t size_ = 0;
};

constexpr std::string_view kNpyMagic = "\x93NUMPY";
at::Tensor read_npy(InputFile& file);
NamedTensors read_safetensors(InputFile& file);

void write_elements(const at::Tensor& tensor, AtomicFile& output);
/// Little-endian, in `count` bytes.
void write_integer(uint64_t value, size_t count, AtomicFile& output);

}  // namespace fxx::cli
