#include "fxx/bindings/bindings.h"
#include "fxx/export/python_values.h"
#include "fxx/export/pytree.h"

namespace {

void translate(std::exception_ptr error) {  // NOLINT(performance-unnecessary-value-param)
  try {
    std::rethrow_exception(error);
  } catch (const fxx::InputError& input) {
    pybind11::set_error(fxx::import_forever("fxx.export._errors", "InputError"), input.what());
  } catch (const c10::Error&) {
    fxx::as_python_error(error).restore();
  }
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  pybind11::register_local_exception_translator(translate);
  fxx::bind_node(module);
  fxx::bind_graph(module);
  fxx::bind_passes(module);
  fxx::bind_codegen(module);
  fxx::bind_tracing(module);
  fxx::bind_compile(module);
  fxx::bind_program(module);
  fxx::bind_symbolic(module);
}
