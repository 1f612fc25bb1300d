// Handlers for modes, generators, checks, and functions that PyTorch runs in a way of its own.
#include <c10/util/ScopeExit.h>

#include "fxx/ir/refusal.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/export/handlers/handlers.h"
#include "fxx/python/export/handlers/interceptors.h"
#include "fxx/record/control_flow.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx::handlers {
namespace {

/// PyTorch builds its context managers from one another. Only the outermost is the program's.
thread_local bool changing_mode = false;

template <class Then>
py::object change_mode(Recorder& recorder, const Intercepted& call, const Then& then) {
  if (changing_mode) return call.proceed();
  recorder.modes().sync();
  const Sensitivity sensitivity = recorder.sensitivity();  // They look at the state to save it.
  changing_mode = true;
  const auto done = c10::make_scope_exit([] { changing_mode = false; });
  py::object result = call.proceed();
  recorder.sensitivity() = sensitivity;
  then(call.argument(0, "self"));
  return result;
}

/// The host of the recording that learns the shapes of an `autograd.Function`'s results.
class OpaqueBody final : public PythonHost {
 public:
  explicit OpaqueBody(std::string name) : name_(std::move(name)) {}
  [[noreturn]] void refuse_foreign_tensor() override { refuse(Reason::HiddenInput, name_); }

 private:
  std::string name_;
};

py::object run_unseen(Recorder& recorder, const Intercepted& call, const Stack& arguments,
                      const std::string& name) {
  py::tuple args(call.args.size());
  for (size_t i = 0; i < args.size(); ++i) {
    const py::handle arg = call.args[i];
    args[i] = is_tensor(arg) ? to_python(recorder.stand_in(as_tensor(arg))) : borrow(arg);
  }
  Graph scratch;
  OpaqueBody host(name);
  // The function will run again on real tensors, so nothing that it assumes here needs to hold.
  const ExprPool::Trial forgetful(*recorder.pool());
  Recorder body(scratch, host, recorder.pool());
  for_each_tensor(arguments,
                  [&](const at::Tensor& t) { body.pass_in("argument", recorder.stand_in(t)); });
  for (const c10::IValue& argument : arguments) {
    if (is_symbolic(argument)) body.pass_in("argument", argument);
  }
  py::object result = call.proceed(call.self, args);
  body.finish({to_ivalue(result)});  // Refuses a result that came from elsewhere.
  return result;
}

/// Records the operators of the function. Their own gradient is not the function's, so it is
/// barred.
py::object run_opened(Recorder& recorder, const Intercepted& call, const Stack& arguments) {
  const bool was_muted = std::exchange(recorder.modes().muted, true);
  const auto unmute = c10::make_scope_exit([&] { recorder.modes().muted = was_muted; });
  const py::object result = call.proceed();
  c10::List<at::Tensor> inputs;
  for_each_tensor(arguments, [&](const at::Tensor& input) { inputs.push_back(input); });
  const auto barred = [&](py::handle value) {
    const bool has_gradient =
        is_tensor(value) && (as_tensor(value).is_floating_point() || as_tensor(value).is_complex());
    return has_gradient ? dispatch("fxx::lost_custom_backward", {as_tensor(value), inputs})
                        : borrow(value);
  };
  if (!PyTuple_Check(result.ptr())) return barred(result);
  py::list results;
  for (const py::handle value : result) results.append(barred(value));
  return py::tuple(results);
}

/// The nodes that a gradient of `outputs` may flow back to.
ska::flat_hash_set<const Node*> differentiated(Recorder& recorder,
                                               const c10::List<at::Tensor>& outputs) {
  ska::flat_hash_set<const Node*> reached;
  std::vector<const Node*> todo;
  for (const at::Tensor& output : outputs) todo.push_back(recorder.node_of(output));
  while (!todo.empty()) {
    const Node* node = todo.back();
    todo.pop_back();
    const TensorSpec* spec = node != nullptr ? node->value.tensor() : nullptr;
    const bool carries =
        spec != nullptr ? spec->requires_grad : node != nullptr && node->value.items() != nullptr;
    if (!carries || !reached.insert(node).second) continue;
    for (const Use& use : node->inputs()) todo.push_back(use.value);
  }
  return reached;
}

bool assume(Recorder& recorder, py::handle condition) {
  const c10::IValue value = to_ivalue(condition);
  return (value.isBool() || value.isSymBool()) && recorder.assume(value.toSymBool());
}

bool is_from_data(py::handle number) {
  return is_symbolic_number(number) && !Symbolic::of(to_ivalue(number).toScalar()).expr()->example;
}

/// `min` or `max` of tensors that are alike gives one of them, as the branch of a `cond` does. Null
/// for other values.
py::object choose_tensor(Recorder& recorder, std::span<PyObject* const> values, bool is_max) {
  const auto is_alike = [&](py::handle value) {
    if (!is_tensor(value) || !is_plain(as_tensor(value))) return false;
    const at::Tensor& tensor = as_tensor(value);
    const at::Tensor& first = as_tensor(values[0]);
    return !has_symbolic_shape(tensor) && tensor.numel() == 1 && tensor.dim() == first.dim() &&
           tensor.dtype() == first.dtype() && tensor.device() == first.device();
  };
  const auto is_known = [&](py::handle value) {
    return recorder.literal_value(as_tensor(value)).has_value();
  };
  if (!std::ranges::all_of(values, is_alike) || std::ranges::all_of(values, is_known)) return {};
  at::Tensor best = as_tensor(values[0]);
  for (const py::handle value : values.subspan(1)) {
    const at::Tensor& other = as_tensor(value);
    const at::Tensor chosen =
        cond(
            is_max ? other.gt(best) : other.lt(best), [&](const Stack&) { return Stack{other}; },
            [&](const Stack&) { return Stack{best}; })[0]
            .toTensor();
    for (const at::Tensor& tensor : {best, other, chosen}) recorder.note_chosen(tensor);
    best = chosen;
  }
  return to_python(best);
}

}  // namespace

bool is_in_transform() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

py::object enter_grad_mode(Recorder& recorder, const Intercepted& call) {
  return change_mode(recorder, call, [&](py::handle block) {
    recorder.modes().entered(block.ptr(), Mode::grad());
  });
}

py::object enter_autocast(Recorder& recorder, const Intercepted& call) {
  return change_mode(recorder, call, [&](py::handle block) {
    recorder.modes().entered(block.ptr(), Mode::autocast(py::str(block.attr("device"))));
  });
}

py::object exit_mode(Recorder& recorder, const Intercepted& call) {
  return change_mode(recorder, call,
                     [&](py::handle block) { recorder.modes().exited(block.ptr()); });
}

py::object new_generator(Recorder& recorder, const Intercepted& call) {
  py::object generator = call.proceed();
  recorder.note_new_generator(to_ivalue(generator).toGenerator());
  return generator;
}

py::object seed(Recorder& /*recorder*/, const Intercepted& call) {
  const py::handle value = call.argument(0, "");
  if (!PyLong_Check(value.ptr())) return call.proceed();
  const auto bits = static_cast<int64_t>(PyLong_AsUnsignedLongLongMask(value.ptr()));
  dispatch("fxx::manual_seed", {to_ivalue(call.self), bits});
  return borrow(call.self);
}

py::object get_rng_state(Recorder& /*recorder*/, const Intercepted& call) {
  return dispatch("fxx::get_rng_state", {to_ivalue(call.self)});
}

py::object set_rng_state(Recorder& /*recorder*/, const Intercepted& call) {
  const py::handle state = call.argument(0, "");
  if (!is_tensor(state)) return call.proceed();
  dispatch("fxx::set_rng_state", {to_ivalue(call.self), as_tensor(state)});
  return borrow(call.self);
}

py::object apply_autograd_function(Recorder& recorder, const Intercepted& call) {
  // A `torch.func` transform calls `apply` again once it has unwrapped the arguments.
  if (is_in_transform()) return call.proceed();
  const std::string name = qualified_type_name(call.self) + ".apply";
  if (name == "torch.utils.checkpoint.CheckpointFunction.apply") {
    // It calls back into the model, and differs from a plain call only in its use of memory.
    return call.args[0](*call.args[py::slice(2, std::nullopt, std::nullopt)]);
  }
  Stack arguments;
  for (const py::handle arg : call.args) arguments.push_back(to_ivalue(arg));
  py::tuple keywords;
  if (call.kwargs) {
    keywords = py::tuple(borrow(call.kwargs));
    for (const py::handle key : keywords) arguments.push_back(to_ivalue(call.kwargs[key]));
  }
  if (recorder.host().opens_functions()) return run_opened(recorder, call, arguments);
  py::object result = run_unseen(recorder, call, arguments, name);
  // Not `cls.apply`: a subclass's own `apply` has already run, up to this very call.
  const py::object base = import_module("torch.autograd").attr("Function");
  py::object apply = base.attr("__dict__")["apply"].attr("__get__")(py::none(), call.self);
  recorder.record_call(std::make_shared<PythonFunction>(std::move(apply), keywords), arguments,
                       to_ivalue(result));
  if (recorder.has_symbols()) recorder.check_sizes({to_ivalue(result)});
  return result;
}

/// A `torch.func` transform differentiates above the recorder. Plain autograd works below it, so it
/// becomes a node that calls the engine when the graph runs.
py::object run_backward(Recorder& recorder, const Intercepted& call) {
  if (is_in_transform()) return call.proceed();
  const auto tensors = [&](size_t position) {
    c10::List<at::Tensor> list;
    for (const py::handle item : call.args[position]) {
      if (!is_tensor(item)) refuse(Reason::UnsupportedCall, "this form of 'torch.autograd.grad'");
      list.push_back(recorder.stand_in(as_tensor(item)));
    }
    return list;
  };
  const auto is_set = [&](size_t position) { return py::bool_(call.args[position]).cast<bool>(); };
  const c10::List<at::Tensor> outputs = tensors(0);
  const c10::List<at::Tensor> inputs = tensors(4);
  const bool allows_unused = is_set(5);
  const ska::flat_hash_set<const Node*> reached = differentiated(recorder, outputs);
  c10::List<bool> used;
  for (const at::Tensor& input : inputs)
    used.push_back(!allows_unused || reached.count(recorder.node_of(input)) > 0);
  py::list gradients =
      dispatch("fxx::autograd_grad", {outputs, tensors(1), inputs, used, is_set(2), is_set(3)});
  for (size_t i = 0; i < used.size(); ++i) {
    if (!used.get(i)) gradients.insert(i, py::none());
  }
  return py::tuple(gradients);
}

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

py::object check_condition(Recorder& recorder, const Intercepted& call) {
  const py::handle condition = call.argument(1, "cond");
  return condition && assume(recorder, condition) ? py::none() : call.proceed();
}

py::object assert_condition(Recorder& recorder, const Intercepted& call) {
  const py::handle condition = call.argument(0, "condition");
  const py::handle message = call.argument(1, "message");
  if (!condition || !message) return call.proceed();
  if (!is_tensor(condition)) return assume(recorder, condition) ? py::none() : call.proceed();
  return dispatch("aten::_assert_async.msg", {as_tensor(condition), std::string(py::str(message))});
}

/// PyTorch's own demands a base that is not negative, which `x ** 2` has no need of.
py::object float_power(Recorder& /*recorder*/, const Intercepted& call) {
  return call.args[0].attr("__float_pow__")(call.args[1]);
}

/// Python's `min` and `max` would compare, and so decide on sizes that can stay symbolic.
py::object extreme(Recorder& recorder, const Intercepted& call) {
  static const py::handle symbolic_int = import_forever("torch", "SymInt");
  const py::handle only = call.args.size() == 1 ? call.argument(0, "") : py::handle();
  const std::span<PyObject* const> values =
      items_of(only && (PyTuple_Check(only.ptr()) || PyList_Check(only.ptr())) ? only : call.args);
  if (!call.kwargs && values.size() >= 2 && is_tensor(values[0])) {
    if (py::object chosen = choose_tensor(recorder, values, call.patch.name() == "max"))
      return chosen;
  }
  const auto is_symbolic_int = [](py::handle value) { return is_instance(value, symbolic_int); };
  if (call.kwargs || values.size() < 2 || std::ranges::none_of(values, is_symbolic_int) ||
      !std::ranges::all_of(
          values, [&](PyObject* v) { return PyLong_CheckExact(v) || is_symbolic_int(v); })) {
    return call.proceed();
  }
  auto best = py::handle(values[0]).cast<py::object>();
  const py::object pick = import_module("torch").attr(("sym_" + call.patch.name()).c_str());
  for (const py::handle value : values.subspan(1)) best = pick(best, value);
  return best;
}

/// A size would be fixed, which a number from data cannot be.
py::object math_power(Recorder& /*recorder*/, const Intercepted& call) {
  const std::span<PyObject* const> given = items_of(call.args);
  if (call.kwargs || given.size() != 2 || std::ranges::none_of(given, is_from_data) ||
      std::ranges::any_of(given, is_tensor))
    return call.proceed();
  const py::object to_float = import_module("torch").attr("sym_float");
  return own(PyNumber_Power(to_float(call.args[0]).ptr(), to_float(call.args[1]).ptr(), Py_None));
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
