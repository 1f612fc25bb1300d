// Handlers for `autograd.Function` and `torch.autograd.grad`.
#include <c10/util/ScopeExit.h>

#include "fxx/ir/refusal.h"
#include "fxx/python/convert/signature.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/export/handlers/handlers.h"
#include "fxx/python/export/handlers/interceptors.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx::handlers {
namespace {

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
  std::vector<const Node*> pending;
  for (const at::Tensor& output : outputs) pending.push_back(recorder.node_of(output));
  while (!pending.empty()) {
    const Node* node = pending.back();
    pending.pop_back();
    const TensorSpec* spec = node != nullptr ? node->value.tensor() : nullptr;
    const bool carries =
        spec != nullptr ? spec->requires_grad : node != nullptr && node->value.items() != nullptr;
    if (!carries || !reached.insert(node).second) continue;
    for (const Use& use : node->inputs()) pending.push_back(use.value);
  }
  return reached;
}

}  // namespace

bool is_in_transform() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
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

}  // namespace fxx::handlers
