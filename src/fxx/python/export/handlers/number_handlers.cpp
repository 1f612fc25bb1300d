// Handlers for checks, and for Python's functions of numbers.
#include "fxx/python/convert/values.h"
#include "fxx/python/export/handlers/handlers.h"
#include "fxx/record/control_flow.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/symbolic.h"

namespace fxx::handlers {
namespace {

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
    for (const at::Tensor& tensor : {best, other, chosen})
      recorder.forbid_writes(tensor, "an argument or the result of min or max");
    best = chosen;
  }
  return to_python(best);
}

}  // namespace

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

/// Torch takes no symbolic truth for a flag, as in `is_causal=length > 1`.
py::object decide_truths(Recorder& /*recorder*/, const Intercepted& call) {
  static const py::handle symbolic_bool = import_forever("torch", "SymBool");
  const auto decided = [](py::handle value) -> py::object {
    return is_instance(value, symbolic_bool) ? py::bool_(borrow(value)) : borrow(value);
  };
  py::list args;
  for (const py::handle value : call.args) args.append(decided(value));
  const py::dict kwargs;
  for (const auto& [name, value] : call.kwargs ? borrow<py::dict>(call.kwargs) : py::dict())
    kwargs[name] = decided(value);
  return call.patch.call_original(call.self, py::tuple(args), kwargs);
}

}  // namespace fxx::handlers
