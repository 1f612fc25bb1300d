// The length of the header in 8 bytes, the header as JSON, and the tensors without gaps.
#include <nlohmann/json.hpp>

#include <algorithm>

#include "fxx/cli/tensor_files.h"

namespace fxx::cli {
namespace {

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

}  // namespace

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
