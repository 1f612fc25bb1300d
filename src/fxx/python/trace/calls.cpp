// What a session does before each call: it lets it run, or swaps the callee for a handler.
#include <algorithm>

#include "fxx/ir/words.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/model/channels.h"
#include "fxx/python/objects/attributes.h"
#include "fxx/python/trace/builder.h"
#include "fxx/python/trace/proxy.h"
#include "fxx/python/trace/session.h"

namespace fxx {
namespace {

using Handler = py::object(const py::tuple& context, const py::tuple& args, const py::dict& kwargs);

/// A Python callable that passes `context` to `kHandler` along with its arguments.
template <Handler kHandler, class... Context>
py::object callable(const Context&... context) {
  static constexpr PyCFunctionWithKeywords kEntry = [](PyObject* self, PyObject* args,
                                                       PyObject* kwargs) {
    return guarded([&] {
      return kHandler(borrow<py::tuple>(self), borrow<py::tuple>(args),
                      kwargs != nullptr ? borrow<py::dict>(kwargs) : py::dict());
    });
  };
  static PyMethodDef definition = {"traced", function_cast<PyCFunction>(kEntry),
                                   METH_VARARGS | METH_KEYWORDS, nullptr};
  return own(PyCFunction_New(&definition, py::make_tuple(context...).ptr()));
}

py::handle first_proxy(const py::tuple& args, const py::dict& kwargs) {
  const py::handle proxy = find_proxy(args);
  return proxy ? proxy : find_proxy(kwargs);
}

/// The context is a module. Without hooks, calling it comes to calling its `forward`.
py::object run_module(const py::tuple& context, const py::tuple& args, const py::dict& kwargs) {
  static const py::handle has_global_hooks =
      import_forever("torch.nn.modules.module", "_has_any_global_hook");
  const bool is_hooked = has_hooks(context[0], HookKind::Any) || py::bool_(has_global_hooks());
  const py::object function = context[0].attr(is_hooked ? "_call_impl" : "forward");
  const Stepper::Switch on(true);
  return call_python(function, args, kwargs);
}

/// The context is the tracer and a module.
py::object handle_module(const py::tuple& context, const py::tuple& args, const py::dict& kwargs) {
  return call_module(context[0], context[1], callable<run_module>(context[1]), args, kwargs);
}

/// The context is a function of torch.
py::object handle_torch(const py::tuple& context, const py::tuple& args, const py::dict& kwargs) {
  return record_torch_call(first_proxy(args, kwargs), context[0], args, kwargs);
}

/// The context is a Python handler and its first arguments.
py::object handle_in_python(const py::tuple& context, const py::tuple& args,
                            const py::dict& kwargs) {
  const Stepper::Switch off(false);
  return call_python(context[0],
                     py::object(context[py::slice(1, std::nullopt, std::nullopt)]) + args, kwargs);
}

/// These accept only some proxies, in some places, before they look for `__torch_function__`.
bool is_torch_builtin(py::handle function) {
  constexpr Words kModules("torch torch._C._nn torch._C._fft torch._C._linalg torch._C._special");
  if (!PyCFunction_Check(function.ptr())) return false;
  const py::handle module = reinterpret_cast<PyCFunctionObject*>(function.ptr())->m_module;
  return module && PyUnicode_Check(module.ptr()) &&
         kModules.contains(module.cast<std::string_view>());
}

/// Whether C code would look into a string that shows a proxy.
bool reads_text(const Step::CallOperands& call, py::handle receiver) {
  constexpr Words kPassOn("print write warn append add_note format join str repr isinstance");
  PyObject* callee = call.function.ptr();
  const bool is_native = PyCFunction_Check(callee) || Py_IS_TYPE(callee, &PyMethodDescr_Type) ||
                         (PyType_Check(callee) && !PyExceptionClass_Check(callee) &&
                          !PyFunction_Check(py::getattr(callee, "__init__", py::none()).ptr()));
  return is_native &&
         ((receiver && shows_proxy(receiver)) || std::ranges::any_of(call.values, shows_proxy)) &&
         !kPassOn.contains(call.function.attr("__name__").cast<std::string>());
}

bool is_autograd_function(py::handle receiver) {
  static const py::handle base = import_forever("torch.autograd", "Function");
  return PyType_Check(receiver.ptr()) && PyType_IsSubtype(as_type(receiver), as_type(base)) != 0;
}

py::int_ id_of(py::handle object) { return {reinterpret_cast<intptr_t>(object.ptr())}; }

}  // namespace

bool TraceSession::is_wrapped(py::handle function, py::handle globals) {
  auto entry = wrapped_.find(globals.ptr());
  if (entry == wrapped_.end()) {
    py::set functions = policy_.attr("wrapped_in")(globals);
    entry = wrapped_.emplace(globals.ptr(), std::pair(borrow(globals), std::move(functions))).first;
  }
  return !entry->second.second.empty() && entry->second.second.contains(id_of(function));
}

bool TraceSession::is_generator(py::handle receiver) const {
  return std::ranges::any_of(items_of(generators_),
                             [&](py::handle type) { return is_instance(receiver, type); });
}

void TraceSession::before_spread(Step& step) {
  const int depth = step.instruction().flag ? 1 : 0;
  if (!is_proxy(step.peek(depth))) return;
  const py::tuple call = policy_.attr("spread")(step.callee(), step.peek(depth));
  step.set_callee(call[0]);
  step.put(depth, call[1]);
}

void TraceSession::before_call(Step& step) {
  static const py::handle module_call =
      py::object(import_forever("torch.nn", "Module").attr("_call_impl")).release();
  static const py::handle call_name = interned("__call__");
  static const py::handle usual_call =
      py::object(import_forever("torch.nn", "Module").attr(call_name)).release();
  static const py::handle script_function = import_forever("torch._C", "ScriptFunction");
  static const py::handle getattr = import_forever("builtins", "getattr");
  static const py::handle intern = import_forever("sys", "intern");
  const Step::CallOperands call = step.call();
  const py::handle function = call.function;
  if (is_proxy(function)) return;
  if (is_module(function)) {
    // A class may have a `__call__` of its own. That gets to `_call_impl` in the end.
    if (_PyType_Lookup(Py_TYPE(function.ptr()), call_name.ptr()) == usual_call.ptr())
      step.set_callee(callable<handle_module>(tracer_, function));
    return;
  }
  if (function.is(module_call) && call.self)
    return step.set_callee(callable<handle_module>(tracer_, call.self));
  if (function.is(getattr) && step.instruction().op == Op::Call && call.values.size() >= 2 &&
      PyUnicode_CheckExact(call.values[1])) {
    before_load(step, call.values[0], intern(py::handle(call.values[1])));
  }
  const auto divert = [&](py::handle handler) {
    step.set_callee(callable<handle_in_python>(handler, policy_, step.callee()));
  };
  const auto listed = [](const py::dict& table, py::handle key) {
    return py::handle(PyDict_GetItem(table.ptr(), id_of(key).ptr()));
  };
  const auto policy_method = [this](const char* name) {
    return py::type::handle_of(policy_).attr(name);
  };

  const py::handle receiver = call.receiver();
  for (const py::handle key : {function, receiver}) {
    if (const py::handle handler = key ? listed(always_, key) : nullptr) return divert(handler);
  }
  if (const py::handle channel = channel_read_by(step)) {
    return step.set_callee(
        callable<handle_in_python>(policy_method("receive"), policy_, channel, step.callee()));
  }
  if (receiver && is_generator(receiver)) return divert(policy_method("draw"));
  if (has_texts_ && reads_text(call, receiver)) return divert(policy_method("call_with_texts"));
  if (std::ranges::none_of(call.values,
                           [](py::handle value) { return static_cast<bool>(find_proxy(value)); }))
    return;

  if (is_wrapped(function, step.frame().globals()) ||
      (PyFunction_Check(function.ptr()) &&
       is_wrapped(function, PyFunction_GET_GLOBALS(function.ptr())))) {
    return divert(policy_method("record_wrapped"));
  }
  if (const py::handle handler = listed(with_proxies_, function)) return divert(handler);
  if (is_torch_builtin(function)) return step.set_callee(callable<handle_torch>(function));
  if (is_instance(function, script_function)) return divert(policy_method("record_call"));
  if (!receiver) return;
  if (is_tensor(receiver) && !PyFunction_Check(function.ptr()))
    return divert(policy_method("call_tensor_method"));
  if (is_autograd_function(receiver) &&
      py::str("apply").equal(py::getattr(function, "__name__", py::none())))
    divert(policy_method("record_call"));
}

}  // namespace fxx
