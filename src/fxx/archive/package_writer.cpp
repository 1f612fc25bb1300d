// The zip file around `model.json`, and the tensors in it.
//
// For PyTorch, tensors share a record only if they have one dtype and are all weights or all
// constants. Where others share memory too, each kind gets a record, and a key tells fxx which one
// has the memory of them all.
#include <caffe2/serialize/inline_container.h>

#include "fxx/archive/aliases.h"
#include "fxx/archive/blocks.h"
#include "fxx/archive/json_text.h"
#include "fxx/archive/package.h"
#include "fxx/interpreter/conditions.h"

namespace fxx::archive {
namespace {

using ZipWriter = caffe2::serialize::PyTorchStreamWriter;

void add(ZipWriter& zip, const std::string& name, std::string_view data) {
  zip.writeRecord(name, data.data(), data.size());
}

void require_storable(const Program::Input& input, const at::Tensor& tensor) {
  const std::string name = "'" + input.path + "'";
  if (tensor.is_meta()) refuse(Reason::NotPortable, name + ", which is on the meta device,");
  if (tensor.layout() != c10::kStrided)
    refuse(Reason::NotPortable, name + ", which is not strided,");
  if (!is_as_recorded(tensor, input))
    refuse(Reason::NotPortable, name + ", whose shape or dtype is not the exported one,");
}

/// The state, and after it the whole storage of each tensor that needs that.
struct State {
  explicit State(const Package& package) : tensors(package.state) {
    for (size_t i = 0; i < package.state.size(); ++i) inputs.push_back(&package.program.inputs[i]);
    std::vector<bool> is_addressed(package.state.size());
    for (size_t v = 0; v <= package.program.alternatives.size(); ++v) {
      const Program& variant = variant_of(package.program, v);
      const NodeSet addressed = addressed_inputs(*variant.graph);
      for (size_t i = 0; i < package.state.size(); ++i)
        is_addressed[i] = is_addressed[i] || addressed.count(variant.inputs[i].placeholder) > 0;
    }
    for (size_t i = 0; i < package.state.size(); ++i) {
      const at::Tensor& tensor = package.state[i];
      require_storable(*inputs[i], tensor);
      if (!is_addressed[i]) continue;
      const auto count = static_cast<int64_t>(tensor.storage().nbytes() / tensor.itemsize());
      tensors.push_back(tensor.detach().as_strided(count, 1, 0));
      inputs.push_back(&package.program.inputs[i]);
    }
  }

  std::vector<at::Tensor> tensors;
  std::vector<const Program::Input*> inputs;
};

class StateWriter {
 public:
  explicit StateWriter(const Package& package) : state_(package), count_(package.state.size()) {
    for (const Block& block : Block::partition(state_.tensors)) add_block(block);
  }

  void write(ZipWriter& zip) const {
    for (const auto& [path, block, is_raw] : records_) {
      const at::Tensor data = (is_raw ? block.bytes() : block.values()).cpu();
      zip.writeRecord(path, data.const_data_ptr(), data.nbytes(), block.is_mostly_gaps());
    }
    for (const Shelf& shelf : shelves_) {
      Items config;
      for (const auto& [index, entry] : shelf.entries) config.add(entry);
      add(zip, join("data/", shelf.kind, "/model_", shelf.kind, "_config.json"),
          tagged("config", config.object()));
    }
  }

 private:
  struct Record {
    std::string path;
    Block block;
    bool is_raw = false;
  };
  struct Shelf {
    std::string_view kind;
    std::string_view stem;
    size_t record_count = 0;
    std::map<size_t, std::string> entries;  ///< In the order of the state.
  };

  Shelf& shelf_of(size_t index) { return shelves_.at(state_.inputs[index]->persistent ? 0 : 1); }

  void add_block(const Block& block) {
    const std::vector<Block> parts =
        block.split([&](size_t index) { return state_.inputs[index]->persistent; });
    const size_t first = records_.size();
    std::string whole;
    for (const Block& part : parts) {
      const auto& [index, tensor] = part.members()[0];
      Shelf& shelf = shelf_of(index);
      records_.push_back(
          {c10::str("data/", shelf.kind, '/', shelf.stem, shelf.record_count++), part});
      if (parts.size() > 1 && whole.empty() && part.size() == block.size() && !tensor.is_conj() &&
          !tensor.is_neg() && part.is_solid())
        whole = records_.back().path;
    }
    if (parts.size() > 1 && whole.empty()) {
      whole = c10::str("data/shared/memory_", first);
      records_.push_back({whole, block, true});
    }
    for (size_t i = 0; i < parts.size(); ++i) {
      for (const auto& [index, tensor] : parts[i].members()) {
        if (index < count_)
          add_entry(index, records_[first + i], whole.empty() ? "" : place(tensor, block, whole));
      }
    }
  }

  static std::string place(const at::Tensor& tensor, const Block& block, const std::string& path) {
    return join(R"(,"fxx":{"record":")", path, R"(","storage_offset":)",
                std::to_string(block.offset_of(tensor)), R"(,"conj":)", spell(tensor.is_conj()),
                R"(,"neg":)", spell(tensor.is_neg()), "}");
  }

  void add_entry(size_t index, const Record& record, const std::string& extension) {
    const Program::Input& input = *state_.inputs[index];
    TensorSpec spec = TensorSpec::of(state_.tensors[index]);
    spec.storage_offset = record.block.offset_of(state_.tensors[index]);
    const auto number = [](const c10::SymInt& n) {
      return tagged("as_int", std::to_string(n.expect_int()));
    };
    shelf_of(index).entries[index] = join(
        quote(input.path), R"(:{"path_name":")", record.path.substr(record.path.rfind('/') + 1),
        R"(","is_param":)", spell(input.kind == InputKind::Parameter),
        R"(,"use_pickle":false,"tensor_meta":)", spell(spec, number), extension, "}");
  }

  State state_;
  size_t count_;
  std::vector<Record> records_;
  std::array<Shelf, 2> shelves_ = {{{"weights", "weight_"}, {"constants", "tensor_"}}};
};

void require_file_name(const std::string& name) {
  constexpr size_t kLongest = 4096;
  TORCH_CHECK_VALUE(!name.empty() && !name.ends_with('/') && name.size() <= kLongest &&
                        name.find('\0') == std::string::npos,
                    "an extra file cannot be named ", quote(name), ". Give it the name of a file");
}

}  // namespace

void write(const Package& package, const Sink& sink) {
  // All that can refuse comes before the first byte.
  const std::string model = write_model(package);
  const StateWriter state(package);
  for (const auto& [name, contents] : package.extra_files) require_file_name(name);

  // The zip writer is C at heart, and must not be thrown through.
  std::exception_ptr failure;
  {
    ZipWriter zip([&](const void* data, size_t size) {
      try {
        if (!failure) sink({static_cast<const char*>(data), size});
      } catch (...) {
        failure = std::current_exception();
      }
      return size;
    });
    state.write(zip);
    add(zip, "models/model.json", model);
    add(zip, "data/sample_inputs/model.pt", package.example_inputs);
    for (const auto& [name, contents] : package.extra_files) add(zip, "extra/" + name, contents);
    add(zip, "archive_format", "pt2");
    add(zip, "archive_version", "0");
    zip.setMinVersion(6);
    zip.writeEndOfFile();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace fxx::archive
