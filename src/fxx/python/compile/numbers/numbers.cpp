#include "fxx/python/compile/numbers/numbers.h"

#include <algorithm>
#include <bit>

#include "fxx/python/convert/values.h"
#include "fxx/python/cpython/objects.h"

namespace fxx::compile {
namespace {

using Source = Term::Source;
using Failure = RealRecorder::Failure;

struct Meaning {
  Builtin op;
  bool swaps = false;
};

/// The node for a Python function, if the executor computes it itself.
std::optional<Meaning> meaning_of(py::handle function, size_t arity) {
  using enum Builtin;
  struct Row {
    const char* module;
    std::initializer_list<const char*> names;
    Meaning meaning;
  };
  static const auto kMeanings = [] {
    const std::initializer_list<Row> rows = {
        {"operator", {"add", "iadd"}, {Add}},
        {"operator", {"sub", "isub"}, {Sub}},
        {"operator", {"mul", "imul"}, {Mul}},
        {"operator", {"truediv", "itruediv"}, {TrueDiv}},
        {"operator", {"floordiv", "ifloordiv"}, {FloorDiv}},
        {"operator", {"mod", "imod"}, {Mod}},
        {"operator", {"pow", "ipow"}, {Pow}},
        {"operator", {"eq"}, {Eq}},
        {"operator", {"ne"}, {Ne}},
        {"operator", {"lt"}, {Lt}},
        {"operator", {"le"}, {Le}},
        {"operator", {"gt"}, {Lt, true}},
        {"operator", {"ge"}, {Le, true}},
        {"operator", {"not_"}, {Not}},
        {"operator", {"neg"}, {Neg}},
        {"operator", {"abs"}, {Abs}},
        {"operator", {"index"}, {Trunc}},
        {"builtins", {"abs"}, {Abs}},
        {"builtins", {"pow"}, {Pow}},
        {"builtins", {"min"}, {Min}},
        {"builtins", {"max"}, {Max}},
        {"builtins", {"round"}, {Round}},
        {"builtins", {"int"}, {Trunc}},
        {"builtins", {"float"}, {Float}},
        {"math", {"trunc"}, {Trunc}},
        {"math", {"floor"}, {Floor}},
        {"math", {"ceil"}, {Ceil}},
        {"math", {"sqrt"}, {Sqrt}},
    };
    ska::flat_hash_map<const PyObject*, Meaning> meanings;
    for (const auto& [module, names, meaning] : rows) {
      for (const char* name : names) meanings.emplace(import_forever(module, name).ptr(), meaning);
    }
    return meanings;
  }();
  const auto found = kMeanings.find(function.ptr());
  if (found == kMeanings.end() || info(found->second.op).arity != arity) return std::nullopt;
  return found->second;
}

c10::Scalar scalar_of(py::handle number) { return to_ivalue(number).toScalar(); }

/// Whether the executor gives what Python gave. It has no negative powers of integers, for one.
bool reproduces(Builtin op, const Objects& operands, py::handle result) {
  try {
    const c10::Scalar own = evaluate(op, scalar_of(operands.front()), scalar_of(operands.back()));
    return same_value(to_python(c10::IValue(own)), result);
  } catch (const c10::Error&) {
    return false;
  }
}

uint64_t word(const void* address) { return reinterpret_cast<uintptr_t>(address); }

/// A longer chain of arithmetic is handed to the graph as its result.
constexpr int kMaxDepth = 32;

}  // namespace

bool Numbers::is_in(py::handle sequence) const {
  return !by_address_.empty() && (PyTuple_Check(sequence.ptr()) || PyList_Check(sequence.ptr())) &&
         std::ranges::any_of(items_of(sequence), [&](py::handle i) { return find(i) != nullptr; });
}

py::object Numbers::add(py::handle value, Term term) {
  term.value = unshared_number(value);
  note_copy(term.value, value);
  Term& added = terms_.emplace_back(std::move(term));
  by_address_.emplace(added.value.ptr(), &added);
  return added.value;
}

py::object Numbers::track_input(py::handle value, Reg reg) {
  guards_.check_number(reg, value);
  py::object tracked = add(value, {.source = Source::Guard, .reg = reg});
  inputs_.push_back(&terms_.back());
  return tracked;
}

void Numbers::track_input_sizes(py::handle tensor, Reg reg, Dimensions varying) {
  tensors_.emplace(tensor.ptr(), Sized{borrow(tensor), reg, varying, TensorGuard(tensor)});
}

std::optional<Dimensions> Numbers::varying_sizes(const at::Tensor& tensor) const {
  const auto found = tensors_.find(python_object_of(tensor).ptr());
  if (found == tensors_.end() || !found->second.as_given) return std::nullopt;
  return found->second.varying;
}

const Numbers::Sized* Numbers::as_input(py::handle tensor) const {
  const auto found = tensors_.find(tensor.ptr());
  return found != tensors_.end() && recorder_.is_as_declared(as_tensor(tensor)) ? &found->second
                                                                                : nullptr;
}

py::object Numbers::measure_input(const Sized& input, int64_t dim, int64_t value) {
  const Dimensions asked = dim == kAllDimensions ? ~Dimensions{0} : Dimensions{1} << dim;
  if ((input.varying & asked) == 0 || !input.as_given) return py::int_(value);
  py::object& known = known_[{word(&input), std::bit_cast<uint64_t>(dim)}];
  if (!known) {
    const Reg reg = guards_.load({.code = Command::Size, .a = input.reg, .number = dim});
    known = add(py::int_(value),
                {.source = Source::Guard, .reg = reg, .operands = {input.tensor, py::int_(dim)}});
  }
  return known;
}

py::object Numbers::size(py::handle tensor, int64_t dim) {
  static const Operator& sym_size = Operator::named("aten::sym_size.int");
  const int64_t value = as_tensor(tensor).size(dim);
  if (const Sized* input = as_input(tensor)) return measure_input(*input, dim, value);
  return measure(
      sym_size, tensor, {c10::IValue(dim)}, py::int_(value),
      recorder_.is_likely_static(as_tensor(tensor), dim) ? Source::LikelyStatic : Source::Data);
}

void Numbers::track_sizes(py::handle tensor, py::handle shape) {
  auto* tuple = reinterpret_cast<PyTupleObject*>(shape.ptr());
  for (int64_t d = 0; d < Py_SIZE(tuple); ++d)
    Py_SETREF(tuple->ob_item[d], size(tensor, d).release().ptr());
}

py::object Numbers::element_count(py::handle tensor) {
  static const Operator& sym_numel = Operator::named("aten::sym_numel");
  const int64_t value = as_tensor(tensor).numel();
  if (const Sized* input = as_input(tensor)) return measure_input(*input, kAllDimensions, value);
  return measure(sym_numel, tensor, {}, py::int_(value));
}

py::object Numbers::measure(const Operator& op, py::handle tensor, Arguments more, py::handle value,
                            Source if_by_data) {
  const Sizing sizing = recorder_.sizing_of(as_tensor(tensor));
  if (sizing == Sizing::Fixed) return borrow(value);
  Node* subject = recorder_.node_of(as_tensor(tensor));
  Key key = {word(&op), word(subject)};
  for (const Argument& each : more) {
    const c10::IValue* constant = each.constant();
    key.push_back(constant != nullptr ? constant->toInt()
                                      : static_cast<int>(std::get<c10::MemoryFormat>(each)));
  }
  py::object& known = known_[std::move(key)];
  if (!known) {
    more.insert(more.begin(), subject);
    Node* node = recorder_.compute(&op, std::move(more), scalar_of(value), Failure::Impossible);
    known = conclude(node, value, sizing == Sizing::ByData ? if_by_data : Source::Graph);
  }
  return known;
}

py::object Numbers::item(py::handle tensor, py::handle value) {
  static const Operator& item = Operator::named("aten::item");
  const at::Tensor& given = as_tensor(tensor);
  const bool has_one = recorder_.sizing_of(given) == Sizing::Fixed;
  Node* node = recorder_.compute(&item, {recorder_.node_of(given)}, scalar_of(value),
                                 has_one ? Failure::Impossible : Failure::Likely);
  return add(value,
             {.source = recorder_.is_literal(given) ? Source::Graph : Source::Data, .node = node});
}

void Numbers::assert_truth(py::handle tensor, bool truth) {
  static const Operator& is_nonzero = Operator::named("aten::is_nonzero");
  recorder_.note_fallible("an assertion");
  Node* node = recorder_.compute(&is_nonzero, {recorder_.node_of(as_tensor(tensor))}, truth,
                                 Failure::Likely);
  conclude(node, py::bool_(truth), Source::Data, {.asserted = truth});
}

py::object Numbers::apply(py::handle function, const Objects& operands, Caution caution) {
  Key key = {word(function.ptr())};
  Term::Source source = Source::Guard;
  for (const py::object& operand : operands) {
    const Term* term = find(operand);
    if (term != nullptr) source = std::max(source, term->source);
    key.insert(key.end(), {word(term != nullptr ? nullptr : Py_TYPE(operand.ptr())),
                           term != nullptr ? word(term) : bits_of(operand)});
  }
  if (const auto known = known_.find(key); known != known_.end()) return known->second;

  auto result = py::reinterpret_steal<py::object>(
      PyObject_Vectorcall(function.ptr(), pointers_to(operands).data(), operands.size(), {}));
  if (!result) PyErr_Clear();  // The caller makes the call again, and the program gets the error.
  if (!result || !(is_plain_number(result) || PyBool_Check(result.ptr()))) {
    for (const py::object& operand : operands) pin(operand);
    return {};
  }
  if (std::ranges::none_of(operands, [&](py::handle operand) { return find(operand); }))
    return result;
  py::object tracked = source == Source::Guard
                           ? in_guards(function, operands, result)
                           : in_graph(function, operands, result, source, caution);
  if (Term* term = find(tracked)) {
    term->function = borrow(function);
    term->arguments = operands;
  }
  return known_[std::move(key)] = std::move(tracked);
}

void Numbers::decide_identity(py::handle a, py::handle b) {
  static const py::handle is_same = import_forever("operator", "is_");
  static const py::handle is_equal = import_forever("operator", "eq");
  std::vector<Reg> registers;
  for (const py::handle number : {a, b}) {
    const auto found = by_address_.find(number.ptr());
    if (found == by_address_.end()) {
      registers.push_back(register_of(number));
    } else if (found->second->source == Source::Guard) {
      registers.push_back(found->second->reg);
    } else {
      // The graph makes new objects, but for the small ints.
      if (PyLong_CheckExact(a.ptr())) apply(is_equal, {borrow(a), borrow(b)}, {});
      return;
    }
  }
  guards_.check_equal(guards_.load_call(register_of(is_same), std::move(registers), {}),
                      py::bool_(original(a).is(original(b))));
}

bool Numbers::derives(py::handle number, py::handle source, int steps) const {
  const Term* term = find(number);
  if (term == nullptr || number.is(source)) return term != nullptr;
  return steps > 0 && std::ranges::any_of(term->arguments, [&](py::handle argument) {
           return derives(argument, source, steps - 1);
         });
}

void Numbers::untrack(py::handle object, Kind kind) const {
  if (originals_.empty()) return;
  const auto put_back = [&](PyObject*& value) {
    if (PyObject* own = original(value).ptr(); own != value) Py_SETREF(value, Py_NewRef(own));
  };
  if (kind == Kind::Dict) {
    for (const auto [key, value] : borrow<py::dict>(object)) {
      if (!original(value).is(value))
        check(PyDict_SetItem(object.ptr(), key.ptr(), original(value).ptr()));
    }
  } else if (kind == Kind::List || kind == Kind::Tuple) {
    std::ranges::for_each(std::span(PySequence_Fast_ITEMS(object.ptr()), Py_SIZE(object.ptr())),
                          put_back);
  } else if (kind == Kind::Cell) {
    put_back(member_at(object, offsetof(PyCellObject, ob_ref)));
  } else if (kind == Kind::Instance || kind == Kind::Holder) {
    for (const Member& member : members_of(Py_TYPE(object.ptr())))
      put_back(member_at(object, member.offset));
  }
}

/// Guards call the same function, so its meaning needs no second definition.
py::object Numbers::in_guards(py::handle function, const Objects& operands, py::handle result) {
  std::vector<Reg> registers;
  for (const py::object& operand : operands) registers.push_back(register_of(operand));
  const Reg reg = guards_.load_call(register_of(function), std::move(registers), {});
  if (PyBool_Check(result.ptr())) {
    guards_.check_equal(reg, result);
    return borrow(result);
  }
  guards_.check_number(reg, result);
  const auto is_int = [](py::handle number) { return PyLong_CheckExact(number.ptr()); };
  const std::optional<Meaning> meaning = meaning_of(function, operands.size());
  int depth = 0;
  for (const py::object& operand : operands) {
    if (const Term* term = find(operand)) depth = std::max(depth, term->depth + 1);
  }
  if (!meaning || depth > kMaxDepth || !is_int(result) || !std::ranges::all_of(operands, is_int))
    return add(result, {.source = Source::Guard, .reg = reg});
  return add(result, {.source = Source::Guard,
                      .reg = reg,
                      .op = meaning->op,
                      .operands = operands,
                      .depth = depth});
}

py::object Numbers::in_graph(py::handle function, const Objects& operands, py::handle result,
                             Term::Source source, Caution caution) {
  using enum Builtin;
  const std::optional<Meaning> meaning = meaning_of(function, operands.size());
  const Objects ordered = meaning && meaning->swaps ? Objects{operands[1], operands[0]} : operands;
  const bool is_native = meaning && reproduces(meaning->op, ordered, result);
  // The type of these results would follow the values.
  if (!is_native && meaning && meaning->op == Pow && !PyFloat_Check(operands[0].ptr())) {
    for (const py::object& operand : operands) pin(operand);
    return borrow(result);
  }
  Arguments arguments;
  for (const py::object& operand : ordered) arguments.push_back(argument(operand));

  const auto is_any_of = [&](std::initializer_list<Builtin> ops) {
    return is_native && std::ranges::count(ops, meaning->op) > 0;
  };
  const bool is_total =
      is_any_of({Add, Sub, Mul, Min, Max, Eq, Ne, Lt, Le, Not, Neg, Abs, Float}) ||
      (is_any_of({TrueDiv, FloorDiv, Mod}) && find(operands[1]) == nullptr);
  const Failure failure = is_total                ? Failure::Impossible
                          : caution.may_be_caught ? Failure::Likely
                                                  : Failure::Unlikely;
  const Target target =
      is_native ? Target(meaning->op) : Target(std::make_shared<PythonFunction>(borrow(function)));
  return conclude(recorder_.compute(target, std::move(arguments), scalar_of(result), failure),
                  result, source, caution.comparison);
}

/// A truth cannot be followed by its address, so the program has decided on it.
py::object Numbers::conclude(Node* node, py::handle result, Term::Source source,
                             Comparison comparison) {
  static const Operator& expect = Operator::named("fxx::expect");
  static const Operator& assert_scalar = Operator::named("aten::_assert_scalar");
  if (!PyBool_Check(result.ptr())) return add(result, {.source = source, .node = node});
  const bool is_assertion =
      source >= Source::LikelyStatic && comparison.asserted == (result.ptr() == Py_True);
  if (source >= Source::LikelyStatic && !is_assertion) {
    const bool may_speculate = comparison.may_speculate || (source == Source::LikelyStatic &&
                                                            recorder_.may_speculate_on_data());
    if (!may_speculate || comparison.asserted) throw Refusal(Reason::DecidesOnData);
    recorder_.note_speculation_on_data("a comparison");
  }
  if (result.ptr() == Py_False)
    node = recorder_.compute(Builtin::Not, {node}, true, Failure::Impossible);
  if (is_assertion) {
    recorder_.note_fallible("an assertion");
    recorder_.compute(&assert_scalar, {node, c10::IValue("an assertion failed")}, true,
                      Failure::Likely);
  } else {
    recorder_.speculate(expect, {node});
  }
  return borrow(result);
}

void Numbers::pin(py::handle number) {
  Term* term = find(number);
  if (term == nullptr) return;
  if (term->source == Source::Guard) {
    guards_.check_equal(term->reg, original(number));
  } else {
    if (term->source == Source::Data) throw Refusal(Reason::DecidesOnData);
    Node* same =
        recorder_.compute(Builtin::Eq, {term->node, to_ivalue(number)}, true, Failure::Impossible);
    conclude(same, Py_True, term->source);
  }
  term->pinned = true;
}

void Numbers::pin_sizes(py::handle tensor) {
  for (int64_t d = 0; d < as_tensor(tensor).dim(); ++d) pin(size(tensor, d));
}

void Numbers::pin_inputs() {
  for (const Term* input : inputs_) pin(input->value);
  for (auto& [address, sized] : tensors_) {
    if (auto guard = std::exchange(sized.as_given, {}))
      guards_.check_tensor(sized.reg, std::move(*guard));
  }
}

Argument Numbers::argument(py::handle number) {
  Term* term = find(number);
  return term != nullptr ? Argument(node_of(*term)) : Argument(to_ivalue(number));
}

Reg Numbers::register_of(py::handle number) {
  if (const Term* term = find(number)) return term->reg;
  return guards_.load_constant(number);
}

Node* Numbers::node_of(Term& term) {
  static const Operator& sym_size = Operator::named("aten::sym_size.int");
  static const Operator& sym_numel = Operator::named("aten::sym_numel");
  if (term.node != nullptr) return term.node;
  const c10::Scalar example = scalar_of(term.value);
  if (term.op) {
    Arguments operands;
    for (const py::object& operand : term.operands) operands.push_back(argument(operand));
    term.node = recorder_.compute(*term.op, std::move(operands), example, Failure::Impossible);
  } else if (!term.operands.empty() && as_input(term.operands[0]) != nullptr) {
    const auto dim = term.operands[1].cast<int64_t>();
    Arguments operands = {recorder_.node_of(as_tensor(term.operands[0]))};
    if (dim != kAllDimensions) operands.emplace_back(c10::IValue(dim));
    term.node = recorder_.compute(dim != kAllDimensions ? &sym_size : &sym_numel,
                                  std::move(operands), example, Failure::Impossible);
  } else {
    term.node = recorder_.number_input(term.reg, example);
  }
  return term.node;
}

void Numbers::fill(Registers& registers) const {
  for (const Term& term : terms_) {
    if (term.source == Source::Guard) registers[term.reg] = term.value;
  }
}

}  // namespace fxx::compile
