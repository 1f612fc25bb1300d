// The magic word, a version, the length of the header, the header as a Python dict, and the data.
#include <algorithm>
#include <charconv>
#include <numeric>

#include "fxx/cli/tensor_files.h"

namespace fxx::cli {
namespace {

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

}  // namespace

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

}  // namespace fxx::cli
