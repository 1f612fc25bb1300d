// Handlers for functions that PyTorch runs in a way of its own.
#include "fxx/ir/refusal.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/export/handlers/handlers.h"
#include "fxx/shape/infer.h"

namespace fxx::handlers {

py::object fake_context(const Intercepted& call) {
  return Inference::current() != nullptr ? hooks().FakeContext() : call.proceed();
}

/// Once warm, TorchScript runs fused kernels and wires up autograd by itself, all out of sight. Its
/// bare interpreter makes plain dispatcher calls.
py::object call_script(Recorder& recorder, const Intercepted& call) {
  const py::tuple prepared =
      hooks().script_graph(call.args, call.kwargs ? call.kwargs : py::none());
  const auto uses = [&](const char* kind) { return !prepared[0].attr("findNode")(kind).is_none(); };
  for (const char* kind : {"prim::SetAttr", "aten::manual_seed", "aten::storage_offset"}) {
    if (uses(kind)) refuse(Reason::UnsupportedCall, c10::str("TorchScript that uses ", kind));
  }
  recorder.sensitivity().include({.strides = uses("aten::stride") || uses("aten::is_contiguous"),
                                  .autocast = uses("prim::dtype")});
  return import_module("torch._C").attr("_jit_interpret_graph")(*prepared);
}

/// Higher-order operators call this, and may only just have imported Dynamo, with no stance set.
py::object compile_function(Recorder& /*recorder*/, const Intercepted& call) {
  const py::handle function = call.argument(0, "model");
  return function && PyFunction_Check(function.ptr()) ? borrow(function) : call.proceed();
}

py::object disabled(Recorder& /*recorder*/, const Intercepted& /*call*/) {
  return py::bool_(false);
}

py::object unsupported(Recorder& /*recorder*/, const Intercepted& call) {
  refuse(Reason::UnsupportedCall, "a call of '" + call.patch.name() + "'");
}

}  // namespace fxx::handlers
