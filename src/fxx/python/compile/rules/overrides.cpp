#include "fxx/python/compile/rules/overrides.h"

#include "fxx/ir/words.h"
#include "fxx/python/convert/values.h"
#include "fxx/shape/fake_tensor.h"

namespace fxx::compile {
namespace {

/// PyTorch picks the overload and the handler by the classes of the arguments and of their items.
void know_argument(RuleContext& context, py::handle value) {
  if (is_atom(value)) return;
  const Kind kind = context.heap.kind_of(value);
  if (kind == Kind::Tensor) context.access.require_tensor(value);
  if (kind != Kind::List && kind != Kind::Tuple) return;
  context.access.iterate(value);
  for (const py::handle item : items_of(value)) context.heap.kind_of(item);
}

/// The graph has an alias, which gets its class only if Python is to see it.
py::object as_subclass(RuleContext& context, Call& call, const Rule& rule) {
  if (context.heap.phase() != Phase::Program) return context.run(call);
  if (!is_tensor(call[0]) || !is_plain_subclass(call[1]) || has_python_dispatch(as_tensor(call[0])))
    return unknown(context, call, rule);
  py::object result = pure(context, call, rule);
  if (!call[1].is(tensor_type())) context.reconstructor.note_subclassed(result);
  return result;
}

py::object make_subclass(RuleContext& context, Call& call, const Rule& rule) {
  return is_plain_subclass(call[0]) ? opaque(context, call, rule)
                                    : unknown_computation(context, call, rule);
}

py::object override_scope(RuleContext& context, Call& call, const Rule& rule) {
  return is_override_scope(context.heap, call[0]) ? context.run(call)
                                                  : unknown(context, call, rule);
}

py::object give_mode(RuleContext& context, Call& call, const Rule& rule) {
  context.heap.modes();
  return pure(context, call, rule);
}

constexpr std::string_view kScopes =
    "torch._C.DisableTorchFunctionSubclass torch._C.DisableTorchFunction torch.device";

constexpr auto kOverrideRules = std::to_array<Rule>({
    Rule{"torch._C.TensorBase", "as_subclass", as_subclass}.needs(2),
    Rule{"torch._C.TensorBase", "_make_subclass", make_subclass}.needs(1),
    {"torch._C.TensorBase", "_make_wrapper_subclass", unknown_computation},

    {"new", "torch._C.DisableTorchFunctionSubclass torch._C.DisableTorchFunction", pure},
    {kScopes, "__enter__ __exit__", override_scope},
    {"torch._C", "_pop_torch_function_stack _get_function_stack_at", give_mode},
    // `TorchState` guards what these read, and a cache entry leaves the stack as they do.
    {"torch._C",
     "_push_on_torch_function_stack _len_torch_function_stack _is_torch_function_mode_enabled "
     "_is_torch_function_enabled _is_torch_function_all_disabled _has_torch_function_unary "
     "_has_torch_function_variadic _peek_should_skip_torch_function",
     pure, Read::Stored},
    {"torch._C", "_has_torch_function", pure, Read::Iterated},
});

}  // namespace

std::span<const Rule> override_rules() { return kOverrideRules; }

py::object call_override(RuleContext& context, const Call& call) {
  context.attempt([&] {
    for (const py::object& value : call.values) know_argument(context, value);
  });
  const size_t before = context.notes.override_calls;
  context.notes.returns_to_program = true;
  py::object result = context.run(call);
  if (context.notes.override_calls == before)
    context.refuse(Reason::UnknownCall, describe_callee(call));
  return result;
}

bool is_unobserved(py::handle value) {
  return !is_tensor(value) ||
         (!has_torch_function(value) && !has_python_dispatch(as_tensor(value)));
}

py::object call_past_modes(RuleContext& context, const Call& call) {
  const Objects modes = function_modes();
  if (modes.empty() || !std::ranges::all_of(modes, is_default_device) || call.count() < 2)
    return {};
  const FunctionStateGuard without_modes(TorchFunctionTLS::get_disabled_state());
  context.note_progress();  // No segment may begin while they are gone.
  Call inner = call.to(call[0]);
  inner.values.erase(inner.values.begin(), inner.values.begin() + 2);
  return context.perform(std::move(inner));
}

bool is_override_scope(const Heap& heap, py::handle manager) {
  // One that began before a break would put back what it found at that time.
  return manager && Words(kScopes).contains(Py_TYPE(manager.ptr())->tp_name) &&
         heap.find(manager) == nullptr;
}

bool is_plain_subclass(py::handle type) {
  static const py::handle dispatch = interned("__torch_dispatch__");
  PyTypeObject* tensor = as_type(tensor_type());
  return PyType_Check(type.ptr()) && PyType_IsSubtype(as_type(type), tensor) != 0 &&
         as_type(type)->tp_basicsize == tensor->tp_basicsize &&
         _PyType_Lookup(as_type(type), dispatch.ptr()) == _PyType_Lookup(tensor, dispatch.ptr());
}

bool is_wrapper_class(py::handle type) {
  static const py::handle flatten = interned("__tensor_flatten__");
  return PyType_IsSubtype(as_type(type), as_type(tensor_type())) != 0 && !is_plain_subclass(type) &&
         _PyType_Lookup(as_type(type), flatten.ptr()) != nullptr;
}

bool is_wrapper_state(RuleContext& context, py::handle object, py::handle name) {
  if (context.heap.phase() != Phase::Program || !context.heap.is_new_wrapper(object) ||
      !PyUnicode_CheckExact(name.ptr()))
    return false;
  const py::handle in_class = context.heap.class_attribute(py::type::handle_of(object), name);
  return !in_class || own_attribute(object, name) ||
         (Py_TYPE(in_class.ptr())->tp_descr_set != nullptr &&
          in_class.ptr() != _PyType_Lookup(as_type(tensor_type()), name.ptr()));
}

bool delegate_wrapper_attribute(RuleContext& context, Step& step) {
  static const py::handle get_attribute = import_forever("builtins", "getattr");
  static const py::handle holder = import_forever("types", "SimpleNamespace");
  const py::handle name = step.code().name(step.instruction().arg);
  if (!is_wrapper_state(context, step.peek(), name)) return false;
  Call call(get_attribute, std::array{step.peek().ptr(), name.ptr()});
  call.is_helper = true;
  // The instruction reads it from there, so that a property runs only once.
  py::object stand_in = holder();
  py::setattr(stand_in, name, repeat_in_graph(context, call));
  step.put(0, std::move(stand_in));
  return true;
}

}  // namespace fxx::compile
