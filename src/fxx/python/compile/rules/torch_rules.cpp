// The rules for PyTorch's C functions, and the builtins that become operators on tensors.
#include <c10/util/ScopeExit.h>

#include "fxx/python/compile/numbers/arithmetic.h"
#include "fxx/python/compile/numbers/boxes.h"
#include "fxx/python/compile/rules/overrides.h"
#include "fxx/python/compile/rules/rules.h"
#include "fxx/python/compile/rules/support.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"

namespace fxx::compile {
namespace {

/// Whether an operator could have given it.
bool is_made_of_tensors(py::handle result) {
  if (!PyTuple_Check(result.ptr()) && !PyList_Check(result.ptr()))
    return is_tensor(result) || result.is_none();
  return std::ranges::all_of(items_of(result), is_made_of_tensors);
}

bool are_literals(const RuleContext& context, const Call& call) {
  return std::ranges::all_of(call.values, [&](py::handle value) {
    return is_tensor(value) ? context.recorder.is_literal(as_tensor(value)) : !holds_tensor(value);
  });
}

/// It asks what guards have settled, or converts a tensor that may need no converting.
py::object tensor_fact(RuleContext& context, Call& call, const Rule& rule) {
  py::object result = pure(context, call, rule);
  if (is_tensor(result) && context.heap.phase() == Phase::Program)
    context.attempt([&] { context.recorder.follow_requires_grad(as_tensor(result)); });
  return result;
}

bool has_fixed_sizes(const RuleContext& context, py::handle value) {
  return !is_tensor(value) || context.heap.phase() != Phase::Program ||
         context.recorder.sizing_of(as_tensor(value)) == Sizing::Fixed;
}

/// `result` is what a method has told about the layout of a tensor.
py::object track_layout(RuleContext& context, const Call& call, py::object result) {
  static const Operator& stride = Operator::named("aten::sym_stride.int");
  static const Operator& is_contiguous = Operator::named("aten::sym_is_contiguous");
  const py::object held_name = call.callee.attr("__name__");
  const std::string_view name = text_of(held_name);
  const py::handle tensor = call.values[0];
  Numbers& numbers = context.numbers;
  if (name == "numel" || name == "nelement") return numbers.element_count(tensor);
  if (name == "is_contiguous") {
    Arguments format;
    if (call.values.size() > 1) format.push_back(to_constant(call.values[1]));
    return numbers.measure(is_contiguous, tensor, std::move(format), result);
  }
  const auto at = [&](int64_t dim) {
    const int64_t d = dim < 0 ? dim + as_tensor(tensor).dim() : dim;
    return name == "size" ? numbers.size(tensor, d)
                          : numbers.measure(stride, tensor, {c10::IValue(d)},
                                            py::int_(as_tensor(tensor).stride(d)));
  };
  if (!PyTuple_Check(result.ptr())) return at(call.values[1].cast<int64_t>());
  auto* tuple = reinterpret_cast<PyTupleObject*>(result.ptr());
  for (int64_t d = 0; d < Py_SIZE(tuple); ++d) Py_SETREF(tuple->ob_item[d], at(d).release().ptr());
  return result;
}

py::object tensor_size(RuleContext& context, Call& call, const Rule& rule) {
  py::object result = tensor_fact(context, call, rule);
  if (!call.values.empty() && !has_fixed_sizes(context, call.values[0]))
    context.attempt([&] { result = track_layout(context, call, result); });
  return result;
}

/// PyTorch calls no operator for a tensor that happens to be contiguous.
py::object make_contiguous(RuleContext& context, Call& call, const Rule& rule) {
  if (has_fixed_sizes(context, call[0])) return tensor_fact(context, call, rule);
  const Argument format = call.values.size() == 1 ? Argument(c10::MemoryFormat::Contiguous)
                                                  : to_constant(call.values.back());
  const auto* known = std::get_if<c10::MemoryFormat>(&format);
  if (known == nullptr || call.count() != 1 || call.values.size() > 2)
    return tensor_fact(context, call, rule);  // It raises.
  return to_python(at::_ops::contiguous::call(as_tensor(call[0]), *known));
}

/// Null if the function has no use for boxes.
py::object run_boxed(RuleContext& context, const Call& call) {
  const size_t before = context.recorder.call_count();
  const Boxing boxing(context);
  Call boxed = call;
  for (py::object& value : boxed.values) value = boxing.box(value);
  try {
    py::object result = context.run(boxed);
    return result.ptr() != Py_NotImplemented ? result : py::object();
  } catch (const py::error_already_set& error) {
    if (context.recorder.call_count() > before || !error.matches(PyExc_Exception)) throw;
    return {};
  }
}

py::object run_with_numbers(RuleContext& context, Call& call, const Rule& rule) {
  const auto is_tracked = [&](py::handle value) {
    return context.numbers.find(value) != nullptr || context.numbers.is_in(value);
  };
  const bool is_read = context.heap.phase() == Phase::Program && context.attempt([&] {
    read_arguments(context, call, Read::DeepButNumbers, rule.reads[0] == Read::Stored ? 1 : 0);
  });
  if (!is_read) return tensor_fact(context, call, rule);
  py::object result =
      std::ranges::any_of(call.values, is_tracked) ? run_boxed(context, call) : context.run(call);
  if (!result) return tensor_fact(context, call, rule);
  if (is_tensor(result))
    context.attempt([&] { context.recorder.follow_requires_grad(as_tensor(result)); });
  return result;
}

bool holds_scalar_tensor(py::handle value) {
  if (PyList_CheckExact(value.ptr()) || PyTuple_CheckExact(value.ptr())) {
    return std::ranges::any_of(items_of(value), [](py::handle item) {
      return is_tensor(item) && as_tensor(item).dim() == 0;
    });
  }
  return is_tensor(value) && as_tensor(value).dim() == 0;
}

/// The only place where a call has `tensor`, now with its value as a tracked number.
bool put_number(RuleContext& context, Call& call, const at::Tensor& tensor) {
  const py::object object = to_python(tensor);
  py::object* place = nullptr;
  int64_t uses = 0;
  for (py::object& value : call.values) {
    const bool is_list = !is_tensor(value) && holds_scalar_tensor(value);
    const int64_t count =
        is_list ? std::ranges::count(items_of(value), object.ptr()) : value.is(object);
    if (count > 0) place = &value;
    uses += count;
  }
  py::object number;
  if (uses == 1) context.attempt([&] { number = read_number(context, object); });
  if (!number) return false;
  if (place->is(object)) {
    *place = std::move(number);
    return true;
  }
  py::list items;
  for (const py::handle item : items_of(*place)) items.append(item.is(object) ? number : item);
  *place = py::tuple(items);
  return true;
}

/// Where PyTorch would take the value of a tensor, the call is cut short and made again.
py::object run_with_scalars(RuleContext& context, Call& call, const Rule& rule) {
  while (context.heap.phase() == Phase::Program && RuleContext::current() != nullptr &&
         std::ranges::any_of(call.values, holds_scalar_tensor)) {
    at::Tensor scalar;
    try {
      const auto done = c10::make_scope_exit([&] { context.recorder.parsed_scalar = nullptr; });
      context.recorder.parsed_scalar = &scalar;
      return run_with_numbers(context, call, rule);
    } catch (const py::error_already_set&) {
      if (!scalar.defined()) throw;
    }
    if (!put_number(context, call, scalar)) break;
  }
  return run_with_numbers(context, call, rule);
}

/// All that it does must pass through the dispatcher, so one that calls no operator is unknown.
py::object tensor_operation(RuleContext& context, Call& call, const Rule& rule) {
  const size_t before = context.recorder.call_count();
  py::object result = run_with_scalars(context, call, rule);
  if (context.heap.phase() != Phase::Program) return result;
  context.attempt([&] {
    const bool dispatched = context.recorder.call_count() > before;
    if (!dispatched && result.ptr() != Py_NotImplemented)
      throw Refusal(Reason::UnknownCall, describe_callee(call));
    if (dispatched && !is_made_of_tensors(result) && !are_literals(context, call))
      throw Refusal(Reason::ReadsData, describe_callee(call));
  });
  return result;
}

py::object reads_data(RuleContext& context, Call& call, const Rule& rule) {
  if (context.heap.phase() != Phase::Program) return unknown_computation(context, call, rule);
  if (!are_literals(context, call)) context.refuse(Reason::ReadsData, describe_callee(call));
  if (context.recorder.literals_vary()) context.attempt([&] { context.numbers.pin_inputs(); });
  return pure(context, call, rule);
}

py::object to_number(RuleContext& context, Call& call, const Rule& rule) {
  py::object number = compute(context, call);
  return number ? number : reads_data(context, call, rule);
}

py::object to_list(RuleContext& context, Call& call, const Rule& rule) {
  constexpr int64_t kMostItems = 1024;
  const bool takes_items = !context.may_break() && context.heap.phase() == Phase::Program &&
                           !are_literals(context, call) && as_tensor(call[0]).numel() <= kMostItems;
  return takes_items ? context.perform_with(hooks().tolist, call) : reads_data(context, call, rule);
}

/// `torch.tensor` and its like read the tensors in a list where the dispatcher does not see it.
py::object from_data(RuleContext& context, Call& call, const Rule& rule) {
  const py::handle from_parts = hooks().tensor_from_parts;
  const auto is_nested = [](py::handle value) { return !is_tensor(value) && holds_tensor(value); };
  if (call[0] && is_numpy_data(context, call[0])) return call_numpy(context, call, rule);
  const bool has_parts = call[0] && !is_tensor(call[0]) && !PyType_Check(call.callee.ptr());
  bool has_tensors = false;
  bool has_numbers = false;
  context.attempt([&] {
    if (has_parts && PyList_Check(call[0].ptr())) context.access.iterate(call[0]);
    has_tensors = std::ranges::any_of(call.values, is_nested);
    has_numbers = has_parts && holds_tracked(context, call[0]);
  });
  if (!(has_tensors || has_numbers) || context.heap.phase() != Phase::Program)
    return tensor_fact(context, call, rule);
  if (!has_parts || !(has_numbers || is_nested(call[0]))) return reads_data(context, call, rule);
  context.attempt([&] { context.heap.adopt_known(from_parts); });
  return context.perform(call.to(from_parts));
}

/// Modes are asked about these, but not the subclass of the data.
py::object make_tensor(RuleContext& context, Call& call, const Rule& rule) {
  return has_torch_function(Values()) ? overridable<from_data>(context, call, rule)
                                      : from_data(context, call, rule);
}

/// An instance of a subclass would come back from the graph as a plain tensor.
py::object new_tensor(RuleContext& context, Call& call, const Rule& rule) {
  if (call[1].is(tensor_type())) return from_data(context, call, rule);
  return is_plain_subclass(call[1]) ? opaque(context, call, rule) : unknown(context, call, rule);
}

void note_all_fresh(Heap& heap, py::handle object) {
  const Kind kind = heap.kind_of(object);
  if (!is_container(kind)) return;
  heap.note_fresh(object);
  for (const py::object& part : contents_of(object, kind)) note_all_fresh(heap, part);
}

/// It sorts tensors into new containers, by what guards have settled.
py::object group_tensors(RuleContext& context, Call& call, const Rule& rule) {
  py::object groups = pure(context, call, rule);
  context.attempt([&] { note_all_fresh(context.heap, groups); });
  return groups;
}

template <int kChange>
py::object nest_autocast(RuleContext& context, Call& call, const Rule& /*rule*/) {
  if (context.heap.phase() == Phase::Program) context.notes.autocast_nesting += kChange;
  return context.run(call);
}

/// `TorchState` guards these flags, and refuses a segment that leaves one changed.
py::object choose_attention(RuleContext& context, Call& call, const Rule& rule) {
  if (context.heap.phase() != Phase::Program) return unknown(context, call, rule);
  py::object result;
  context.attempt([&] { context.note_doubt(py::none()); });
  context.recorder.record_settings([&] { result = pure(context, call, rule); });
  return result;
}

/// The graph cannot enter inference mode, but Python can for it. pybind11 calls the C functions of
/// a class through their names alone.
py::object context_method(RuleContext& context, Call& call, const Rule& rule) {
  const bool is_inference = has_type(call[0], "torch._C._InferenceMode");
  // One that began before a break would put back the dispatch keys of that time.
  return is_inference && context.heap.find(call[0]) == nullptr ? opaque(context, call, rule)
                                                               : unknown(context, call, rule);
}

constexpr std::string_view kTensorOrTorch = "torch._C.TensorBase torch._C._VariableFunctionsClass";

using enum Read;

constexpr auto kTorchRules = std::to_array<Rule>({
    {kTensorOrTorch, "size numel nelement stride is_contiguous", overridable<tensor_size>},
    {kTensorOrTorch, "contiguous", overridable<make_contiguous>},
    {kTensorOrTorch,
     "dim ndimension element_size get_device has_names is_floating_point is_complex is_signed "
     "is_conj is_neg is_inference result_type promote_types can_cast is_same_size to type type_as "
     "cpu cuda xpu float double half bfloat16 int long short char byte bool cfloat cdouble "
     "requires_grad_ cudnn_is_acceptable",
     overridable<tensor_fact>},
    {kTensorOrTorch, "tensor as_tensor asarray", make_tensor},
    {kTensorOrTorch, "new_tensor new", overridable<from_data>},
    {kTensorOrTorch, "item __int__ __long__ __float__ __index__", overridable<to_number>},
    {kTensorOrTorch, "tolist", overridable<to_list>},
    {kTensorOrTorch, "__bool__ __complex__ equal allclose is_nonzero", overridable<reads_data>},
    {kTensorOrTorch, "numpy from_numpy", call_numpy},
    {kTensorOrTorch,
     "apply_ map_ map2_ backward frombuffer "
     "from_file set_ pin_memory record_stream data_ptr untyped_storage storage_offset",
     unknown},
    Rule{kTensorOrTorch, "__new__", new_tensor}.needs(2),
    {"torch._C._LegacyVariableBase", "__new__", opaque},
    {kTensorOrTorch, "retain_grad", opaque_change},
    {kTensorOrTorch,
     "__add__ __sub__ __mul__ __truediv__ __floordiv__ __mod__ __pow__ __and__ __or__ __xor__ "
     "__lshift__ __rshift__ __radd__ __rmul__ __rand__ __ror__ __rxor__ __iadd__ __isub__ __imul__ "
     "__ior__ __iand__ __ixor__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__ *",
     overridable<tensor_operation>},
    {"torch._C._PyObjectDispatchFunc", "__call__", overridable<tensor_operation>, {Stored, Deep}},
    {"torch._C._nn", "_parse_to", pure},
    {"torch._C._nn torch._C._fft torch._C._linalg torch._C._special torch._ops", "*",
     overridable<tensor_operation>},
    {"new",
     "torch.FloatTensor torch.DoubleTensor torch.LongTensor torch.IntTensor "
     "torch.BoolTensor",
     from_data},
    {"new", "torch.device torch.finfo torch.iinfo", pure, DeepItems},
    {"new", "torch.return_types.*", pure, Iterated},
    {"torch.Size", "numel", numeric},
    {"torch._C._distributed", "is_shard is_replicate is_partial", pure},

    // `TorchState` guards these, and the recorder sees the changes.
    {"torch._C",
     "is_grad_enabled _set_grad_enabled is_inference_mode_enabled get_default_dtype "
     "is_autocast_enabled set_autocast_enabled get_autocast_dtype set_autocast_dtype "
     "is_autocast_cache_enabled set_autocast_cache_enabled clear_autocast_cache "
     "_is_any_autocast_enabled _is_autocast_available get_autocast_cpu_dtype "
     "get_autocast_gpu_dtype "
     "is_autocast_cpu_enabled _is_tracing _get_tracing_state _len_torch_dispatch_stack "
     "_are_functorch_transforms_active _log_api_usage_once _is_fake_tensor "
     "_dispatch_tls_is_dispatch_key_included",
     pure, Stored},
    {"torch._C",
     "_get_flash_sdp_enabled _get_mem_efficient_sdp_enabled _get_math_sdp_enabled "
     "_get_cudnn_sdp_enabled _get_overrideable_sdp_enabled",
     pure},
    {"torch._C", "_set_sdp_use_*", choose_attention},
    {"torch._C", "_group_tensors_by_device_and_dtype", group_tensors},
    {"torch._C", "autocast_increment_nesting", nest_autocast<1>},
    {"torch._C", "autocast_decrement_nesting", nest_autocast<-1>},
    {"torch._C._functorch", "unwrap_if_dead is_functorch_wrapped_tensor is_batchedtensor", pure,
     Stored},
    {"torch._C", "_get_* _is_* get_num_threads is_anomaly_enabled _cuda_getDeviceCount", query},

    {"torch._C._FunctionBase", "apply", opaque},
    {"new", "torch._C._InferenceMode", opaque},
    Rule{"torch._C", "__enter__ __exit__", context_method}.needs(1),
    {"fxx._C", "call_module", opaque},
    {"ScriptFunction torch._C.ScriptMethod", "__call__", opaque},
});

}  // namespace

std::span<const Rule> torch_rules() { return kTorchRules; }

py::object copy_tensor(RuleContext& context, const Call& call) {
  if (!call[0] || !py::type::handle_of(call[0]).is(tensor_type()) || has_torch_function(call[0]))
    return {};
  const at::Tensor& tensor = as_tensor(call[0]);
  const bool is_deep = call.count() == 2;
  py::object copy;
  context.attempt([&] {
    context.access.require_tensor(call[0], "a copy");
    const py::handle attributes = context.heap.instance_dict(call[0], Kind::Tensor, /*make=*/false);
    if (attributes) context.access.length(attributes);
    if (!tensor.is_leaf() || (attributes && py::len(attributes) > 0)) return;
    // A deep copy also has the gradient, and shares memory with the copies of its aliases.
    if (is_deep && (tensor.requires_grad() || !tensor.is_non_overlapping_and_dense() ||
                    !context.notes.copied_memory
                         .emplace(call[1].ptr(), tensor.storage().unsafeGetStorageImpl())
                         .second)) {
      return;
    }
    const at::Tensor result =
        is_deep ? tensor.clone() : tensor.detach().set_requires_grad(tensor.requires_grad());
    context.recorder.follow_requires_grad(result);
    copy = to_python(result);
  });
  return copy;
}

}  // namespace fxx::compile
