// The zip file around `model.json`, and the tensors in it.
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <caffe2/serialize/inline_container.h>

#include "fxx/archive/json_text.h"
#include "fxx/archive/package.h"

namespace fxx::archive {
namespace {

using ZipWriter = caffe2::serialize::PyTorchStreamWriter;

void add(ZipWriter& zip, const std::string& name, std::string_view data) {
  zip.writeRecord(name, data.data(), data.size());
}

/// The tensors of one dtype on one storage share a record, which has the elements that they span.
struct Record {
  at::Tensor any;
  int64_t begin = std::numeric_limits<int64_t>::max();
  int64_t end = 0;
  std::string name;

  void include(const at::Tensor& tensor) {
    int64_t last = tensor.storage_offset();
    for (int64_t d = 0; d < tensor.dim(); ++d) last += (tensor.size(d) - 1) * tensor.stride(d);
    begin = std::min(begin, tensor.storage_offset());
    end = std::max(end, tensor.numel() > 0 ? last + 1 : begin);
  }
};

void add_tensors(ZipWriter& zip, const Package& package, bool persistent) {
  const std::string_view kind = persistent ? "weights" : "constants";
  std::map<std::pair<const void*, c10::ScalarType>, size_t> indices;
  std::vector<Record> records;
  std::vector<std::tuple<const FlatProgram::Input*, at::Tensor, size_t>> entries;
  for (size_t i = 0; i < package.state.size(); ++i) {
    const FlatProgram::Input& input = package.program.inputs[i];
    if (input.persistent != persistent) continue;
    if (package.state[i].is_meta())
      refuse(Reason::NotPortable, "'" + input.path + "', which is on the meta device,");
    const at::Tensor tensor = package.state[i].resolve_conj().resolve_neg();
    const void* memory = tensor.numel() > 0 ? tensor.storage().unsafeGetStorageImpl()
                                            : static_cast<const void*>(&input);
    const auto [index, is_new] =
        indices.try_emplace({memory, tensor.scalar_type()}, records.size());
    if (is_new)
      records.push_back(
          {.any = tensor, .name = c10::str(persistent ? "weight_" : "tensor_", records.size())});
    records[index->second].include(tensor);
    entries.emplace_back(&input, tensor, index->second);
  }
  for (const auto& [any, begin, end, name] : records) {
    const at::Tensor flat = any.detach().as_strided({end - begin}, {1}, begin).cpu();
    add(zip, join("data/", kind, "/", name),
        {static_cast<const char*>(flat.const_data_ptr()), flat.nbytes()});
  }
  Items config;
  for (const auto& [input, tensor, index] : entries) {
    TensorSpec spec = TensorSpec::of(tensor);
    spec.storage_offset = tensor.storage_offset() - records[index].begin;
    const auto number = [](const c10::SymInt& n) {
      return tagged("as_int", std::to_string(n.expect_int()));
    };
    config.add(quote(input->path), R"(:{"path_name":")", records[index].name, R"(","is_param":)",
               spell(input->kind == InputKind::Parameter), R"(,"use_pickle":false,"tensor_meta":)",
               spell(spec, number), "}");
  }
  add(zip, join("data/", kind, "/model_", kind, "_config.json"), tagged("config", config.object()));
}

}  // namespace

void write(const Package& package, const Sink& sink) {
  const std::string model = write_model(package);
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
    add_tensors(zip, package, /*persistent=*/true);
    add_tensors(zip, package, /*persistent=*/false);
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
