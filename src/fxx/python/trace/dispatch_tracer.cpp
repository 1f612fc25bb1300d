#include "fxx/python/trace/dispatch_tracer.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/ScopeExit.h>

#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/tensors.h"

namespace fxx {

void DispatchTracer::bind_input(py::handle node, py::handle tensor) {
  bind(NodeObject::of(node).node, tensor, Source::Outside);
}

py::object DispatchTracer::node_for(py::handle tensor) {
  return GraphObject::of(graph_).wrap(*node_of(tensor));
}

bool DispatchTracer::is_literal(py::handle tensor) const {
  return source_of(as_tensor(tensor)) == Source::Literal;
}

DispatchTracer::Source DispatchTracer::source_of(const at::Tensor& tensor) const {
  const auto found = tensor.has_storage() ? sources_.find(storage_of(tensor)) : sources_.end();
  return found != sources_.end() ? found->second : Source::Outside;
}

const DispatchTracer::Callee& DispatchTracer::callee_of(py::handle function) {
  if (const auto known = callees_.find(function.ptr()); known != callees_.end())
    return known->second;
  const Target target = GraphObject::of(graph_).target_for(function);
  const Operator& op = *std::get<const Operator*>(target);
  py::object decomposition = borrow(PyDict_GetItem(decompositions_.ptr(), function.ptr()));
  // Only in inference mode does a composite operator come this far.
  if (!decomposition &&
      op.handle().hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
      !op.handle().hasKernelForDispatchKey(c10::DispatchKey::CPU))
    decomposition = function.attr("decompose");
  Callee callee{borrow(function), function.attr("_op"), decomposition, OperatorFacts(op)};
  return callees_.emplace(function.ptr(), std::move(callee)).first->second;
}

py::object DispatchTracer::dispatch(py::handle mode, py::handle function, const py::tuple& args,
                                    py::handle kwargs) {
  static const py::handle push = import_forever("torch._C", "_push_on_torch_dispatch_stack");
  const Callee& callee = callee_of(function);
  if (callee.facts.is_query || callee.facts.is_ignored)
    return call_python(callee.kernel, args, kwargs);
  if (callee.decomposition) {
    push(mode);
    const auto leave = c10::make_scope_exit([] { c10::impl::TorchDispatchModeTLS::pop_stack(); });
    py::object result = call_python(callee.decomposition, args, kwargs);
    if (result.ptr() != Py_NotImplemented) return result;
  }
  if (!callee.facts.is_literal) return record(callee, args, kwargs);
  // `torch.tensor(...)` makes a new tensor each time, so the graph must not hand out its own.
  static const Operator& copy = Operator::named("aten::lift_fresh_copy");
  bind(append(&copy, {add_constant(to_python(as_tensor(args[0]).clone()))}), args[0],
       Source::Literal);
  return args[0];
}

py::object DispatchTracer::record(const Callee& callee, const py::tuple& args, py::handle kwargs) {
  const OperatorFacts& facts = callee.facts;
  std::vector<at::Tensor> tensors;
  Arguments positional;
  Keywords named;
  for (const py::handle value : args) positional.push_back(argument(value, tensors));
  for (const auto [name, value] : kwargs ? borrow<py::dict>(kwargs) : py::dict())
    named.push_back({name.cast<std::string>(), argument(value, tensors)});
  const bool is_literal = facts.is_aten && !facts.is_random && !facts.is_unset &&
                          std::ranges::all_of(tensors, [&](const at::Tensor& tensor) {
                            return source_of(tensor) == Source::Literal;
                          });
  const auto is_constant = [&](const at::Tensor& tensor) {
    return bindings_.node_of(tensor)->opcode() == Opcode::GetAttr;
  };
  if (facts.reads_data && !is_literal && !options_.allows_values &&
      !std::ranges::all_of(tensors, is_constant)) {
    py::set_error(hooks().ExportError,
                  "this would fix the example's values in the graph. Keep them in tensors, or pass "
                  "tracing_mode='symbolic'");
    throw py::error_already_set();
  }

  Node* node = append(facts.op, std::move(positional), std::move(named));
  auto failure = c10::make_scope_exit([&] { graph().erase(*node); });
  const bool writes = !written_arguments(*node).empty();
  for (const at::Tensor& tensor : tensors) {
    if (options_.undoes && writes && is_plain(tensor) && source_of(tensor) == Source::Outside)
      undo_.save(tensor);
  }
  py::object result = call_python(callee.kernel, args, kwargs);
  failure.release();

  // What shares the memory of an argument has that argument's source.
  c10::SmallVector<std::pair<const c10::StorageImpl*, Source>, 4> given;
  for (const at::Tensor& tensor : tensors) {
    const Source source = source_of(tensor);
    const bool is_spoiled = writes && !is_literal && source == Source::Literal;
    if (tensor.has_storage())
      given.emplace_back(storage_of(tensor), is_spoiled ? Source::Computed : source);
  }
  bind(node, result, is_literal ? Source::Literal : Source::Computed);
  for (const auto& [storage, source] : given) sources_[storage] = source;
  if (facts.reads_data && !is_literal) check_value(node, result);
  return result;
}

/// The graph holds only for the value that the program has read.
void DispatchTracer::check_value(Node* node, py::handle result) {
  static const Operator& check = Operator::named("aten::_assert_scalar");
  append(&check, {append(Builtin::Eq, {node, to_constant(result)}),
                  c10::IValue("this tensor has another value than when it was traced")});
}

Argument DispatchTracer::argument(py::handle value, std::vector<at::Tensor>& tensors) {
  if (is_tensor(value)) {
    tensors.push_back(as_tensor(value));
    return node_of(value);
  }
  if (!PyList_CheckExact(value.ptr())) return to_constant(value);
  Sequence list{Sequence::Kind::List, {}};
  for (const py::handle item : items_of(value)) list.items.push_back(argument(item, tensors));
  return list;
}

Node* DispatchTracer::node_of(py::handle tensor) {
  if (Node* node = bindings_.node_of(as_tensor(tensor))) return node;
  Node* node = add_constant(tensor);
  bind(node, tensor, Source::Outside);
  return node;
}

Node* DispatchTracer::add_constant(py::handle tensor) {
  static const py::handle parameter = import_forever("torch.nn", "Parameter");
  const bool is_parameter = is_instance(tensor, parameter);
  const Text name(c10::str(is_parameter ? "_param_constant" : "_tensor_constant",
                           constant_counts_[is_parameter ? 1 : 0]++));
  constants[py::str(name.str())] = tensor;
  return graph().create(Opcode::GetAttr, node_name(name), name);
}

Node* DispatchTracer::append(Target target, Arguments args, Keywords kwargs) {
  Node* node = graph().call(std::move(target), std::move(args), std::move(kwargs));
  node->origin.site = locator_.now();
  return node;
}

void DispatchTracer::bind(Node* node, py::handle result, Source source) {
  if (is_tensor(result)) {
    const at::Tensor& tensor = as_tensor(result);
    bindings_.bind(tensor, node);
    if (tensor.has_storage()) sources_[storage_of(tensor)] = source;
    if (is_plain(tensor)) node->value = Value(TensorSpec::of(tensor));
  } else if (PyTuple_Check(result.ptr()) || PyList_Check(result.ptr())) {
    std::vector<Value> values;
    for (const py::handle item : items_of(result)) {
      Node* element = append(Builtin::GetItem, {node, c10::IValue(std::ssize(values))});
      bind(element, item, source);
      values.push_back(element->value);
    }
    node->value = Value(std::move(values));
  }
}

}  // namespace fxx
