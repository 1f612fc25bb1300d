#include <torch/csrc/Exceptions.h>

#include "fxx/cpython/python.h"

namespace fxx {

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
