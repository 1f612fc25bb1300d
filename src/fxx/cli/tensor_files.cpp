#include "fxx/cli/tensor_files.h"

#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstring>
#include <fstream>
#include <numeric>
#include <span>

namespace fxx::cli {
namespace {

static_assert(std::endian::native == std::endian::little);

struct Dtype {
  c10::ScalarType type;
  std::string_view npy;  ///< Without the byte order. Empty if the format lacks it.
  std::string_view safetensors;
};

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

/// The row with `value` in `column`, or null.
const Dtype* find_dtype(std::string_view Dtype::* column, std::string_view value) {
  const auto* found = std::ranges::find(kDtypes, value, column);
  return found != kDtypes.end() && !value.empty() ? found : nullptr;
}

/// What a column says for a type. Empty if there is no such row.
std::string_view spell_dtype(std::string_view Dtype::* column, c10::ScalarType type) {
  const auto* found = std::ranges::find(kDtypes, type, &Dtype::type);
  return found != kDtypes.end() ? found->*column : "";
}

class InputFile {
 public:
  explicit InputFile(std::filesystem::path path) : path_(std::move(path)) {
    std::error_code error;
    const bool is_regular = std::filesystem::is_regular_file(path_, error);
    if (is_regular) size_ = std::filesystem::file_size(path_, error);
    if (error) fail(error.message());
    if (!is_regular) fail("it is not a regular file");
    stream_.open(path_, std::ios::binary);
    if (!stream_) fail(std::generic_category().message(errno));
  }

  uint64_t size() const { return size_; }

  std::string text(uint64_t offset, uint64_t count) {
    constexpr uint64_t kMaxHeader = 100'000'000;
    if (count > kMaxHeader) fail("its header claims ", count, " bytes, which is too large");
    require(offset, count);
    std::string text(count, '\0');
    read(offset, count, text.data());
    return text;
  }

  /// An unsigned one of `count` bytes.
  uint64_t integer(uint64_t offset, uint64_t count) {
    uint64_t value = 0;
    std::memcpy(&value, text(offset, count).data(), count);
    return value;
  }

  /// A contiguous tensor that takes exactly the bytes from `begin` to `end`.
  at::Tensor tensor(c10::ScalarType dtype, std::span<const int64_t> sizes, uint64_t begin,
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
      fail("a tensor of shape ", shape, " takes ", count, " bytes, but lies between ", begin,
           " and ", end);
    at::Tensor tensor = at::empty(shape, dtype);
    read(begin, count, tensor.mutable_data_ptr());
    // Kernels rely on a truth value being 0 or 1.
    return dtype == c10::kBool ? tensor.view(c10::kByte).ne(0) : tensor;
  }

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    throw Error(Error::Kind::File, "cannot read '", path_.string(), "': ", parts...);
  }

 private:
  void require(uint64_t offset, uint64_t count) const {
    if (offset > size_ || count > size_ - offset)
      fail("it is truncated: it has ", size_, " bytes, and needs ", count, " from byte ", offset);
  }

  void read(uint64_t offset, uint64_t count, void* into) {
    stream_.seekg(static_cast<std::streamoff>(offset));
    if (!stream_.read(static_cast<char*>(into), static_cast<std::streamsize>(count)))
      fail("it changed or failed while it was read");
  }

  std::filesystem::path path_;
  std::ifstream stream_;
  uint64_t size_ = 0;
};

void write_elements(const at::Tensor& tensor, AtomicFile& output) {
  const at::Tensor plain = tensor.to_dense().resolve_conj().resolve_neg().cpu().contiguous();
  output.write({static_cast<const char*>(plain.const_data_ptr()), plain.nbytes()});
}

/// Little-endian, in `count` bytes.
void write_integer(uint64_t value, size_t count, AtomicFile& output) {
  output.write({reinterpret_cast<const char*>(&value), count});
}

// A .npy file has the magic word, a version, the length of the header, the header as a Python dict,
// and the data.

constexpr std::string_view kNpyMagic = "\x93NUMPY";

/// Reads `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }`, with the keys in any order.
class Header {
 public:
  Header(std::string_view text, const InputFile& file) : rest_(text), file_(file) {
    std::optional<bool> order;
    bool has_shape = false;
    require(take("{"));
    each_until("}", [&] {
      const std::string key = string();
      require(take(":"));
      if (key == "descr") {
        if (take("[")) file.fail("it holds records. Save each field as an array of its own");
        dtype = string();
      } else if (key == "fortran_order") {
        order = take("True");
        require(*order || take("False"));
      } else {
        require(key == "shape" && !std::exchange(has_shape, true) && take("("));
        each_until(")", [&] { sizes.push_back(integer()); });
      }
    });
    require(!dtype.empty() && order && has_shape);
    is_fortran = order.value_or(false);
  }

  std::string dtype;
  bool is_fortran;
  std::vector<int64_t> sizes;

 private:
  void require(bool holds) const {
    if (!holds) file_.fail("its .npy header is malformed");
  }

  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size())); }

  bool take(std::string_view token) {
    skip_spaces();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void each_until(std::string_view closing, c10::function_ref<void()> read_item) {
    while (!take(closing)) {
      read_item();
      if (!take(",")) return require(take(closing));
    }
  }

  std::string string() {
    constexpr size_t kLongest = 32;
    const char quote = take("'") ? '\'' : '"';
    require(quote == '\'' || take("\""));
    const size_t end = rest_.find(quote);
    require(end <= kLongest);
    return std::string(std::exchange(rest_, rest_.substr(end + 1)).substr(0, end));
  }

  int64_t integer() {
    int64_t value = 0;
    skip_spaces();
    const auto [end, error] = std::from_chars(rest_.begin(), rest_.end(), value);
    require(error == std::errc());
    rest_ = {end, rest_.end()};
    return value;
  }

  std::string_view rest_;
  const InputFile& file_;
};

void swap_bytes(const at::Tensor& tensor) {
  const size_t width = c10::elementSize(c10::toRealValueType(tensor.scalar_type()));
  char* data = static_cast<char*>(tensor.mutable_data_ptr());
  for (size_t at = 0; at < tensor.nbytes(); at += width) std::reverse(data + at, data + at + width);
}

at::Tensor read_npy(InputFile& file) {
  const uint64_t version = file.integer(kNpyMagic.size(), 1);
  if (version < 1 || version > 3) file.fail("its .npy version ", version, " is unknown");
  const uint64_t length_at = kNpyMagic.size() + 2;
  const uint64_t header_at = length_at + (version == 1 ? 2 : 4);
  const uint64_t length = file.integer(length_at, header_at - length_at);
  const std::string text = file.text(header_at, length);
  Header header(text, file);

  const bool has_order = std::string_view("<>|=").find(header.dtype[0]) != std::string_view::npos;
  const Dtype* dtype = find_dtype(&Dtype::npy, header.dtype.substr(has_order ? 1 : 0));
  if (dtype == nullptr)
    file.fail("its dtype '", header.dtype, "' is not supported. Save numbers, or use safetensors");
  if (header.is_fortran) std::ranges::reverse(header.sizes);
  at::Tensor tensor = file.tensor(dtype->type, header.sizes, header_at + length, file.size());
  if (header.dtype[0] == '>') swap_bytes(tensor);
  if (!header.is_fortran) return tensor;
  std::vector<int64_t> backwards(header.sizes.size());
  std::iota(backwards.rbegin(), backwards.rend(), 0);
  return tensor.permute(backwards).contiguous();
}

// A safetensors file has the length of the header in 8 bytes, the header as JSON, and the tensors
// without gaps.

using Json = nlohmann::json;
constexpr size_t kLengthBytes = 8;

struct Entry {
  std::string name;
  c10::ScalarType dtype;
  std::vector<int64_t> sizes;
  std::vector<int64_t> offsets;
};

Entry read_entry(const std::string& name, const Json& json, const InputFile& file) {
  const auto field = [&](const char* key, Json::value_t type) -> const Json& {
    if (!json.contains(key) || json[key].type() != type)
      file.fail("the tensor '", name, "' has no valid '", key, "'");
    return json[key];
  };
  const auto naturals = [&](const char* key) {
    std::vector<int64_t> numbers;
    for (const Json& item : field(key, Json::value_t::array)) {
      if (!item.is_number_unsigned() || item.get<int64_t>() < 0)
        file.fail("the tensor '", name, "' has no valid '", key, "'");
      numbers.push_back(item.get<int64_t>());
    }
    return numbers;
  };
  const auto spelling = field("dtype", Json::value_t::string).get<std::string>();
  const Dtype* dtype = find_dtype(&Dtype::safetensors, spelling);
  if (dtype == nullptr) file.fail("the dtype '", spelling, "' of '", name, "' is not supported");
  Entry entry{name, dtype->type, naturals("shape"), naturals("data_offsets")};
  if (entry.offsets.size() != 2) file.fail("the tensor '", name, "' needs two 'data_offsets'");
  return entry;
}

Json read_header(InputFile& file, uint64_t length) {
  constexpr int kMaxDepth = 8;
  const auto shallow = [&](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    if (depth > kMaxDepth) file.fail("its safetensors header is nested too deeply");
    return true;
  };
  Json header = Json::parse(file.text(kLengthBytes, length), shallow, /*allow_exceptions=*/false);
  if (!header.is_object()) file.fail("its safetensors header is malformed");
  return header;
}

NamedTensors read_safetensors(InputFile& file) {
  const uint64_t length = file.integer(0, kLengthBytes);
  const Json header = read_header(file, length);
  std::vector<Entry> entries;
  for (const auto& [name, json] : header.items()) {
    if (name != "__metadata__") entries.push_back(read_entry(name, json, file));
  }
  // Tensors that overlap could take any multiple of the file's size.
  std::ranges::sort(entries, {}, &Entry::offsets);
  const uint64_t start = kLengthBytes + length;
  uint64_t end = start;
  NamedTensors tensors;
  for (const auto& [name, dtype, sizes, offsets] : entries) {
    const uint64_t begin = std::exchange(end, start + offsets[1]);
    if (begin != start + offsets[0])
      file.fail("the tensor '", name, "' does not begin where the one before it ends");
    tensors.emplace_back(name, file.tensor(dtype, sizes, begin, end));
  }
  if (end != file.size()) file.fail("it has ", file.size() - end, " bytes after its last tensor");
  return tensors;
}

}  // namespace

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

void write_npy(const std::string& name, const at::Tensor& tensor, AtomicFile& output) {
  constexpr size_t kAlignment = 64;
  const std::string_view dtype = spell_dtype(&Dtype::npy, tensor.scalar_type());
  if (dtype.empty())
    throw Error(Error::Kind::File, "a .npy file cannot hold '", name, "', which is ",
                tensor.scalar_type(), ". Write to a .safetensors file");
  std::string header =
      c10::str("{'descr': '", tensor.element_size() == 1 ? '|' : '<', dtype,
               "', 'fortran_order': False, 'shape': (", c10::Join(", ", tensor.sizes()),
               tensor.dim() == 1 ? "," : "", "), }");
  const size_t unpadded = kNpyMagic.size() + 4 + header.size() + 1;
  header.append(kAlignment - (unpadded % kAlignment), ' ') += '\n';
  output.write(kNpyMagic);
  write_integer(1, 2, output);  // Version 1.0.
  write_integer(header.size(), 2, output);
  output.write(header);
  write_elements(tensor, output);
}

void write_safetensors(NamedTensors tensors, AtomicFile& output) {
  // With the widest first, each is aligned.
  std::ranges::sort(tensors, std::greater(),
                    [](const auto& entry) { return entry.second.element_size(); });
  Json header = Json::object();
  int64_t end = 0;
  for (const auto& [name, tensor] : tensors) {
    const std::string_view dtype = spell_dtype(&Dtype::safetensors, tensor.scalar_type());
    if (dtype.empty())
      throw Error(Error::Kind::File, "a safetensors file cannot hold '", name, "', which is ",
                  tensor.scalar_type(), ". Write to a .npy file");
    const int64_t begin = std::exchange(end, end + (tensor.numel() * tensor.element_size()));
    header[name] = {
        {"dtype", dtype}, {"shape", tensor.sizes().vec()}, {"data_offsets", {begin, end}}};
  }
  std::string text = header.dump();
  text.append(-text.size() % kLengthBytes, ' ');
  write_integer(text.size(), kLengthBytes, output);
  output.write(text);
  for (const auto& [name, tensor] : tensors) write_elements(tensor, output);
}

}  // namespace fxx::cli
