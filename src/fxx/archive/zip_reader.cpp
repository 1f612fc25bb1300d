// The zip file around `model.json`, and the tensors in it.
#include <ATen/MapAllocator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/safe_numerics.h>
#include <caffe2/serialize/inline_container.h>

#include <cstring>
#include <filesystem>

#include "fxx/archive/value_reader.h"

namespace fxx::archive {
namespace {

class Memory final : public caffe2::serialize::ReadAdapterInterface {
 public:
  explicit Memory(std::span<const char> bytes) : bytes_(bytes) {}
  size_t size() const override { return bytes_.size(); }
  size_t read(uint64_t position, void* buffer, size_t count, const char* /*what*/) const override {
    count = position < size() ? std::min<size_t>(count, size() - position) : 0;
    if (count > 0) std::memcpy(buffer, &bytes_[position], count);
    return count;
  }

 private:
  std::span<const char> bytes_;
};

Bytes owning(c10::DataPtr memory, size_t size) {
  const auto owner = std::make_shared<c10::DataPtr>(std::move(memory));
  return {{static_cast<char*>(owner->get()), size}, owner};
}

std::string_view view(const Bytes& bytes) { return {bytes.span.data(), bytes.span.size()}; }

class Zip {
 public:
  explicit Zip(const Bytes& file)
      : file_(file),
        allowance_(std::max(kMaxJsonBytes, file.span.size() * kMaxInflation)),
        reader_(std::make_shared<Memory>(file.span)) {}

  bool has(const std::string& name) { return reader_.hasRecord(name); }
  std::vector<std::string> names() { return reader_.getAllRecords(); }

  /// The file's own memory, unless the record is compressed.
  Bytes record(const std::string& name) {
    if (!has(name)) throw Error("it lacks '", name, "'");
    constexpr size_t kMethod = 8;  // Where a record's header says how it is compressed.
    const size_t size = reader_.getRecordSize(name);
    const size_t header = reader_.getRecordHeaderOffset(name);
    const size_t total = file_.span.size();
    if (header >= total || total - header < kMethod + 2)
      throw Error("'", name, "' lies outside the file");
    if (file_.span[header + kMethod] == 0) {
      const size_t offset = reader_.getRecordOffset(name);
      if (offset > total || size > total - offset)
        throw Error("'", name, "' lies outside the file");
      return {file_.span.subspan(offset, size), file_.owner};
    }
    if (size > allowance_)
      throw Error("'", name, "' would unpack to ", size, " bytes, which is too large");
    allowance_ -= size;
    auto [memory, length] = reader_.getRecord(name);
    return owning(std::move(memory), length);
  }

 private:
  const Bytes& file_;
  size_t allowance_;
  caffe2::serialize::PyTorchStreamReader reader_;
};

void require_within(const TensorSpec& spec, size_t bytes, const std::string& path) {
  uint64_t count = 1;
  auto last = static_cast<uint64_t>(spec.storage_offset.expect_int());
  bool overflows = spec.storage_offset < 0;
  for (size_t d = 0; d < spec.sizes.size(); ++d) {
    const auto size = static_cast<uint64_t>(spec.sizes[d].expect_int());
    uint64_t reach = 0;
    overflows |=
        c10::mul_overflows(count, size, &count) || count > std::numeric_limits<int64_t>::max();
    overflows |= c10::mul_overflows(std::max<uint64_t>(size, 1) - 1,
                                    static_cast<uint64_t>(spec.strides[d].expect_int()), &reach);
    overflows |= c10::add_overflows(last, reach, &last);
  }
  if (overflows || (count > 0 && last >= bytes / c10::elementSize(spec.dtype)))
    throw Error("the tensor '", path, "' needs more bytes than the ", bytes, " that it has");
}

/// The weights or the constants.
class Shelf {
 public:
  Shelf(Zip& zip, const std::string& kind, const std::string& model)
      : zip_(zip),
        folder_("data/" + kind + "/"),
        config_(parse_json(view(zip.record(c10::str(folder_, model, '_', kind, "_config.json"))))) {
  }

  /// Undefined if it is not here. Tied ones are the same tensor.
  at::Tensor find(const std::string& path) {
    const Json* entry = optional_field(field(config_, "config"), path);
    if (entry == nullptr) return {};
    if (flag(field(*entry, "use_pickle")))
      throw Error("the tensor '", path,
                  "' is pickled, and fxx never unpickles. Save it as a plain tensor");
    const std::string& name = text(field(*entry, "path_name"));
    const Json& meta = field(*entry, "tensor_meta");
    for (const auto& [other, tensor] : made_[name]) {
      if (*other == meta) return tensor;
    }
    const TensorSpec spec =
        read_tensor_spec(meta, [](const Json& n) { return integer(field(n, "as_int")); });
    const c10::Storage memory = storage(name, spec.dtype);
    require_within(spec, memory.nbytes(), path);
    at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
        c10::Storage(memory), c10::DispatchKeySet(c10::DispatchKey::CPU),
        c10::scalarTypeToTypeMeta(spec.dtype));
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(spec.sizes, spec.strides,
                                                        spec.storage_offset);
    if (!spec.device.is_cpu()) tensor = tensor.to(spec.device);
    return made_[name].emplace_back(&meta, tensor.set_requires_grad(spec.requires_grad)).second;
  }

 private:
  c10::Storage storage(const std::string& name, c10::ScalarType dtype) {
    c10::Storage& known = storages_[name];
    if (!known) {
      Bytes bytes = zip_.record(folder_ + name);
      // Only libtorch's writer aligns its records.
      if (reinterpret_cast<uintptr_t>(bytes.span.data()) % alignof(std::max_align_t) != 0)
        bytes = Bytes::copy(view(bytes));
      const auto release = [](void* owner) { delete static_cast<std::shared_ptr<void>*>(owner); };
      known = {c10::Storage::use_byte_size_t(), bytes.span.size(),
               c10::DataPtr(bytes.span.data(), new std::shared_ptr<void>(bytes.owner), release,
                            c10::kCPU)};
    }
    if (known.nbytes() % c10::elementSize(dtype) != 0)
      throw Error("'", name, "' ends in the middle of an element");
    return known;
  }

  Zip& zip_;
  std::string folder_;
  Json config_;
  std::map<std::string, c10::Storage> storages_;
  std::map<std::string, std::vector<std::pair<const Json*, at::Tensor>>> made_;
};

void check_format(Zip& zip) {
  if (zip.has("constants.pkl"))
    throw Error("it is a TorchScript file. Open it with torch.jit.load");
  if (zip.has("data.pkl"))
    throw Error("it is a file from torch.save, such as a state_dict. Open it with torch.load");
  if (!zip.has("archive_format") || view(zip.record("archive_format")) != "pt2")
    throw Error("it is a zip file, but no .pt2 archive");
  if (view(zip.record("archive_version")) != "0")
    throw Error("its archive version is too new; fxx reads version 0");
}

Package read_package(Zip& zip) {
  check_format(zip);
  Package package = read_model(view(zip.record("models/model.json")));
  Shelf weights(zip, "weights", "model");
  Shelf constants(zip, "constants", "model");
  for (const FlatProgram::Input& input :
       std::span(package.program.inputs).first(package.program.state_count())) {
    at::Tensor tensor = (input.persistent ? weights : constants).find(input.path);
    if (!tensor.defined()) tensor = (input.persistent ? constants : weights).find(input.path);
    if (!tensor.defined()) throw Error("it lacks the tensor '", input.path, "'");
    const TensorSpec& spec = *input.placeholder->value.tensor();
    const auto same = [](const c10::SymInt& a, int64_t b) { return a.maybe_as_int() == b; };
    if (tensor.scalar_type() != spec.dtype || !std::ranges::equal(spec.sizes, tensor.sizes(), same))
      throw Error("the tensor '", input.path,
                  "' does not have the shape and dtype that its graph says");
    package.state.push_back(std::move(tensor));
  }
  constexpr std::string_view kExtra = "extra/";
  for (const std::string& name : zip.names()) {
    if (name.starts_with(kExtra))
      package.extra_files.emplace(name.substr(kExtra.size()), view(zip.record(name)));
    if (name == "data/sample_inputs/model.pt") package.example_inputs = view(zip.record(name));
  }
  return package;
}

}  // namespace

Bytes Bytes::map(const std::string& path) {
  const size_t size = std::filesystem::file_size(path);
  return size > 0 ? owning(at::MapAllocator::makeDataPtr(path, /*flags=*/0, size, nullptr), size)
                  : Bytes();
}

Bytes Bytes::copy(std::string_view data) {
  Bytes bytes = owning(c10::GetCPUAllocator()->allocate(data.size()), data.size());
  std::ranges::copy(data, bytes.span.begin());
  return bytes;
}

Package read(const Bytes& file) {
  if (!view(file).starts_with("PK"))
    throw Error(file.span.empty() ? "it is empty" : "it is not a zip file, as a .pt2 archive is");
  std::optional<Zip> zip;
  try {
    return read_package(zip.emplace(file));
  } catch (const c10::Error& error) {
    const std::string_view cause = error.msg();
    throw Error(zip ? "it is damaged (" : "it is truncated, damaged or no .pt2 archive (",
                cause.substr(0, cause.find(". ")), ')');
  } catch (const std::logic_error&) {
    throw Error("its version is damaged");
  }
}

}  // namespace fxx::archive
