// `backward()` inside a graph. The node runs libtorch's engine, which accumulates into `grad` as
// ever, and gives each leaf's `grad` as a result. So clipping and the optimizer join the graph.
//
// That needs all the leaves to be known. They are if the graph itself has made the whole history,
// from operators whose derivatives run no code of the user's.
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include "fxx/python/compile/guards/torch_function.h"
#include "fxx/python/compile/rules/rules.h"
#include "fxx/python/convert/values.h"

namespace fxx::compile {
namespace {

bool is_leaf_without_hooks(py::handle object) {
  namespace impl = torch::autograd::impl;
  const at::Tensor& tensor = as_tensor(object);
  if (!tensor.is_leaf()) return false;
  if (!impl::hooks(tensor).empty() || impl::post_acc_grad_hooks(tensor) != nullptr) return false;
  const auto accumulator = impl::try_get_grad_accumulator(tensor);
  return !accumulator || (accumulator->pre_hooks().empty() && accumulator->post_hooks().empty());
}

py::tuple as_tuple(const Objects& objects) { return actions::tuple(pointers_to(objects)); }

/// `assigned` has tensors and their gradients by turns.
py::tuple run_backward(const py::tuple& assigned, const py::tuple& leaves, py::handle function,
                       const py::args& args, const py::kwargs& kwargs) {
  const Stepper::Switch off(false);
  for (size_t i = 0; i < assigned.size(); i += 2)
    actions::set_gradient(items_of(assigned).subspan(i));
  call_python(function, args, kwargs);
  Objects gradients;
  std::ranges::transform(items_of(leaves), std::back_inserter(gradients), gradient_of);
  return as_tuple(gradients);
}

bool creates_graph(const Call& call) {
  constexpr size_t kPosition = 3;
  py::handle flag = call[kPosition];
  for (size_t i = call.count(); i < call.values.size(); ++i) {
    if (text_of(call.keyword_of(i)) == "create_graph") flag = call.values[i];
  }
  return flag && flag.ptr() != Py_False;
}

void require_plain_history(RuleContext& context, const Call& call) {
  const auto require = [](bool condition, std::string_view otherwise) {
    if (!condition) throw Refusal(Reason::Backward, otherwise);
  };
  require(!creates_graph(call), "it keeps their history");
  require(!context.heap.has_subclasses() && context.recorder.overridden().empty() &&
              TorchFunctionTLS::stack_len() == 0 && !TorchState().has_saving_hooks(),
          "a subclass, a mode or a hook takes part in it");
  size_t python_calls = 0;
  for (const Node& node : context.recorder.graph().nodes()) {
    const Operator* op = operator_of(node);
    require(op == nullptr || op->path().starts_with("aten.") || op->path().starts_with("fxx."),
            "it passes through a custom operator");
    if (node.is_call() && op == nullptr && !builtin_of(node)) ++python_calls;
  }
  require(python_calls == context.notes.backward_calls, "it may pass through Python code");
}

/// Guards them, and what their `grad` has been until now.
Objects guard_leaves(RuleContext& context, const Call& call) {
  static const py::handle test =
      py::cpp_function(is_leaf_without_hooks, py::name("is_leaf_without_hooks")).release();
  static const py::handle descriptor =
      _PyType_Lookup(as_type(tensor_type()), interned("grad").ptr());
  Guards& guards = context.heap.guards();
  const auto take_in = [&](py::handle value) {
    if (is_tensor(value)) context.recorder.node_of(as_tensor(value));
  };
  for (const py::object& value : call.values) {
    context.access.inspect(value);
    take_in(value);
    if (PyList_Check(value.ptr()) || PyTuple_Check(value.ptr()))
      std::ranges::for_each(items_of(value), take_in);
  }
  Objects leaves;
  for (const RealRecorder::Input& input : context.recorder.inputs()) {
    if (input.source && input.tensor.defined() && input.tensor.requires_grad())
      leaves.push_back(to_python(input.tensor));
  }
  if (!std::ranges::all_of(leaves, is_leaf_without_hooks))
    throw Refusal(Reason::Backward, "a parameter has hooks, or the forward pass began earlier");
  const Reg callee = guards.load_constant(test);
  for (const py::object& leaf : leaves) {
    guards.check_equal(guards.load_call(callee, {context.heap.register_of(leaf)}, {}), Py_True);
    if (context.side_effects.has_first_gradient(leaf)) context.heap.probe(leaf, descriptor);
  }
  return leaves;
}

/// A new one is laid out like its leaf, and an old one stays as it is.
Sizing sizing_of_gradient(const RealRecorder& recorder, const at::Tensor& leaf) {
  const Sizing own = recorder.sizing_of(leaf);
  return leaf.grad().defined() ? std::max(own, recorder.sizing_of(leaf.grad())) : own;
}

}  // namespace

py::object backward(RuleContext& context, Call& call, const Rule& rule) {
  static const py::handle run = py::cpp_function(run_backward, py::name("backward")).release();
  if (context.heap.phase() != Phase::Program) return unknown(context, call, rule);
  Call whole = call.to(run);
  Objects leaves;
  std::vector<Sizing> sizings;
  const bool is_captured = context.attempt([&] {
    require_plain_history(context, call);
    leaves = guard_leaves(context, call);
    for (const py::object& leaf : leaves)
      sizings.push_back(sizing_of_gradient(context.recorder, as_tensor(leaf)));
    context.recorder.commit("backward()");
    context.note_progress();  // From here on, only the node would assign the gradients.
    Objects assigned;
    for (const py::object& tensor : context.side_effects.hand_over_gradients(leaves))
      assigned.insert(assigned.end(), {tensor, gradient_of(tensor)});
    context.heap.adopt_known(run);
    context.heap.adopt_known(call.callee);
    whole.values.insert(whole.values.begin(), {as_tuple(assigned), as_tuple(leaves), call.callee});
  });
  if (!is_captured) return context.run(call);
  ++context.notes.backward_calls;
  repeat_in_graph(context, whole);
  context.attempt([&] {
    for (size_t i = 0; i < leaves.size(); ++i) {
      if (const at::Tensor& gradient = as_tensor(leaves[i]).grad(); gradient.defined())
        context.recorder.set_sizing(gradient, sizings[i]);
    }
  });
  return py::none();
}

}  // namespace fxx::compile
