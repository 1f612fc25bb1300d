#include "fxx/python/convert/annotations.h"

#include "fxx/python/convert/hooks.h"

namespace fxx {
namespace {

struct PythonAnnotations final : Annotations {
  explicit PythonAnnotations(py::handle custom) : entries(copy_of(custom)) {}

  static py::object copy_of(py::handle custom) {
    return PyDict_Check(custom.ptr()) ? own(PyDict_Copy(custom.ptr())) : borrow(custom);
  }

  std::string json() const override {
    const py::gil_scoped_acquire gil;
    return py::str(hooks().dump_annotations(entries));
  }

  py::object entries;
};

py::handle traceback_global(py::handle name) {
  static const py::handle globals = import_forever("torch.fx.traceback", "__dict__");
  return dict_entry(globals, name);
}

bool have_same_entries(py::handle a, py::handle b) {
  return PyDict_GET_SIZE(a.ptr()) == PyDict_GET_SIZE(b.ptr()) &&
         std::ranges::all_of(borrow<py::dict>(a), [&](const auto& entry) {
           return dict_entry(b, entry.first).is(entry.second);
         });
}

}  // namespace

std::shared_ptr<const Annotations> to_annotations(py::handle custom) {
  return std::make_shared<PythonAnnotations>(custom);
}

py::object to_python(const Annotations& annotations) {
  static const py::handle loads = import_forever("json", "loads");
  const auto* held = dynamic_cast<const PythonAnnotations*>(&annotations);
  return held != nullptr ? PythonAnnotations::copy_of(held->entries) : loads(annotations.json());
}

std::shared_ptr<const Annotations> current_annotations(
    const std::shared_ptr<const Annotations>& earlier) {
  static const py::handle current_meta = interned("current_meta");
  static const py::handle key = interned("custom");
  const py::handle custom = dict_entry(traceback_global(current_meta), key);
  if (!custom || !PyDict_Check(custom.ptr()) || PyDict_GET_SIZE(custom.ptr()) == 0) return nullptr;
  const auto* held = dynamic_cast<const PythonAnnotations*>(earlier.get());
  return held != nullptr && have_same_entries(held->entries, custom) ? earlier
                                                                     : to_annotations(custom);
}

bool preserves_node_meta() {
  static const py::handle flag = interned("should_preserve_node_meta");
  return traceback_global(flag).ptr() == Py_True;
}

}  // namespace fxx
