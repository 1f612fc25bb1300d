// The rules for PyTorch's C functions, and the builtins that become operators on tensors.
#include "fxx/compile/arithmetic.h"
#include "fxx/compile/boxes.h"
#include "fxx/compile/numpy.h"
#include "fxx/compile/rules.h"
#include "fxx/compile/support.h"
#include "fxx/export/python_values.h"

namespace fxx::compile {
namespace {

/// Whether an operator could have given it.
bool is_made_of_tensors(py::handle result) {
  if (!PyTuple_Check(result.ptr()) && !PyList_Check(result.ptr()))
    return is_tensor(result) || result.is_none();
  return std::ranges::all_of(items_of(result), is_made_of_tensors);
}

bool are_literals(const Engine& engine, const Call& call) {
  return std::ranges::all_of(call.values, [&](py::handle value) {
    return is_tensor(value) ? engine.tape.is_literal(as_tensor(value)) : !holds_tensor(value);
  });
}

/// It asks what guards have settled, or converts a tensor that may need no converting.
py::object tensor_fact(Engine& engine, Call& call, const Rule& rule) {
  engine.attempt([&] { read_arguments(engine, call, rule.reads); });
  py::object result = engine.run(call);
  if (is_tensor(result) && engine.heap.phase() == Phase::Program)
    engine.attempt([&] { engine.tape.follow_requires_grad(as_tensor(result)); });
  return result;
}

bool has_fixed_sizes(const Engine& engine, py::handle value) {
  return !is_tensor(value) || engine.heap.phase() != Phase::Program ||
         engine.tape.sizing_of(as_tensor(value)) == Sizing::Fixed;
}

/// `result` is what a method has told about the layout of a tensor.
py::object track_layout(Engine& engine, const Call& call, py::object result) {
  static const Operator& stride = Operator::named("aten::sym_stride.int");
  static const Operator& is_contiguous = Operator::named("aten::sym_is_contiguous");
  const py::object held_name = call.callee.attr("__name__");
  const std::string_view name = text_of(held_name);
  const py::handle tensor = call.values[0];
  Numbers& numbers = engine.numbers;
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

py::object tensor_size(Engine& engine, Call& call, const Rule& rule) {
  py::object result = tensor_fact(engine, call, rule);
  if (!call.values.empty() && !has_fixed_sizes(engine, call.values[0]))
    engine.attempt([&] { result = track_layout(engine, call, result); });
  return result;
}

/// PyTorch calls no operator for a tensor that happens to be contiguous.
py::object make_contiguous(Engine& engine, Call& call, const Rule& rule) {
  if (has_fixed_sizes(engine, call[0])) return tensor_fact(engine, call, rule);
  const Argument format = call.values.size() == 1 ? Argument(c10::MemoryFormat::Contiguous)
                                                  : to_constant(call.values.back());
  const auto* known = std::get_if<c10::MemoryFormat>(&format);
  if (known == nullptr || call.count() != 1 || call.values.size() > 2)
    return tensor_fact(engine, call, rule);  // It raises.
  return to_python(at::_ops::contiguous::call(as_tensor(call[0]), *known));
}

/// Null if the function has no use for boxes.
py::object run_boxed(Engine& engine, const Call& call) {
  const size_t before = engine.tape.call_count();
  const Boxing boxing(engine);
  Call boxed = call;
  for (py::object& value : boxed.values) value = boxing.box(value);
  try {
    py::object result = engine.run(boxed);
    return result.ptr() != Py_NotImplemented ? result : py::object();
  } catch (const py::error_already_set& error) {
    if (engine.tape.call_count() > before || !error.matches(PyExc_Exception)) throw;
    return {};
  }
}

py::object run_with_numbers(Engine& engine, Call& call, const Rule& rule) {
  const auto is_tracked = [&](py::handle value) {
    return engine.numbers.find(value) != nullptr || engine.numbers.is_in(value);
  };
  const bool is_read = engine.heap.phase() == Phase::Program && engine.attempt([&] {
    read_arguments(engine, call, "n", rule.reads[0] == '-' ? 1 : 0);
  });
  if (!is_read) return tensor_fact(engine, call, rule);
  py::object result =
      std::ranges::any_of(call.values, is_tracked) ? run_boxed(engine, call) : engine.run(call);
  if (!result) return tensor_fact(engine, call, rule);
  if (is_tensor(result))
    engine.attempt([&] { engine.tape.follow_requires_grad(as_tensor(result)); });
  return result;
}

/// All that it does must pass through the dispatcher, so one that calls no operator is unknown.
py::object tensor_operation(Engine& engine, Call& call, const Rule& rule) {
  const size_t before = engine.tape.call_count();
  py::object result = run_with_numbers(engine, call, rule);
  if (engine.heap.phase() != Phase::Program) return result;
  engine.attempt([&] {
    const bool dispatched = engine.tape.call_count() > before;
    if (!dispatched && result.ptr() != Py_NotImplemented)
      throw Refusal(Reason::UnknownCall, describe_callee(call));
    if (dispatched && !is_made_of_tensors(result) && !are_literals(engine, call))
      throw Refusal(Reason::ReadsData, describe_callee(call));
  });
  return result;
}

py::object reads_data(Engine& engine, Call& call, const Rule& rule) {
  if (engine.heap.phase() != Phase::Program) return unknown_computation(engine, call, rule);
  if (!are_literals(engine, call)) engine.refuse(Reason::ReadsData, describe_callee(call));
  if (engine.tape.literals_vary()) engine.attempt([&] { engine.numbers.pin_inputs(); });
  return pure(engine, call, rule);
}

py::object to_number(Engine& engine, Call& call, const Rule& rule) {
  py::object number = compute(engine, call);
  return number ? number : reads_data(engine, call, rule);
}

bool holds_tracked(const Engine& engine, py::handle data) {
  if (!PyList_Check(data.ptr()) && !PyTuple_Check(data.ptr())) return engine.numbers.find(data);
  const Nesting nesting;
  return std::ranges::any_of(items_of(data),
                             [&](py::handle i) { return holds_tracked(engine, i); });
}

/// `torch.tensor` and its like read the tensors in a list where the dispatcher does not see it.
py::object from_data(Engine& engine, Call& call, const Rule& rule) {
  static const py::handle from_parts = support("tensor_from_parts");
  const auto is_nested = [](py::handle value) { return !is_tensor(value) && holds_tensor(value); };
  if (call[0] && is_numpy_data(engine, call[0])) return call_numpy(engine, call, rule);
  const bool has_parts = call[0] && !is_tensor(call[0]) && !PyType_Check(call.callee.ptr());
  bool has_tensors = false;
  bool has_numbers = false;
  engine.attempt([&] {
    if (has_parts && PyList_Check(call[0].ptr())) engine.access.iterate(call[0]);
    has_tensors = std::ranges::any_of(call.values, is_nested);
    has_numbers = has_parts && holds_tracked(engine, call[0]);
  });
  if (!(has_tensors || has_numbers) || engine.heap.phase() != Phase::Program)
    return tensor_fact(engine, call, rule);
  if (!has_parts || !(has_numbers || is_nested(call[0]))) return reads_data(engine, call, rule);
  engine.attempt([&] { engine.heap.adopt_known(from_parts); });
  return engine.perform(call.to(from_parts));
}

/// An instance of a subclass would come back from the graph as a plain tensor.
py::object new_tensor(Engine& engine, Call& call, const Rule& rule) {
  return call[1].is(tensor_type()) ? from_data(engine, call, rule) : unknown(engine, call, rule);
}

void note_all_fresh(Heap& heap, py::handle object) {
  const Kind kind = heap.kind_of(object);
  if (!is_container(kind)) return;
  heap.note_fresh(object);
  for (const py::object& part : contents_of(object, kind)) note_all_fresh(heap, part);
}

/// It sorts tensors into new containers, by what guards have settled.
py::object group_tensors(Engine& engine, Call& call, const Rule& rule) {
  py::object groups = pure(engine, call, rule);
  engine.attempt([&] { note_all_fresh(engine.heap, groups); });
  return groups;
}

template <int kChange>
py::object nest_autocast(Engine& engine, Call& call, const Rule& /*rule*/) {
  if (engine.heap.phase() == Phase::Program) engine.entry.autocast_nesting += kChange;
  return engine.run(call);
}

/// The graph cannot enter inference mode, but Python can for it. pybind11 calls the C functions of
/// a class through their names alone.
py::object context_method(Engine& engine, Call& call, const Rule& rule) {
  const bool is_inference =
      std::string_view(Py_TYPE(call[0].ptr())->tp_name) == "torch._C._InferenceMode";
  // One that began before a break would put back the dispatch keys of that time.
  return is_inference && engine.heap.find(call[0]) == nullptr ? opaque(engine, call, rule)
                                                              : unknown(engine, call, rule);
}

constexpr std::string_view kBoth = "torch._C.TensorBase torch._C._VariableFunctionsClass";

constexpr auto kTorchRules = std::to_array<Rule>({
    {kBoth, "size numel nelement stride is_contiguous", tensor_size},
    {kBoth, "contiguous", make_contiguous},
    {kBoth,
     "dim ndimension element_size get_device has_names is_floating_point is_complex is_signed "
     "is_conj is_neg is_inference result_type promote_types can_cast is_same_size to type type_as "
     "cpu cuda xpu float double half bfloat16 int long short char byte bool cfloat cdouble "
     "requires_grad_ cudnn_is_acceptable",
     tensor_fact},
    {kBoth, "tensor as_tensor asarray new_tensor new", from_data},
    {kBoth, "item __int__ __long__ __float__ __index__", to_number},
    {kBoth, "tolist __bool__ __complex__ equal allclose is_nonzero", reads_data},
    {kBoth, "numpy from_numpy", call_numpy},
    {kBoth,
     "apply_ map_ map2_ as_subclass _make_subclass _make_wrapper_subclass backward frombuffer "
     "from_file set_ pin_memory record_stream data_ptr untyped_storage storage_offset",
     unknown},
    {kBoth, "__new__", new_tensor, "d", 2},
    {kBoth, "retain_grad", opaque_change},
    {kBoth,
     "__add__ __sub__ __mul__ __truediv__ __floordiv__ __mod__ __pow__ __and__ __or__ __xor__ "
     "__lshift__ __rshift__ __radd__ __rmul__ __rand__ __ror__ __rxor__ __iadd__ __isub__ __imul__ "
     "__ior__ __iand__ __ixor__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__ *",
     tensor_operation},
    {"torch._C._PyObjectDispatchFunc", "__call__", tensor_operation, "-d"},
    {"torch._C._nn", "_parse_to", pure},
    {"torch._C._nn torch._C._fft torch._C._linalg torch._C._special torch._ops", "*",
     tensor_operation},
    {"new",
     "torch.FloatTensor torch.DoubleTensor torch.LongTensor torch.IntTensor "
     "torch.BoolTensor",
     from_data},
    {"new", "torch.device torch.finfo torch.iinfo", pure, "c"},
    {"new", "torch.Size", numeric, "c"},
    {"torch.Size", "numel", numeric},

    // `TorchState` guards these, and the tape sees the changes.
    {"torch._C",
     "is_grad_enabled _set_grad_enabled is_inference_mode_enabled get_default_dtype "
     "is_autocast_enabled set_autocast_enabled get_autocast_dtype set_autocast_dtype "
     "is_autocast_cache_enabled set_autocast_cache_enabled clear_autocast_cache "
     "_is_any_autocast_enabled _is_autocast_available get_autocast_cpu_dtype "
     "get_autocast_gpu_dtype "
     "is_autocast_cpu_enabled _is_tracing _get_tracing_state _len_torch_function_stack "
     "_len_torch_dispatch_stack _is_torch_function_mode_enabled _is_torch_function_enabled "
     "_are_functorch_transforms_active _has_torch_function_unary _has_torch_function_variadic "
     "_peek_should_skip_torch_function _log_api_usage_once",
     pure, "-"},
    {"torch._C", "_has_torch_function", pure, "i"},
    {"torch._C", "_group_tensors_by_device_and_dtype", group_tensors},
    {"torch._C", "autocast_increment_nesting", nest_autocast<1>},
    {"torch._C", "autocast_decrement_nesting", nest_autocast<-1>},
    {"torch._C._functorch", "unwrap_if_dead is_functorch_wrapped_tensor is_batchedtensor", pure,
     "-"},
    {"torch._C", "_get_* _is_* get_num_threads is_anomaly_enabled _cuda_getDeviceCount", query},

    {"torch._C._FunctionBase", "apply", opaque},
    {"new", "torch._C._InferenceMode", opaque},
    {"torch._C", "__enter__ __exit__", context_method, "", 1},
    {"ScriptFunction torch._C.ScriptMethod", "__call__", opaque},
});

}  // namespace

std::span<const Rule> torch_rules() { return kTorchRules; }

py::object copy_tensor(Engine& engine, const Call& call) {
  if (!call[0] || !py::type::handle_of(call[0]).is(tensor_type())) return {};
  const at::Tensor& tensor = as_tensor(call[0]);
  const bool is_deep = call.count() == 2;
  py::object copy;
  engine.attempt([&] {
    engine.access.require_tensor(call[0], "a copy");
    const py::handle attributes = engine.heap.instance_dict(call[0], Kind::Tensor, /*make=*/false);
    if (attributes) engine.access.length(attributes);
    if (!tensor.is_leaf() || (attributes && py::len(attributes) > 0)) return;
    // A deep copy also has the gradient, and shares memory with the copies of its aliases.
    if (is_deep &&
        (tensor.requires_grad() || !tensor.is_non_overlapping_and_dense() ||
         !engine.notes.copied_memory.emplace(call[1].ptr(), tensor.storage().unsafeGetStorageImpl())
              .second)) {
      return;
    }
    const at::Tensor result =
        is_deep ? tensor.clone() : tensor.detach().set_requires_grad(tensor.requires_grad());
    engine.tape.follow_requires_grad(result);
    copy = to_python(result);
  });
  return copy;
}

}  // namespace fxx::compile
