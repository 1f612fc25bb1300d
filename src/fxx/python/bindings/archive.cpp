#include <pybind11/stl.h>

#include "fxx/archive/aliases.h"
#include "fxx/archive/atomic_file.h"
#include "fxx/archive/blocks.h"
#include "fxx/archive/leaf_names.h"
#include "fxx/ir/refusal.h"
#include "fxx/python/bindings/bindings.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/export/module/rewriting.h"

namespace fxx {
namespace {

using archive::Package;
/// By the index of a preserved call, and under None for the root.
using Formats = std::map<std::optional<size_t>, std::pair<std::string, std::string>>;

void spell_enums(Program& program, const Signature& signature) {
  const auto arguments = std::span(program.inputs).subspan(program.state_count());
  for (size_t i = 0; i < arguments.size(); ++i) {
    const py::object& constant = signature.leaves.at(i).constant;
    if (constant && is_enum(constant))
      arguments[i].fixed = c10::IValue(std::string(py::repr(constant)));
  }
  for (Program& alternative : program.alternatives) spell_enums(alternative, signature);
}

Package pack(const PythonProgram& program, const py::dict& tensors, const Formats& formats,
             std::vector<std::string> names) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (program.flat.sensitivity.autocast && !program.modes.autocast_unchanged())
    refuse(Reason::NotPortable, "the autocast that the model was exported under");
  Package package{.program = program.flat,
                  .state = state_in(program, tensors),
                  .argument_names = std::move(names)};
  spell_enums(package.program, program.signature);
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

/// `read(offset, count)` gives at most that many bytes.
Package read_stream(uint64_t size, py::handle read) {
  return archive::read({size, [&](uint64_t offset, std::span<char> into) {
                          const py::bytes data = read(offset, into.size());
                          return std::string_view(data).copy(into.data(), into.size());
                        }});
}

py::list trimmed(const Package& package, const py::list& examples) {
  std::vector<at::Tensor> tensors;
  for (const py::handle example : examples) tensors.push_back(as_tensor(example));
  py::list results;
  for (const at::Tensor& tensor :
       archive::trimmed(tensors, archive::depends_on_strides(package.program)))
    results.append(to_python(tensor));
  return results;
}

/// Python ends the file's life with `close`, since a traceback may keep the object.
class Replacement {
 public:
  Replacement(const std::string& path, const std::string& folder) {
    const py::gil_scoped_release opening_a_pipe_waits;
    file_ = std::make_unique<archive::AtomicFile>(path, folder);
  }

  archive::AtomicFile& file() const {
    if (!file_) throw py::value_error("the file is closed");
    return *file_;
  }
  void close() { file_.reset(); }

 private:
  std::unique_ptr<archive::AtomicFile> file_;
};

void translate_file_error(std::exception_ptr error) {
  try {
    std::rethrow_exception(std::move(error));
  } catch (const std::filesystem::filesystem_error& failure) {
    errno = failure.code().value();
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, failure.path1().c_str());
  }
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
  py::register_local_exception_translator(translate_file_error);
  py::class_<Replacement>(module, "AtomicFile")
      .def(py::init<std::string, std::string>())
      .def("fileno", [](const Replacement& self) { return self.file().descriptor(); })
      .def("commit", [](const Replacement& self) { self.file().commit(); })
      .def("close", &Replacement::close);
  module.def("leaf_names",
             [](std::string arguments, std::string result, const std::vector<std::string>& names) {
               const archive::CallFormat format{std::move(arguments), std::move(result)};
               return std::pair(archive::input_names(format, names), archive::output_names(format));
             });
  py::class_<Package>(module, "Package")
      .def(py::init(&pack))
      .def_static("open", [](const std::string& path,
                             bool map) { return archive::read(archive::Source::file(path, map)); })
      .def_static("read", read_stream)
      .def_static(
          "parse",
          [](std::string_view data) { return archive::read(archive::Source::memory(data)); })
      .def_static("from_json", archive::read_model)
      .def("json_for_torch",
           [](const Package& self) {
             archive::require_copies_suffice(self.program, self.state);
             return archive::write_model(self);
           })
      .def("trimmed", trimmed)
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
