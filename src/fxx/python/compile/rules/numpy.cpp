// NumPy's pure functions become opaque nodes, which call NumPy each time the graph runs. Arrays and
// the scalars that come from them stay in registers, and the program may only pass them on.
#include <algorithm>

#include "fxx/ir/words.h"
#include "fxx/python/compile/numbers/arithmetic.h"
#include "fxx/python/compile/rules/rules.h"
#include "fxx/python/compile/rules/support.h"
#include "fxx/python/convert/values.h"

namespace fxx::compile {
namespace {

/// Besides the ufuncs. Functions and methods go by the same names.
constexpr Words kPure(
    "array asarray ascontiguousarray asanyarray copy astype zeros ones full arange linspace eye "
    "identity zeros_like ones_like full_like sum prod mean std var min max amin amax argmin argmax "
    "cumsum cumprod median average ptp diff round around clip where dot vdot inner outer cross "
    "tensordot einsum kron trace norm inv solve det reshape ravel flatten squeeze expand_dims "
    "transpose swapaxes moveaxis broadcast_to concatenate stack hstack vstack tile repeat flip "
    "roll "
    "pad tril triu diag diagonal argsort take take_along_axis searchsorted interp convolve "
    "meshgrid split array_split isclose real imag conj numpy from_numpy tensor as_tensor");

constexpr Words kOperators(
    "add sub mul truediv floordiv mod pow matmul and_ or_ xor lshift rshift neg pos abs invert eq "
    "ne "
    "lt le gt ge getitem");

/// Their operand's type and shape decide them.
constexpr Words kFacts("shape ndim size dtype itemsize nbytes");

bool is_array(py::handle value) { return has_type(value, "numpy.ndarray"); }

bool is_dtype(py::handle value) {
  return std::string_view(Py_TYPE(value.ptr())->tp_name).starts_with("numpy.dtypes.");
}

/// Whether NumPy will run none of the user's code for it. It guards what nodes rely on.
bool is_plain_operand(RuleContext& context, py::handle value) {
  static const std::array kLayout = {interned("shape"), interned("strides"), interned("dtype")};
  if (context.numbers.find(value) || context.heap.is_constant(value)) return true;
  const Kind kind = context.heap.kind_of(value);
  if (kind == Kind::Type) return !is_python_class(as_type(value));
  if (kind == Kind::Tensor) {
    context.access.require_tensor(value);
    return true;
  }
  if (is_dtype(value)) {
    context.heap.adopt_constant(value);
    return true;
  }
  if (is_array(value)) {
    if (value.attr("dtype").attr("hasobject").cast<bool>()) return false;
    if (context.heap.find(value) == nullptr) return true;
    for (const py::handle name : kLayout)
      context.heap.probe(value, _PyType_Lookup(Py_TYPE(value.ptr()), name.ptr()));
    context.heap.pin(py::object(value.attr("dtype")));
    return true;
  }
  if (is_numpy_data(context, value)) return true;
  const auto is_plain = [&](py::handle part) { return is_plain_operand(context, part); };
  if (PySlice_Check(value.ptr())) return std::ranges::all_of(bounds_of(value), is_plain);
  if ((kind != Kind::Tuple && kind != Kind::List) || is_python_class(Py_TYPE(value.ptr())))
    return false;
  const Nesting nesting;
  context.access.iterate(value);
  return std::ranges::all_of(contents_of(value, kind), is_plain);
}

/// Nothing in it may pass for a constant, since the data decides it.
void mark_as_data(RuleContext& context, py::handle result, const Call& call) {
  if (PyTuple_CheckExact(result.ptr()) || PyList_CheckExact(result.ptr())) {
    for (const py::handle part : items_of(result)) mark_as_data(context, part, call);
  } else if (is_tensor(result)) {
    // A write might reach an array, and could not be taken back.
    if (!as_tensor(result).storage().resizable()) context.recorder.freeze(as_tensor(result));
  } else if (!is_array(result)) {
    // There are only two truths, so they cannot be told by their addresses.
    if (is_atom(result) || has_type(result, "numpy.bool") || has_type(result, "numpy.bool_"))
      throw Refusal(Reason::ReadsData, describe_callee(call));
    context.heap.defer(result, {});
  }
}

/// Null if the call has not been made.
py::object call_in_graph(RuleContext& context, const Call& call) {
  bool is_pure = false;
  context.attempt([&] {
    for (size_t i = call.count(); i < call.values.size(); ++i) {
      if (text_of(call.keyword_of(i)) == "out") return;
    }
    is_pure = std::ranges::all_of(call.values, [&](py::handle value) {
      return value.is(call.callee) || is_plain_operand(context, value);
    });
    if (is_pure) context.recorder.note_fallible(describe_callee(call));
  });
  if (!is_pure) return {};
  return repeat_in_graph(context, call,
                         [&](py::handle result) { mark_as_data(context, result, call); });
}

/// A scalar as a number that the graph computes, or null.
py::object as_number(RuleContext& context, py::handle scalar) {
  static const py::handle make_tensor = import_forever("torch", "tensor");
  Call conversion(make_tensor, std::array{scalar.ptr()});
  conversion.is_helper = true;
  const py::object tensor = call_in_graph(context, conversion);
  py::object number;
  if (tensor) context.attempt([&] { number = read_number(context, tensor); });
  return number;
}

/// Arithmetic on plain numbers, as in `np.sqrt(width)`, needs no node. Null for any other.
py::object fold(RuleContext& context, const Call& call) {
  const auto is_constant = [&](py::handle value) {
    const Term* term = context.numbers.find(value);
    return term != nullptr ? term->source < Term::Source::LikelyStatic
                           : context.heap.is_constant(value);
  };
  const auto are_constants = [&](py::handle value) {
    return PyTuple_Check(value.ptr()) && !is_python_class(Py_TYPE(value.ptr()))
               ? std::ranges::all_of(items_of(value), is_constant)
               : is_constant(value);
  };
  bool folds = false;
  context.attempt([&] { folds = std::ranges::all_of(call.arguments(), are_constants); });
  if (!folds || !call.has_bound_self) return {};
  py::object result = call.run();
  context.attempt([&] {
    if (!context.heap.is_constant(result)) {
      result = {};
      return;
    }
    context.heap.pin(call.callee);
    for (const py::object& value : call.arguments()) context.access.inspect(value);
  });
  return result;
}

}  // namespace

bool is_numpy_data(const RuleContext& context, py::handle value) {
  return !is_atom(value) && (is_array(value) || context.heap.is_deferred(value));
}

py::object call_numpy(RuleContext& context, Call& call, const Rule& rule) {
  const py::object name = call.callee.attr("__name__");
  const bool is_pure = has_type(call.callee, "numpy.ufunc")
                           ? call.count() <= call.callee.attr("nin").cast<size_t>() + 1 &&
                                 !text_of(name).ends_with("(vectorized)")
                           : kPure.contains(text_of(name));
  if (!is_pure) return unknown(context, call, rule);
  if (context.heap.phase() != Phase::Program) return unknown_computation(context, call, rule);
  py::object result = fold(context, call);
  if (!result) result = call_in_graph(context, call);
  return result ? result : unknown(context, call, rule);
}

py::object compute_with_numpy(RuleContext& context, const Call& call) {
  const auto is_data = [&](py::handle value) { return is_numpy_data(context, value); };
  if (call.keywords || std::ranges::none_of(call.values, is_data)) return {};
  const py::object held_name = call.callee.attr("__name__");
  const std::string_view name = text_of(held_name);
  Call own_call = call;
  own_call.is_helper = !call.has_bound_self;
  if (name == "len" && is_array(call[0])) return repeat_in_graph(context, own_call);

  const bool meets_tensor = call.count() == 2 && is_tensor(call[0]) && !is_array(call[1]);
  if (meets_tensor || (call.count() == 1 && Words("int float item").contains(name))) {
    py::object number = as_number(context, call.values.back());
    if (!number || name == "item") return number;
    own_call.values.back() = std::move(number);
    return compute(context, own_call);
  }
  const bool is_pure = kOperators.contains(name) && !std::ranges::any_of(call.values, is_tensor);
  return is_pure ? call_in_graph(context, own_call) : py::object();
}

bool delegate_array_attribute(RuleContext& context, Step& step) {
  static const py::handle get_attribute = import_forever("builtins", "getattr");
  const py::handle array = step.peek();
  const py::handle name = step.code().name(step.instruction().arg);
  if (!is_array(array) || !(kFacts.contains(text_of(name)) || text_of(name) == "T")) return false;
  Call call(get_attribute, std::array{array.ptr(), name.ptr()});
  call.is_helper = true;
  if (!is_plain_operand(context, array)) return false;
  if (text_of(name) == "dtype") context.heap.adopt_constant(py::object(array.attr(name)));
  context.recorder.note_fallible("the shape of an array");
  py::object value = repeat_in_graph(context, call);
  context.replace_result(step, std::move(value));
  return true;
}

}  // namespace fxx::compile
