#include "fxx/python/compile/numbers/arithmetic.h"

#include <algorithm>
#include <ranges>

#include "fxx/ir/words.h"
#include "fxx/python/compile/rules/overrides.h"
#include "fxx/python/compile/rules/rules.h"
#include "fxx/python/compile/rules/support.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/cpython/checks.h"

namespace fxx::compile {
namespace {

/// A tuple of one operand. Each of its special methods calls the function of `operator` with the
/// same name on that operand, through the engine.
py::handle deputy_class() {
  static const py::handle type = [] {
    py::dict methods;
    for (const py::handle name : hooks().OPERATOR_METHODS) {
      const py::cpp_function method([function = diverted(import_module("operator").attr(name))](
                                        const py::tuple& self, const py::args& others) {
        return function(py::handle(items_of(self)[0]), *others);
      });
      methods[name] = own(PyInstanceMethod_New(method.ptr()));
    }
    return as_object(&PyType_Type)("Deputy", py::make_tuple(as_object(&PyTuple_Type)), methods)
        .release();
  }();
  return type;
}

bool is_number(py::handle value) { return is_plain_number(value) || PyBool_Check(value.ptr()); }

bool is_sequence(py::handle value) {
  return (PyTuple_Check(value.ptr()) || PyList_Check(value.ptr())) &&
         !is_python_class(Py_TYPE(value.ptr()));
}

bool has_varying_sizes(const RuleContext& context, py::handle value) {
  return is_tensor(value) && context.recorder.sizing_of(as_tensor(value)) != Sizing::Fixed;
}

bool is_tracked_index(const RuleContext& context, py::handle index) {
  const auto varies = [&](py::handle part) {
    return context.numbers.find(part) != nullptr || is_scalar_index(part);
  };
  if (PySlice_Check(index.ptr())) return std::ranges::any_of(bounds_of(index), varies);
  return varies(index) || (PyTuple_CheckExact(index.ptr()) &&
                           std::ranges::any_of(items_of(index), [&](py::handle i) {
                             return !PyTuple_Check(i.ptr()) && is_tracked_index(context, i);
                           }));
}

/// How far below the top the operand lies whose method the instruction calls, or -1.
int depth_of_subject(const Instruction& instruction) {
  switch (instruction.touch) {
    case Touch::Operands:
    case Touch::InPlace: return instruction.count - 1;
    case Touch::Contains: return 0;
    case Touch::LoadItem:
    case Touch::StoreItem: return 1;
    case Touch::LoadSlice:
    case Touch::StoreSlice: return 2;
    default: return -1;
  }
}

bool needs_computing(const RuleContext& context, const Step& step, int depth) {
  const Touch touch = step.instruction().touch;
  const py::handle subject = step.peek(depth);
  const bool stores = touch == Touch::StoreItem || touch == Touch::StoreSlice;
  const int count = touch == Touch::Contains ? 2 : depth + (stores ? 2 : 1);
  const auto any_operand = [&](const auto& matches) {
    return std::ranges::any_of(std::views::iota(0, count),
                               [&](int below) { return matches(step.peek(below)); });
  };
  if (stores || touch == Touch::LoadItem || touch == Touch::LoadSlice) {
    if (!is_tensor(subject)) return !stores && is_numpy_data(context, subject);
    return any_operand([&](py::handle v) {
      if (v.is(subject) || (stores && v.is(step.peek(depth + 1))))
        return has_varying_sizes(context, v) || context.numbers.find(v) != nullptr;
      return has_varying_sizes(context, v) || is_tracked_index(context, v);
    });
  }
  return any_operand([&](py::handle value) {
    return context.numbers.find(value) || context.numbers.is_in(value) ||
           is_numpy_data(context, value);
  });
}

/// The outcome that a comparison must have for the program not to raise, if there is one.
std::optional<bool> asserted_truth(const Step& step) {
  if (step.instruction().op != Op::Compare) return std::nullopt;
  for (int depth = 2; depth < std::min(step.height(), 4); ++depth) {
    if (step.peek(depth) && role_of(step.peek(depth)) == Role::Check) return true;
  }
  const std::optional<Check> check = find_check(step.code(), step.instruction());
  return check && check->join < 0 ? std::optional(check->truth) : std::nullopt;
}

/// Whether the outcome of a comparison is an operand of what follows, such as a call.
bool is_passed_on(const Step& step) {
  const Instruction& next = *step.code().after(step.instruction());
  return step.instruction().op == Op::Compare && next.depth > 1 &&
         std::ranges::count(std::array{Op::JumpIf, Op::Keep, Op::Not, Op::StoreOther}, next.op) ==
             0;
}

/// For `bool(...)`, whose result the function may test, or return for its caller to test.
std::optional<Check> check_after_call(const RuleContext& context, const Step& step) {
  const Instruction& next = *step.code().after(step.instruction());
  if (next.op != Op::Return) return find_check(step.code(), next);
  if (context.is_outermost(step.frame())) return std::nullopt;
  const Frame caller = step.frame().caller();
  const Bytecode code(caller.code);
  const Instruction* after = code.after(code.at(caller.offset));
  return after != nullptr ? find_check(code, *after) : std::nullopt;
}

/// Where the truth of a tensor only decides whether the program raises, the graph checks it.
bool defer_check(RuleContext& context, Step& step) {
  if (!is_tensor(step.peek()) || !is_unobserved(step.peek())) return false;
  const at::Tensor& tensor = as_tensor(step.peek());
  const std::optional<Check> check = step.instruction().op == Op::Call
                                         ? check_after_call(context, step)
                                         : find_check(step.code(), step.instruction());
  if (!check || check->join >= 0 || !context.recorder.knows(tensor) ||
      context.recorder.is_literal(tensor) || tensor.numel() != 1 || tensor.is_meta())
    return false;
  {
    const RealRecorder::CallPolicyGuard unrecorded(context.recorder,
                                                   RealRecorder::CallPolicy::Ignore);
    if (tensor.is_nonzero() != check->truth) return false;
  }
  context.numbers.assert_truth(step.peek(), check->truth);
  context.replace_operand(step, 0, py::bool_(check->truth));
  return true;
}

/// One call of a numeric function.
class Computation {
 public:
  Computation(RuleContext& context, const Call& call)
      : context_(context),
        call_(call),
        values_(call.values.begin(), call.values.end()),
        held_name_(call.callee.attr("__name__")),
        name_(text_of(held_name_)),
        caution_{context.is_called_by_user(), std::exchange(context.notes.comparison, {})} {}

  py::object run() {
    const auto tensor = std::ranges::find_if(values_, is_tensor);
    if (tensor != values_.end() && values_.size() == 2)
      return with_tensor(tensor == values_.begin());
    py::object result;
    context_.attempt([&] {
      result = tensor != values_.end()                   ? of_tensor()
               : std::ranges::all_of(values_, is_number) ? of_numbers(call_.callee, values_)
                                                         : of_sequences();
    });
    return result;
  }

 private:
  static py::handle function(const char* name) { return import_forever("operator", name); }
  bool is_named(std::string_view names) const { return Words(names).contains(name_); }
  py::object apply(py::handle function, const Objects& operands) const {
    return context_.numbers.apply(function, operands, caution_);
  }
  /// With a decision on each comparison.
  bool holds(py::handle comparison, py::object a, py::object b) const {
    return context_.numbers.apply(comparison, {std::move(a), std::move(b)}, {}).ptr() == Py_True;
  }

  py::object of_numbers(py::handle callee, const Objects& operands) const {
    static const py::handle floordiv = function("floordiv");
    static const py::handle mod = function("mod");
    static const py::handle negate = function("not_");
    const auto is_tracked = [&](py::handle value) { return context_.numbers.find(value); };
    if (std::ranges::none_of(operands, is_tracked)) return {};
    if (is_named("min max")) return operands.size() > 1 ? extreme(operands) : py::object();
    if (is_named("bool truth")) return py::bool_(apply(negate, operands).ptr() == Py_False);
    if (!is_named("divmod") || operands.size() != 2) return apply(callee, operands);
    const py::object quotient = apply(floordiv, operands);
    return quotient ? py::make_tuple(quotient, apply(mod, operands)) : py::object();
  }

  /// Which of an int and a float wins is a decision, since it settles the type.
  py::object extreme(const Objects& candidates) const {
    static const std::array kBeats = {function("lt"), function("gt")};
    py::object best = candidates.front();
    for (const py::object& other : std::span(candidates).subspan(1)) {
      if (Py_TYPE(best.ptr()) == Py_TYPE(other.ptr())) {
        best = apply(call_.callee, {best, other});
      } else if (holds(kBeats.at(name_ == "max" ? 1 : 0), other, best)) {
        best = other;
      }
    }
    return best;
  }

  py::object of_sequences() const {
    const auto is_tracked = [&](py::handle value) {
      if (is_sequence(value)) context_.access.iterate(value);
      return context_.numbers.find(value) || context_.numbers.is_in(value);
    };
    // These need none of a list's items, so a log may grow without a new capture.
    if (name_ == "len" || (name_ == "iadd" && PyList_Check(values_[0].ptr()))) return {};
    if (std::ranges::count_if(values_, is_tracked) == 0) return {};
    const py::handle first = values_.front();
    if (values_.size() == 1 && is_sequence(first)) return fold(contents_of(first, Kind::List));
    if (values_.size() != 2) return {};
    const py::handle second = values_.back();
    if (is_named("contains") && is_sequence(first)) return search(first, second);
    if (is_sequence(first) && is_sequence(second) && is_named("eq ne")) return compare();
    // Joining and repeating read no item.
    const bool joins = is_sequence(first) && is_sequence(second) && is_named("add iadd");
    if (!joins && !(name_ == "mul" && is_sequence(first) && is_number(second))) return {};
    context_.numbers.pin(second);
    return concatenate();
  }

  py::object concatenate() const {
    const auto result = py::reinterpret_steal<py::object>(PyObject_CallFunctionObjArgs(
        call_.callee.ptr(), values_[0].ptr(), values_[1].ptr(), nullptr));
    if (!result) PyErr_Clear();
    return result;
  }

  py::object fold(const Objects& items) const {
    static const std::array kSteps = {function("add"), function("mul")};
    if (is_named("min max") && std::ranges::all_of(items, is_number)) return extreme(items);
    // Python sums floats more exactly than a chain of additions would.
    if (name_ == "sum" && std::ranges::all_of(items, is_number) &&
        !std::ranges::all_of(items, is_int))
      return apply(hooks().sum_of, items);
    if (!std::ranges::all_of(items, is_int)) return {};
    if (is_named("Size")) return call_.run();
    if (!is_named("sum prod numel")) return {};
    py::object total = items.front();
    for (size_t i = 1; i < items.size() && total; ++i)
      total = apply(kSteps.at(name_ == "sum" ? 0 : 1), {total, items[i]});
    return total;
  }

  py::object search(py::handle sequence, py::handle wanted) const {
    static const py::handle equal = function("eq");
    const Objects items = contents_of(sequence, Kind::List);
    if (!is_int(wanted) || !std::ranges::all_of(items, is_int)) return {};
    return py::bool_(
        std::ranges::any_of(items, [&](auto& item) { return holds(equal, item, borrow(wanted)); }));
  }

  py::object compare() const {
    static const py::handle equal = function("eq");
    const Objects left = contents_of(values_[0], Kind::List);
    const Objects right = contents_of(values_[1], Kind::List);
    // A NaN equals itself inside a sequence.
    if (!std::ranges::all_of(left, is_int) || !std::ranges::all_of(right, is_int)) return {};
    const bool same =
        PyList_Check(values_[0].ptr()) == PyList_Check(values_[1].ptr()) &&
        std::ranges::equal(left, right, [&](auto& a, auto& b) { return holds(equal, a, b); });
    return py::bool_(same == (name_ == "eq"));
  }

  py::object of_tensor() const {
    static const py::handle plain_length = py::object(tensor_type().attr("__len__")).release();
    static const py::handle length = interned("__len__");
    if (values_.size() != 1 || has_torch_function(values_[0])) return {};
    const py::handle tensor = values_[0];
    if (name_ == "len" && has_varying_sizes(context_, tensor) &&
        context_.heap.class_attribute(py::type::handle_of(tensor), length).is(plain_length)) {
      return context_.numbers.size(tensor, 0);
    }
    const bool is_index = is_named("index __index__");
    if (!is_index && !is_named("item int float __int__ __long__ __float__")) return {};
    py::object number = read_number(context_, tensor);
    if (!number || name_ == "item") return number;
    if (is_index) return PyLong_Check(number.ptr()) ? number : py::object();
    PyTypeObject* type = is_named("float __float__") ? &PyFloat_Type : &PyLong_Type;
    return Py_TYPE(number.ptr()) == type ? number : apply(as_object(type), {number});
  }

  /// The tensor's own method gets the number, so that Python never sees a box.
  py::object with_tensor(bool is_left) const {
    const py::handle tensor = values_[is_left ? 0 : 1];
    const py::handle other = values_[is_left ? 1 : 0];
    PyObject* names = PyDict_GetItem(hooks().TENSOR_OPERATORS.ptr(), call_.callee.ptr());
    if (names == nullptr || context_.numbers.find(other) == nullptr) return {};
    py::handle method;
    context_.attempt([&] {
      context_.access.require_tensor(tensor);
      method = context_.heap.class_attribute(py::type::handle_of(tensor),
                                             items_of(names)[is_left ? 0 : 1]);
    });
    if (!method) return {};
    py::object result = context_.perform(Call(method, std::array{tensor.ptr(), other.ptr()}));
    return result.ptr() != Py_NotImplemented ? result : py::object();
  }

  RuleContext& context_;
  const Call& call_;
  Objects values_;
  py::object held_name_;
  std::string_view name_;
  Numbers::Caution caution_;
};

}  // namespace

py::object read_number(RuleContext& context, py::handle tensor) {
  context.access.require_tensor(tensor);
  const at::Tensor& given = as_tensor(tensor);
  const bool is_constant = context.recorder.is_literal(given) && !context.recorder.literals_vary();
  if (is_constant || !is_unobserved(tensor) || given.numel() != 1 || given.is_meta() ||
      given.scalar_type() == at::kUInt64)
    return {};
  py::object value;
  {
    const RealRecorder::CallPolicyGuard unrecorded(context.recorder,
                                                   RealRecorder::CallPolicy::Ignore);
    value = to_python(c10::IValue(given.item()));
  }
  return is_plain_number(value) ? context.numbers.item(tensor, value) : py::object();
}

bool delegate_instruction(RuleContext& context, Step& step) {
  if (step.instruction().touch == Touch::Truth) return defer_check(context, step);
  if (step.instruction().op == Op::Call && step.instruction().arg == 1 &&
      step.call().function.is(as_object(&PyBool_Type)))
    return defer_check(context, step);
  const int depth = depth_of_subject(step.instruction());
  if (depth < 0 || !needs_computing(context, step, depth)) return false;
  context.notes.comparison = {asserted_truth(step), !context.may_break() && is_passed_on(step)};
  context.substitute(step, depth, deputy_class()(py::make_tuple(step.peek(depth))));
  return true;
}

py::object compute(RuleContext& context, const Call& call) {
  if (context.heap.phase() != Phase::Program || call.values.empty()) return {};
  if (py::object result = compute_with_numpy(context, call)) return result;
  // The numbers in an outer list are tracked only once it is read.
  const bool may_matter = context.numbers.any() || is_tensor(call.values[0]) ||
                          (call.values.size() == 1 && PyList_CheckExact(call.values[0].ptr()));
  return may_matter && !call.keywords ? Computation(context, call).run() : py::object();
}

}  // namespace fxx::compile
