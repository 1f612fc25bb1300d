#include <pybind11/stl.h>

#include "fxx/bindings/bindings.h"
#include "fxx/export/python_values.h"
#include "fxx/export/rewriting.h"
#include "fxx/ir/refusal.h"

namespace fxx {
namespace {

using archive::Package;
/// By the index of a preserved call, and under None for the root.
using Formats = std::map<std::optional<size_t>, std::pair<std::string, std::string>>;

Package pack(const Program& program, const py::dict& tensors, const Formats& formats,
             std::vector<std::string> names) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (program.flat.sensitivity.autocast && !program.modes.autocast_unchanged())
    refuse(Reason::NotPortable, "the autocast that the model was exported under");
  Package package{.program = program.flat,
                  .state = state_in(program, tensors),
                  .argument_names = std::move(names)};
  for (const auto& [index, format] : formats)
    (index ? package.preserved[*index] : package.format) = {format.first, format.second};
  return package;
}

Formats formats_of(const Package& package) {
  Formats formats = {{std::nullopt, {package.format.arguments, package.format.result}}};
  for (const auto& [index, format] : package.preserved)
    formats[index] = {format.arguments, format.result};
  return formats;
}

void write(Package& package, std::string examples, std::map<std::string, std::string> extra_files,
           py::handle sink) {
  package.example_inputs = std::move(examples);
  package.extra_files = std::move(extra_files);
  archive::write(package, [&](std::string_view data) {
    const py::memoryview view = py::memoryview::from_memory(data.data(), std::ssize(data));
    sink(view);
  });
}

/// Each tensor of a parameter is one `nn.Parameter`, however many names it has.
py::list state_of(const Package& package) {
  static const py::handle parameter = import_forever("torch.nn", "Parameter");
  py::list tensors;
  for (size_t i = 0; i < package.state.size(); ++i) {
    const at::Tensor& tensor = package.state[i];
    const bool is_new =
        package.program.inputs[i].kind == InputKind::Parameter && !python_object_of(tensor);
    tensors.append(is_new ? to_python(tensor, parameter) : to_python(tensor));
  }
  return tensors;
}

}  // namespace

void bind_archive(py::module_& module) {
  py::class_<Package>(module, "Package")
      .def(py::init(&pack))
      .def_static("open",
                  [](const std::string& path) { return archive::read(archive::Bytes::map(path)); })
      .def_static("parse",
                  [](std::string_view data) { return archive::read(archive::Bytes::copy(data)); })
      .def_static("from_json", archive::read_model)
      .def("json", archive::write_model)
      .def("write", write)
      .def("formats", formats_of)
      .def_readonly("argument_names", &Package::argument_names)
      .def("program", unpack)
      .def("state", state_of)
      .def("example_inputs", [](const Package& self) { return py::bytes(self.example_inputs); })
      .def("extra_files", [](const Package& self) {
        py::dict files;
        for (const auto& [name, contents] : self.extra_files)
          files[py::bytes(name)] = py::bytes(contents);
        return files;
      });
}

}  // namespace fxx
