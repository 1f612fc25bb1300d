#include "fxx/python/export/capture/subclasses.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/PyInterpreter.h>

#include "fxx/python/convert/values.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/tensors.h"

namespace fxx {

void append_unwrapped(const ModuleTree::Tensor& tensor, std::vector<ModuleTree::Tensor>& state) {
  const py::handle object = tensor.object;
  if (!has_python_dispatch(as_tensor(object)) || !py::hasattr(object, "__tensor_flatten__"))
    return state.push_back(tensor);
  const py::tuple flat = object.attr("__tensor_flatten__")();
  for (const py::handle name : py::list(flat[0])) {
    const py::object part = object.attr(name);
    if (!is_tensor(part)) continue;
    append_unwrapped(
        {InputKind::Buffer, tensor.persistent, tensor.path + '.' + name.cast<std::string>(), part},
        state);
  }
}

std::optional<Stack> call_subclass(Recorder& recorder, const Operator& op, c10::DispatchKeySet keys,
                                   const Stack& arguments) {
  constexpr auto kComposite = c10::DispatchKey::CompositeImplicitAutograd;
  const auto has_handler = [](const at::Tensor& tensor) {
    return tensor.key_set().has(c10::DispatchKey::Python) && !is_pytorchs_fake(tensor);
  };
  if (!keys.has(c10::DispatchKey::Python) || !any_tensor_in(arguments, has_handler))
    return std::nullopt;
  // Autocast would act on the operators of the handler, where in eager it acts on this one.
  if (keys.has_any(c10::autocast_dispatch_keyset))
    refuse(Reason::UnsupportedTensor, "a subclass under autocast");
  recorder.sensitivity().autocast = true;
  // The dispatcher would hide the calls of the handler from all keys above its own.
  Stack stack = arguments;
  if (op.handle().hasKernelForDispatchKey(kComposite)) {
    op.handle().callBoxedForDispatchKey(kComposite, stack);
  } else {
    (*getPyInterpreter())->dispatch(op.handle(), &stack);
  }
  return stack;
}

}  // namespace fxx
