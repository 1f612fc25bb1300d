// The part of the heap that knows torch function modes and tensor subclasses.
#include "fxx/python/compile/guards/torch_function.h"
#include "fxx/python/compile/heap/heap.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/shape/fake_tensor.h"

namespace fxx::compile {

void Heap::adopt_modes() {
  static const py::handle mode_at = import_forever("torch._C", "_get_function_stack_at");
  static const py::handle handler = interned("__torch_function__");
  static const py::handle device = interned("device");
  int64_t position = 0;
  for (const py::object& mode : function_modes()) {
    const Reg index = register_of(py::int_(position++));
    const Kind kind = adopt(mode, guards_.load_call(register_of(mode_at), {index}, {}))->kind;
    const py::handle attributes = instance_dict(mode, kind, /*make=*/true);
    if (attributes && entry(attributes, handler))
      throw Refusal(Reason::ActiveMode, "a mode whose __torch_function__ is not its class's");
    if (is_default_device(mode)) entry(attributes, device);
  }
}

Objects Heap::modes() {
  Objects modes = function_modes();
  // `torch.device` makes its mode in C.
  for (const py::object& mode : modes) {
    if (find(mode) == nullptr && is_default_device(mode)) note_fresh(mode);
  }
  return modes;
}

bool Heap::adopt_wrapper(const Outer& outer) {
  const RealRecorder::CallPolicyGuard unrecorded(recorder_, RealRecorder::CallPolicy::Ignore);
  const FunctionStateGuard unseen(at::impl::ALL_DISABLED);
  py::object metadata = hooks().wrapper_metadata(outer.object);
  if (metadata.is_none()) return false;
  wrappers_.emplace_back(&outer, std::move(metadata));
  return true;
}

void Heap::guard_wrappers() {
  for (const auto& [outer, metadata] : wrappers_) {
    if (!recorder_.is_input(as_tensor(outer->object))) continue;
    const Reg check = guards_.load_constant(hooks().has_metadata);
    guards_.check_equal(guards_.load_call(check, {outer->reg, guards_.load_constant(metadata)}, {}),
                        Py_True);
  }
}

bool Heap::is_new_wrapper(py::handle object) const {
  return is_tensor(object) && has_python_dispatch(as_tensor(object)) && find(object) == nullptr;
}

}  // namespace fxx::compile
