#include <torch/csrc/Exceptions.h>

#include "fxx/ir/refusal.h"
#include "fxx/python/cpython/python.h"

namespace fxx {
namespace {

thread_local int nesting_depth = 0;
thread_local size_t nesting_steps = 0;

}  // namespace

Nesting::Nesting() {
  nesting_steps = nesting_depth == 0 ? 1 : nesting_steps + 1;
  if (nesting_depth >= kMaxNesting) {
    PyErr_Format(PyExc_RecursionError,
                 "the arguments or the results contain themselves, or are nested more than %d deep",
                 kMaxNesting);
  } else if (nesting_steps > kMaxContainers) {
    PyErr_Format(PyExc_RecursionError, "the arguments or the results have more than %zu parts",
                 kMaxContainers);
  } else if (Py_EnterRecursiveCall(" in nested arguments or results") == 0) {
    ++nesting_depth;
    return;
  }
  throw py::error_already_set();
}

Nesting::~Nesting() {
  --nesting_depth;
  Py_LeaveRecursiveCall();
}

py::error_already_set as_python_error(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const py::error_already_set& python) {
    return python;
  } catch (const py::builtin_exception& builtin) {
    builtin.set_error();
  } catch (...) {
    torch::translate_exception_to_python(error);
  }
  return {};
}

}  // namespace fxx
