// Handlers for the methods and properties of tensors, and for the functions that make them.
#include <ATen/ops/empty.h>

#include <algorithm>

#include "fxx/ir/refusal.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/cpython/frames.h"
#include "fxx/python/export/capture/module_calls.h"
#include "fxx/python/export/handlers/handlers.h"
#include "fxx/python/export/watch/code_facts.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/symbolic.h"

namespace fxx::handlers {
namespace {

/// Whether nested lists hold anything whose value is not known yet.
bool holds_traced_values(py::handle data, int depth = 0) {
  constexpr int kMaxDepth = 64;
  if (PyFloat_CheckExact(data.ptr()) || PyLong_CheckExact(data.ptr())) return false;
  if (!PyList_Check(data.ptr()) && !PyTuple_Check(data.ptr())) {
    return is_symbolic_number(data) || (depth > 0 && is_tensor(data));
  }
  return depth < kMaxDepth &&
         std::ranges::any_of(
             items_of(data), [&](py::handle item) { return holds_traced_values(item, depth + 1); });
}

/// Whether an index holds a tensor or a symbolic number that PyTorch would read as an integer.
bool has_traced_number(py::handle index) {
  if (PyTuple_CheckExact(index.ptr()))
    return std::ranges::any_of(items_of(index), has_traced_number);
  if (PySlice_Check(index.ptr())) return std::ranges::any_of(bounds_of(index), is_tensor);
  if (!is_tensor(index)) return is_symbolic_number(index);
  return as_tensor(index).dim() == 0 && is_plain(as_tensor(index));
}

/// For all but the simplest indices, an assignment reads a single value straight from its memory.
bool is_read_directly(const at::Tensor& value, py::handle target, py::handle index) {
  const bool is_simple =
      PyLong_CheckExact(index.ptr()) || PySlice_Check(index.ptr()) || index.ptr() == Py_Ellipsis;
  return !is_simple && is_fake(value) && value.dim() == 0 && value.is_cpu() &&
         as_tensor(target).is_cpu();
}

/// The legacy constructors tell a tensor's type by its dispatch keys, and a fake has one too many.
py::object real_prototype(py::handle tensor) {
  if (!is_tensor(tensor) || !is_fake(as_tensor(tensor))) return borrow(tensor);
  const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordKey);
  return to_python(at::empty({0}, as_tensor(tensor).options()));
}

/// Under a `torch.func` transform, a tensor is a wrapper whose autograd state is not the graph's.
bool is_transformed(const Intercepted& call) { return !is_plain(as_tensor(call.self)); }

/// PyTorch's bindings can return a symbolic float or bool only if Python has made it.
py::object read_scalar(std::string_view op, const Intercepted& call) {
  const py::handle self = call.argument(0, "self");
  return self && is_tensor(self) ? dispatch(op, {as_tensor(self)}) : call.proceed();
}

}  // namespace

py::object contiguous(Recorder& recorder, const Intercepted& call) {
  auto format = c10::MemoryFormat::Contiguous;
  if (const py::handle given = call.argument(0, "memory_format")) {
    constexpr std::array kFormats = {c10::MemoryFormat::Contiguous, c10::MemoryFormat::ChannelsLast,
                                     c10::MemoryFormat::ChannelsLast3d};
    const auto* known =
        std::ranges::find_if(kFormats, [&](auto f) { return to_python(f).is(given); });
    if (known == kFormats.end()) return call.proceed();
    format = *known;
  }
  const ResultAliases::Given given{call.self, recorder.node_of(as_tensor(call.self))};
  return ModuleCalls::separate(dispatch("aten::contiguous", {as_tensor(call.self), format}), given);
}

py::object convert(Recorder& recorder, const Intercepted& call) {
  if (!call.kwargs || !call.kwargs.contains("memory_format")) return call.proceed();
  const ResultAliases::Given given{call.self, recorder.node_of(as_tensor(call.self))};
  return ModuleCalls::separate(call.proceed(), given);
}

py::object get_data(Recorder& /*recorder*/, const Intercepted& call) {
  return is_transformed(call) ? call.proceed() : dispatch("aten::data", {as_tensor(call.self)});
}

py::object set_data(Recorder& /*recorder*/, const Intercepted& call) {
  const py::handle value = call.argument(0, "");
  if (!value || !is_tensor(value) || is_transformed(call)) return call.proceed();
  const at::Tensor& self = as_tensor(call.self);
  if (!is_fake(self) && self.sym_sizes() != as_tensor(value).sym_sizes()) {
    refuse(Reason::ReshapedOuterTensor, "assigning to .data");
  }
  return dispatch("aten::set_data", {self, as_tensor(value)});
}

py::object get_grad(Recorder& recorder, const Intercepted& call) {
  const at::Tensor& original = as_tensor(ModuleCalls::original_of(call.self));
  if (is_transformed(call) || !original.is_leaf()) return call.proceed();
  const at::Tensor& self = recorder.stand_in(original);
  return dispatch("fxx::grad", {self, self.grad().defined()});
}

py::object set_grad(Recorder& /*recorder*/, const Intercepted& call) {
  const py::handle value = call.argument(0, "");
  if (is_transformed(call) || (value && !value.is_none() && !is_tensor(value)))
    return call.proceed();
  return dispatch("fxx::set_grad",
                  {as_tensor(call.self), value ? to_ivalue(value) : c10::IValue()});
}

py::object set_requires_grad(Recorder& /*recorder*/, const Intercepted& call) {
  const py::handle flag = call.argument(0, "requires_grad");
  if (is_transformed(call) || (flag && !PyBool_Check(flag.ptr()))) return call.proceed();
  const bool wanted = !flag || flag.ptr() == Py_True;
  dispatch("aten::requires_grad_", {as_tensor(call.self), wanted});
  return borrow(call.self);
}

py::object retain_grad(Recorder& recorder, const Intercepted& call) {
  if (is_transformed(call)) return call.proceed();
  const auto function = std::make_shared<PythonFunction>(hooks().retain_grad);
  recorder.record_call(function, {as_tensor(call.self)}, {});
  return py::none();
}

/// `register_hook` stores an empty dict here and then fills it, so the graph keeps that dict.
py::object set_hooks(Recorder& recorder, const Intercepted& call) {
  const py::handle table = call.argument(0, "");
  if (is_transformed(call) || !table || !PyDict_Check(table.ptr())) return call.proceed();
  if (!is_fake(as_tensor(call.self))) {
    refuse(Reason::UnsupportedCall, "register_hook on a tensor from outside the module");
  }
  const auto function = std::make_shared<PythonFunction>(hooks().register_hooks);
  recorder.record_call(function, {as_tensor(call.self), to_ivalue(table)}, {});
  return call.proceed();
}

py::object item(Recorder& /*recorder*/, const Intercepted& call) {
  return dispatch("aten::item", {as_tensor(call.self)});
}

py::object item_operator(Recorder& /*recorder*/, const Intercepted& call) {
  return read_scalar("aten::item", call);
}

py::object local_scalar_operator(Recorder& /*recorder*/, const Intercepted& call) {
  return read_scalar("aten::_local_scalar_dense", call);
}

py::object tolist(Recorder& recorder, const Intercepted& call) {
  const std::optional<at::Tensor> value = recorder.literal_value(as_tensor(call.self));
  if (!value) return hooks().tolist(call.self);
  const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordKey);
  return call.proceed(to_python(*value), call.args);
}

py::object numpy(Recorder& recorder, const Intercepted& call) {
  const std::optional<at::Tensor> value = recorder.literal_value(as_tensor(call.self));
  if (!value) return needs_data(recorder, call);
  const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordKey);
  py::object array = call.proceed(to_python(*value), call.args);
  array.attr("setflags")(py::arg("write") = false);  // A write would not reach the tensor.
  return array;
}

py::object needs_data(Recorder& /*recorder*/, const Intercepted& call) {
  const std::string& name = call.patch.name();
  refuse(Reason::NeedsData, name.starts_with("_to_dlpack") ? "DLPack" : name + "()");
}

py::object subscript(Recorder& recorder, const Intercepted& call) {
  const py::handle index = call.argument(0, "");
  const py::handle value = call.argument(1, "");
  if (value && is_tensor(value) && is_read_directly(as_tensor(value), call.self, index)) {
    const py::object vector = dispatch("aten::unsqueeze", {as_tensor(value), 0});
    return subscript(recorder, {call.patch, call.self, py::make_tuple(index, vector), {}});
  }
  // PyTorch leaves out a slice that happens to take all.
  if (!has_traced_number(index)) return reads_sizes(recorder, call);
  const py::tuple simpler = hooks().select_numbers(call.self, index);
  return call.proceed(simpler[0], value ? py::tuple(py::make_tuple(simpler[1], value))
                                        : py::tuple(py::make_tuple(simpler[1])));
}

py::object tensor_from_data(Recorder& /*recorder*/, const Intercepted& call) {
  const py::handle data = call.argument(0, "data");
  if (!data || !holds_traced_values(data)) return call.proceed();
  return call_python(hooks().tensor_from_parts, call.args, call.kwargs);
}

py::object on_real_prototype(Recorder& recorder, const Intercepted& call) {
  recorder.sensitivity().autocast = true;  // The result takes the dtype that `self` has now.
  const py::handle data = call.argument(0, "data");
  if (call.patch.name() == "new_tensor" && data && holds_traced_values(data)) {
    return call_python(hooks().new_tensor_maker(call.self), call.args, call.kwargs);
  }
  return call.proceed(real_prototype(call.self), call.args);
}

py::object check_legacy_type(Recorder& recorder, const Intercepted& call) {
  recorder.sensitivity().autocast = true;
  return call.proceed(call.self, py::make_tuple(real_prototype(call.argument(0, ""))));
}

py::object reads_layout(Recorder& recorder, const Intercepted& call) {
  // PyTorch's search for symbols reads every number of a tensor, and decides nothing on them.
  const Frame caller = Frame::current();
  if (caller.raw != nullptr &&
      py::str(caller.code.attr("co_name")).equal(py::str("_iterate_exprs")))
    return call.proceed();
  const at::Tensor& self = as_tensor(call.self);
  const bool offset = call.patch.name() == "storage_offset";
  // A subclass copies the layout of its parts, and has no node whose own could be checked.
  const bool is_wrapper = has_python_dispatch(self);
  const bool wraps =
      caller.raw != nullptr && caller.code.attr("co_names").contains("_make_wrapper_subclass");
  if (offset && is_wrapper && !wraps && is_called_by_user())
    refuse(Reason::UnsupportedCall, "storage_offset() of a tensor subclass");
  // Views leave symbolic amounts out of their offset.
  if (offset && !is_wrapper && !wraps && recorder.has_symbols())
    refuse(Reason::UnsupportedCall, "storage_offset() while sizes are dynamic");
  if (is_wrapper || wraps || is_transformed(call)) {
    recorder.sensitivity().strides = true;
  } else {
    dispatch("fxx::check_layout",
             {self, self.sym_strides(),
              offset ? c10::IValue(self.sym_storage_offset()) : c10::IValue()});
  }
  return call.proceed();
}

py::object reads_dtype(Recorder& recorder, const Intercepted& call) {
  recorder.sensitivity().autocast = true;
  return call.self ? reads_sizes(recorder, call) : call.proceed();
}

/// The operator takes only a plain length, and -1 for that of the longest sequence.
py::object pad_packed(Recorder& /*recorder*/, const Intercepted& call) {
  if (call.args.size() != 5 || !is_tensor(call.args[1]) || !is_symbolic_number(call.args[4]) ||
      !known(to_ivalue(call.args[4]).toSymInt().sym_eq(as_tensor(call.args[1]).sym_size(0))))
    return call.proceed();
  return call.proceed(call.self,
                      py::make_tuple(call.args[0], call.args[1], call.args[2], call.args[3], -1));
}

py::object show(Recorder& /*recorder*/, const Intercepted& call) {
  return hooks().describe_fake(call.argument(0, "self"));
}

}  // namespace fxx::handlers
