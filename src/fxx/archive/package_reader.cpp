// The zip file around `model.json`, and the tensors in it.
#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <bit>

#include "fxx/archive/blocks.h"
#include "fxx/archive/value_reader.h"
#include "fxx/archive/zip.h"

namespace fxx::archive {
namespace {

/// Where a tensor lies. Tied ones are equal.
struct Placement {
  auto operator<=>(const Placement&) const = default;

  std::string record;
  c10::ScalarType dtype;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  int64_t offset;
  bool requires_grad;
  bool is_parameter;
  bool is_conj = false;
  bool is_neg = false;
};

/// How many bytes of its record a tensor needs. Nothing if no record could have them.
std::optional<uint64_t> reach_of(const Placement& tensor) {
  uint64_t count = 1;
  uint64_t end = static_cast<uint64_t>(tensor.offset) + 1;
  bool overflows = tensor.offset < 0;
  for (size_t d = 0; d < tensor.sizes.size(); ++d) {
    const auto size = static_cast<uint64_t>(tensor.sizes[d]);
    uint64_t reach = 0;
    overflows |=
        c10::mul_overflows(count, size, &count) || count > std::numeric_limits<int64_t>::max();
    overflows |= c10::mul_overflows(std::max<uint64_t>(size, 1) - 1,
                                    static_cast<uint64_t>(tensor.strides[d]), &reach);
    overflows |= c10::add_overflows(end, reach, &end);
  }
  overflows |= c10::mul_overflows(end, uint64_t{c10::elementSize(tensor.dtype)}, &end);
  return overflows ? std::nullopt : std::optional(count > 0 ? end : 0);
}

bool has_other_byte_order(Zip& zip) {
  const std::string order = zip.entries().contains("byteorder") ? zip.text("byteorder") : "little";
  if (order != "little" && order != "big") throw Error("its byte order is neither little nor big");
  return (order == "big") != (std::endian::native == std::endian::big);
}

void swap_bytes(const c10::Storage& storage, size_t width) {
  char* data = static_cast<char*>(storage.mutable_data());
  for (size_t at = 0; at + width <= storage.nbytes(); at += width)
    std::reverse(data + at, data + at + width);
}

class StateReader {
 public:
  explicit StateReader(Zip& zip)
      : zip_(zip),
        swaps_(has_other_byte_order(zip)),
        weights_(parse_json(zip.text("data/weights/model_weights_config.json"))),
        constants_(parse_json(zip.text("data/constants/model_constants_config.json"))) {}

  std::vector<at::Tensor> read(std::span<const Program::Input> inputs) {
    std::vector<Placement> placements;
    for (const Program::Input& input : inputs) placements.push_back(locate(input));
    read_records();
    std::map<Placement, at::Tensor> made;
    std::vector<at::Tensor> state;
    for (const Program::Input& input : inputs) {
      const Placement& placement = placements[state.size()];
      at::Tensor& tensor = made[placement];
      if (!tensor.defined()) tensor = make(placement, input.path);
      if (!is_as_recorded(tensor, input))
        throw Error("the tensor '", input.path,
                    "' does not have the shape and dtype that its graph says");
      state.push_back(tensor);
    }
    return state;
  }

 private:
  struct Record {
    c10::Device device;
    size_t word;  ///< The width of what has a byte order.
    uint64_t needed = 0;
    c10::Storage storage;
  };

  /// The folder of a tensor's record, and its description.
  std::pair<std::string, const Json*> find(const Program::Input& input) const {
    for (const bool is_weight : {input.persistent, !input.persistent}) {
      const Json& config = field(is_weight ? weights_ : constants_, "config");
      if (const Json* entry = optional_field(config, input.path))
        return {is_weight ? "data/weights/" : "data/constants/", entry};
    }
    throw Error("it lacks the tensor '", input.path, "'");
  }

  Placement locate(const Program::Input& input) {
    const auto [folder, entry] = find(input);
    if (flag(field(*entry, "use_pickle")))
      throw Error("the tensor '", input.path,
                  "' is pickled, and fxx never unpickles. Save it as a plain tensor, as "
                  "fxx.export.save(fxx.from_torch(program), f) does with a subclass");
    const TensorSpec spec = read_tensor_spec(
        field(*entry, "tensor_meta"), [](const Json& n) { return integer(field(n, "as_int")); });
    if (!spec.format.is_strided()) throw Error("a stored tensor is not strided");
    Placement placement{.record = folder + text(field(*entry, "path_name")),
                        .dtype = spec.dtype,
                        .sizes = c10::asIntArrayRefUnchecked(spec.sizes).vec(),
                        .strides = c10::asIntArrayRefUnchecked(spec.strides).vec(),
                        .offset = spec.storage_offset.expect_int(),
                        .requires_grad = spec.requires_grad,
                        .is_parameter = input.kind == InputKind::Parameter};
    if (const Json* shared = optional_field(*entry, "fxx")) {
      placement.record = text(field(*shared, "record"));
      placement.offset = integer(field(*shared, "storage_offset"));
      placement.is_conj = flag(field(*shared, "conj")) && c10::isComplexType(spec.dtype);
      placement.is_neg = flag(field(*shared, "neg"));
    }
    const size_t word = c10::elementSize(c10::toRealValueType(spec.dtype));
    Record& record =
        records_.try_emplace(placement.record, Record{spec.device, word}).first->second;
    if (record.device != spec.device) throw Error("'", placement.record, "' is on two devices");
    if (swaps_ && record.word != word)
      throw Error("it has another byte order, and numbers of two widths share their memory");
    record.needed = std::max(record.needed, reach_of(placement).value_or(0));
    return placement;
  }

  /// In the order of the file, since going back in a compressed stream starts it anew.
  void read_records() {
    std::map<uint64_t, std::string> names;
    for (const auto& [name, record] : records_) names.emplace(zip_.entry(name).offset, name);
    for (const auto& [offset, name] : names) {
      Record& record = records_.at(name);
      record.storage = zip_.storage(name, record.needed);
      if (swaps_) swap_bytes(record.storage, record.word);
      if (record.device.is_cpu()) continue;
      const auto size = static_cast<int64_t>(record.storage.nbytes());
      record.storage = tensor_on(record.storage, at::kByte, size, 1, 0).to(record.device).storage();
    }
  }

  at::Tensor make(const Placement& placement, const std::string& path) const {
    const c10::Storage& storage = records_.at(placement.record).storage;
    if (reach_of(placement).value_or(UINT64_MAX) > storage.nbytes())
      throw Error("the tensor '", path, "' needs more bytes than the ", storage.nbytes(),
                  " that it has");
    at::Tensor tensor =
        tensor_on(storage, placement.dtype, placement.sizes, placement.strides, placement.offset);
    tensor._set_conj(placement.is_conj);
    tensor._set_neg(placement.is_neg);
    return tensor.set_requires_grad(placement.requires_grad);
  }

  Zip& zip_;
  bool swaps_;
  Json weights_;
  Json constants_;
  std::map<std::string, Record> records_;
};

void enter_archive(Zip& zip) {
  if (!zip.enter_folder_of("archive_format") || zip.text("archive_format") != "pt2") {
    if (zip.enter_folder_of("constants.pkl"))
      throw Error("it is a TorchScript file. Open it with torch.jit.load");
    if (zip.enter_folder_of("data.pkl"))
      throw Error("it is a file from torch.save, such as a state_dict. Open it with torch.load");
    throw Error("it is a zip file, but no .pt2 archive");
  }
  if (zip.text("archive_version") != "0")
    throw Error("its archive version is too new; fxx reads version 0");
}

}  // namespace

bool is_as_recorded(const at::Tensor& tensor, const Program::Input& input) {
  const TensorSpec& spec = *input.placeholder->value.tensor();
  const auto same = [](const c10::SymInt& a, int64_t b) { return a.maybe_as_int() == b; };
  return tensor.scalar_type() == spec.dtype && std::ranges::equal(spec.sizes, tensor.sizes(), same);
}

Package read(const Source& source) {
  try {
    Zip zip(source);
    enter_archive(zip);
    Package package = read_model(zip.text("models/model.json"));
    const Program& program = package.program;
    package.state = StateReader(zip).read(std::span(program.inputs).first(program.state_count()));
    constexpr std::string_view kExtra = "extra/";
    for (const auto& [name, entry] : zip.entries()) {
      if (name.starts_with(kExtra))
        package.extra_files.emplace(name.substr(kExtra.size()), zip.text(name));
      if (name == "data/sample_inputs/model.pt") package.example_inputs = zip.text(name);
    }
    return package;
  } catch (const c10::Error& error) {
    throw Error("its tensors cannot be made here: ", error.msg());
  }
}

}  // namespace fxx::archive
