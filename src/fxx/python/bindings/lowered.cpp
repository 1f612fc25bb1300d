#include "fxx/runtime/lowered.h"

#include "fxx/python/bindings/bindings.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/export/module/exported_module.h"
#include "fxx/python/export/module/rewriting.h"

namespace fxx {
namespace {

/// Whatever may wait for a lock does so without the GIL, which the lock's holder may need.
class LoweredProgram {
 public:
  LoweredProgram(const PythonProgram& source, const py::dict& tensors)
      : lowered_(fxx::frozen(source, tensors)),
        program_{.signature = source.signature, .modes = source.modes} {
    program_.set_flat(lowered_.frozen().program);
  }

  py::object call(const py::tuple& args, const py::dict& kwargs) const {
    const Stack arguments = bind_inputs(program_, py::none(), args, kwargs);
    return program_.signature.output.rebuild(execute([&] { return lowered_.run(arguments); }));
  }

  void prepare(const py::tuple& args, const py::dict& kwargs) const {
    const Stack arguments = bind_inputs(program_, py::none(), args, kwargs);
    run_without_gil([&] { lowered_.prepare(arguments); });
  }

  py::tuple frozen() const {
    std::vector<at::Tensor> state;
    run_without_gil([&] { state = lowered_.frozen().state; });
    return py::make_tuple(program_, to_python(state));
  }

  std::string describe() const {
    std::string text;
    run_without_gil([&] { text = lowered_.describe(); });
    return text;
  }

 private:
  Lowered lowered_;
  PythonProgram program_;
};

}  // namespace

void bind_lowered(py::module_& module) {
  py::class_<LoweredProgram>(module, "Lowered")
      .def(py::init<const PythonProgram&, const py::dict&>())
      .def("call", &LoweredProgram::call)
      .def("prepare", &LoweredProgram::prepare)
      .def("frozen", &LoweredProgram::frozen)
      .def("describe", &LoweredProgram::describe);
}

}  // namespace fxx
