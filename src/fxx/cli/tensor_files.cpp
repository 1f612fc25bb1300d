#include "fxx/cli/tensor_files.h"

#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <cstring>

namespace fxx::cli {
namespace {

constexpr auto kDtypes = std::to_array<Dtype>({
    {c10::kBool, "b1", "BOOL"},
    {c10::kByte, "u1", "U8"},
    {c10::kUInt16, "u2", "U16"},
    {c10::kUInt32, "u4", "U32"},
    {c10::kUInt64, "u8", "U64"},
    {c10::kChar, "i1", "I8"},
    {c10::kShort, "i2", "I16"},
    {c10::kInt, "i4", "I32"},
    {c10::kLong, "i8", "I64"},
    {c10::kFloat8_e4m3fn, "", "F8_E4M3"},
    {c10::kFloat8_e5m2, "", "F8_E5M2"},
    {c10::kBFloat16, "", "BF16"},
    {c10::kHalf, "f2", "F16"},
    {c10::kFloat, "f4", "F32"},
    {c10::kDouble, "f8", "F64"},
    {c10::kComplexFloat, "c8", "C64"},
    {c10::kComplexDouble, "c16", ""},
});

}  // namespace

const Dtype* find_dtype(std::string_view Dtype::* column, std::string_view value) {
  const auto* found = std::ranges::find(kDtypes, value, column);
  return found != kDtypes.end() && !value.empty() ? found : nullptr;
}

std::string_view spell_dtype(std::string_view Dtype::* column, c10::ScalarType type) {
  const auto* found = std::ranges::find(kDtypes, type, &Dtype::type);
  return found != kDtypes.end() ? found->*column : "";
}

InputFile::InputFile(std::filesystem::path path) : path_(std::move(path)) {
  std::error_code error;
  const bool is_regular = std::filesystem::is_regular_file(path_, error);
  if (is_regular) size_ = std::filesystem::file_size(path_, error);
  if (error) fail(error.message());
  if (!is_regular) fail("it is not a regular file");
  stream_.open(path_, std::ios::binary);
  if (!stream_) fail(std::generic_category().message(errno));
}

void InputFile::require(uint64_t offset, uint64_t count) const {
  if (offset > size_ || count > size_ - offset)
    fail("it is truncated: it has ", size_, " bytes, and needs ", count, " from byte ", offset);
}

void InputFile::read(uint64_t offset, uint64_t count, void* into) {
  stream_.seekg(static_cast<std::streamoff>(offset));
  if (!stream_.read(static_cast<char*>(into), static_cast<std::streamsize>(count)))
    fail("it changed or failed while it was read");
}

std::string InputFile::text(uint64_t offset, uint64_t count) {
  constexpr uint64_t kMaxHeader = 100'000'000;
  if (count > kMaxHeader) fail("its header claims ", count, " bytes, which is too large");
  require(offset, count);
  std::string text(count, '\0');
  read(offset, count, text.data());
  return text;
}

uint64_t InputFile::integer(uint64_t offset, uint64_t count) {
  uint64_t value = 0;
  std::memcpy(&value, text(offset, count).data(), count);
  return value;
}

at::Tensor InputFile::tensor(c10::ScalarType dtype, std::span<const int64_t> sizes, uint64_t begin,
                             uint64_t end) {
  constexpr size_t kMaxRank = 64;
  if (sizes.size() > kMaxRank) fail("a tensor has ", sizes.size(), " dimensions");
  const c10::IntArrayRef shape(sizes.data(), sizes.size());
  // Even an empty tensor has strides, which must not overflow.
  auto bytes = static_cast<int64_t>(c10::elementSize(dtype));
  for (const int64_t size : sizes) {
    if (size < 0 || c10::mul_overflows(bytes, std::max<int64_t>(size, 1), &bytes))
      fail("no tensor can have the shape ", shape);
  }
  const uint64_t count = std::ranges::count(sizes, 0) > 0 ? 0 : bytes;
  require(begin, count);
  if (end != begin + count)
    fail("a tensor of shape ", shape, " takes ", count, " bytes, but lies between ", begin, " and ",
         end);
  at::Tensor tensor = at::empty(shape, dtype);
  read(begin, count, tensor.mutable_data_ptr());
  // Kernels rely on a truth value being 0 or 1.
  return dtype == c10::kBool ? tensor.view(c10::kByte).ne(0) : tensor;
}

NamedTensors read_tensors(const std::filesystem::path& path) {
  constexpr size_t kBrace = 8;  // Where the header of a safetensors file begins.
  InputFile file(path);
  const std::string start = file.text(0, std::min<uint64_t>(file.size(), kBrace + 1));
  if (start.starts_with(kNpyMagic)) return {{"", read_npy(file)}};
  if (start.size() > kBrace && start[kBrace] == '{') return read_safetensors(file);
  if (start.empty()) file.fail("it is empty");
  if (start.starts_with("PK"))
    file.fail("it is a zip file, as .npz and .pt are. Save the tensors as .npy or safetensors");
  file.fail("it is neither a .npy nor a safetensors file");
}

void write_elements(const at::Tensor& tensor, AtomicFile& output) {
  const at::Tensor plain = tensor.to_dense().resolve_conj().resolve_neg().cpu().contiguous();
  output.write({static_cast<const char*>(plain.const_data_ptr()), plain.nbytes()});
}

void write_integer(uint64_t value, size_t count, AtomicFile& output) {
  output.write({reinterpret_cast<const char*>(&value), count});
}

}  // namespace fxx::cli
