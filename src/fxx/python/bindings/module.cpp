#include "fxx/archive/package.h"
#include "fxx/ir/interrupts.h"
#include "fxx/ir/refusal.h"
#include "fxx/python/bindings/bindings.h"
#include "fxx/python/compile/compile.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/pytree.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/cpython/collector.h"
#include "fxx/runtime/executable.h"

namespace {

void translate(std::exception_ptr error) {  // NOLINT(performance-unnecessary-value-param)
  try {
    std::rethrow_exception(error);
  } catch (const fxx::InputError& input) {
    pybind11::set_error(fxx::hooks().InputError, input.what());
  } catch (const fxx::Refusal& refusal) {
    pybind11::set_error(fxx::hooks().ExportError, refusal.what());
  } catch (const fxx::archive::Error& damage) {
    // It may quote bytes of the file.
    const pybind11::object text = pybind11::bytes(damage.what()).attr("decode")("utf-8", "replace");
    pybind11::set_error(fxx::hooks().ArchiveError, text);
  } catch (const c10::Error&) {
    fxx::as_python_error(error).restore();
  }
}

void raise_unless_ordinary(const std::exception_ptr& error) {
  const pybind11::gil_scoped_acquire gil;
  const pybind11::error_already_set raised = fxx::as_python_error(error);
  if (!raised.matches(PyExc_Exception)) throw raised;
}

/// Python runs its handlers on the main thread alone, so no other need wait for the GIL.
unsigned long main_thread = 0;

void find_main_thread() {
  main_thread =
      fxx::import_module("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
}

void run_signal_handlers() {
  if (PyThread_get_thread_ident() != main_thread) return;
  const pybind11::gil_scoped_acquire gil;
  fxx::check(PyErr_CheckSignals());
}

void after_fork_in_child() {
  fxx::CollectorPause::forget_other_threads();
  main_thread = PyThread_get_thread_ident();
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  pybind11::register_local_exception_translator(translate);
  fxx::raise_if_interrupt = raise_unless_ordinary;
  fxx::handle_signals = run_signal_handlers;
  find_main_thread();
  fxx::import_forever("os", "register_at_fork")(pybind11::arg("after_in_child") =
                                                    pybind11::cpp_function(&after_fork_in_child));
  module.def("register_hooks", &fxx::register_hooks);
  fxx::bind_node(module);
  fxx::bind_graph(module);
  fxx::bind_passes(module);
  fxx::bind_codegen(module);
  fxx::bind_tracing(module);
  using Kernels = fxx::Executable::Kernels;
  pybind11::enum_<Kernels>(module, "Kernels")
      .value("EAGER", Kernels::Eager)
      .value("FUSED", Kernels::Regions)
      .value("FREEZING", Kernels::FreezingRegions);
  module.attr("Compiled") = fxx::compile::define_compiled();
  module.def("call_strictly", fxx::compile::call_strictly);
  module.def("call_opaque", fxx::compile::call_opaque);
  fxx::bind_program(module);
  fxx::bind_archive(module);
  fxx::bind_symbolic(module);
}
