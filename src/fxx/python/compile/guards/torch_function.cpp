#include "fxx/python/compile/guards/torch_function.h"

#include <c10/core/impl/PyInterpreterHooks.h>

#include <algorithm>

#include "fxx/python/convert/values.h"

namespace fxx::compile {

Objects function_modes() {
  Objects modes;
  for (int64_t i = 0; i < TorchFunctionTLS::stack_len(); ++i) {
    const c10::SafePyObject& held = *TorchFunctionTLS::get_stack_at(i);
    modes.push_back(borrow(held.ptr(&held.pyinterpreter())));
  }
  return modes;
}

bool is_default_device(py::handle mode) {
  static const py::handle device_context = import_forever("torch.utils._device", "DeviceContext");
  return py::type::handle_of(mode).is(device_context);
}

bool overrides_functions(PyTypeObject* type) {
  static const py::handle name = interned("__torch_function__");
  static const py::handle disabled = import_forever("torch._C", "_disabled_torch_function_impl");
  const PyObject* handler =
      type != as_type(tensor_type()) ? _PyType_Lookup(type, name.ptr()) : nullptr;
  return handler != nullptr && handler != disabled.ptr();
}

bool has_torch_function(std::span<PyObject* const> arguments) {
  const auto disabled = TorchFunctionTLS::get_disabled_state();
  if (disabled == at::impl::ALL_DISABLED) return false;
  if (!std::ranges::all_of(function_modes(), is_default_device)) return true;
  const auto overrides = [](py::handle value) {
    return !is_atom(value) && overrides_functions(Py_TYPE(value.ptr()));
  };
  return disabled == at::impl::ENABLED && std::ranges::any_of(arguments, [&](PyObject* value) {
           return PyList_Check(value) || PyTuple_Check(value)
                      ? std::ranges::any_of(items_of(value), overrides)
                      : overrides(value);
         });
}

void set_function_state(std::span<PyObject* const> state) {
  TorchFunctionTLS::set_state({});
  TorchFunctionTLS::set_disabled_state(
      static_cast<at::impl::TorchFunctionDisabledState>(PyLong_AsLong(state[0])));
  for (PyObject* mode : state.subspan(1)) {
    TorchFunctionTLS::push_onto_stack(
        std::make_shared<c10::SafePyObject>(Py_NewRef(mode), c10::impl::getGlobalPyInterpreter()));
  }
}

}  // namespace fxx::compile
