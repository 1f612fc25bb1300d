// Who overrides PyTorch's functions on this thread: the stack of torch function modes, and classes
// with a `__torch_function__`. A capture follows those handlers as it does any Python code. So its
// graph holds what they have done, and must run without them.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>

#include "fxx/python/compile/heap/kinds.h"

namespace fxx::compile {

using TorchFunctionTLS = at::impl::PythonTorchFunctionTLS;

/// From the bottom of the stack.
Objects function_modes();
/// The operators show all that such a mode does, so its handler needs no watching.
bool is_default_device(py::handle mode);

bool overrides_functions(PyTypeObject* type);
/// Whether a function of PyTorch's would hand these arguments to a handler that is watched.
bool has_torch_function(std::span<PyObject* const> arguments);
inline bool has_torch_function(py::handle tensor) { return has_torch_function({&tensor.ptr(), 1}); }

/// Takes what is switched off, as an int, and then the modes.
void set_function_state(std::span<PyObject* const> state);

/// Takes all modes away for as long as it lives, and then puts the whole state back.
class FunctionStateGuard {
 public:
  explicit FunctionStateGuard(at::impl::TorchFunctionDisabledState disabled) {
    TorchFunctionTLS::set_state({});
    TorchFunctionTLS::set_disabled_state(disabled);
  }
  FunctionStateGuard(const FunctionStateGuard&) = delete;
  FunctionStateGuard& operator=(const FunctionStateGuard&) = delete;
  ~FunctionStateGuard() { TorchFunctionTLS::set_state(before_); }

 private:
  TorchFunctionTLS before_ = TorchFunctionTLS::get_state();
};

}  // namespace fxx::compile
