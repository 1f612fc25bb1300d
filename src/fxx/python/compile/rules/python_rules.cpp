// The rules for Python's builtins and its standard library.
#include <ranges>

#include "fxx/python/compile/effects/texts.h"
#include "fxx/python/compile/heap/identity.h"
#include "fxx/python/compile/numbers/arithmetic.h"
#include "fxx/python/compile/rules/overrides.h"
#include "fxx/python/compile/rules/rules.h"
#include "fxx/python/compile/rules/support.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/cpython/objects.h"

namespace fxx::compile {
namespace {

/// A handler that only looks at the call before it is made.
template <void (*kLook)(RuleContext&, Call&)>
py::object after(RuleContext& context, Call& call, const Rule& /*rule*/) {
  context.attempt([&] { kLook(context, call); });
  return context.run(call);
}

/// `sum(genexpr)` and its like, which would pin each number as it comes.
template <Rule::Handler* kThen>
py::object gathering(RuleContext& context, Call& call, const Rule& rule) {
  const py::handle gather = hooks().gather_numbers;
  if (call.values.size() == 1 && call[0] && PyGen_CheckExact(call[0].ptr()) &&
      context.heap.phase() == Phase::Program) {
    context.attempt([&] { context.heap.adopt_known(gather); });
    call.values[0] = context.perform(call.to(gather));
  }
  return kThen(context, call, rule);
}

/// They would ask a tensor for its length too, as a mere hint.
py::object new_sequence(RuleContext& context, Call& call, const Rule& rule) {
  static const py::handle iterate = import_forever("builtins", "iter");
  if (call.values.size() == 1 && call[0] && is_tensor(call[0]) && !has_torch_function(call[0]) &&
      context.heap.phase() == Phase::Program &&
      context.recorder.sizing_of(as_tensor(call[0])) == Sizing::ByData) {
    context.attempt([&] { context.heap.adopt_known(iterate); });
    call.values[0] = context.perform(call.to(iterate));
  }
  return pure(context, call, rule);
}

template <Rule::Handler* kOtherwise>
py::object subscript(RuleContext& context, Call& call, const Rule& rule) {
  if (call.values.size() != rule.least_arguments || call.keywords)
    return kOtherwise(context, call, rule);
  py::object result = subscript_tensor(context, call);
  if (!result && is_numpy_data(context, call[0])) result = compute(context, call);
  return result ? result : kOtherwise(context, call, rule);
}

py::object unbound_method(const Call& call) {
  return as_object(native_base(Py_TYPE(call[0].ptr()))).attr(call.callee.attr("__name__"));
}

// Attributes.

template <py::handle (Access::*kGet)(py::handle, py::handle)>
void get_attribute(RuleContext& context, Call& call) {
  context.heap.settle(call[1]);
  if (PyUnicode_CheckExact(call[1].ptr())) {
    (context.access.*kGet)(call[0], call[1]);
    return;
  }
  if (PyUnicode_Check(call[1].ptr())) throw Refusal(Reason::OpaqueObject, describe_object(call[1]));
}

py::object read_attribute(RuleContext& context, Call& call, const Rule& rule) {
  bool is_for_graph = false;
  context.attempt([&] { is_for_graph = is_wrapper_state(context, call[0], call[1]); });
  return is_for_graph ? opaque(context, call, rule)
                      : after<get_attribute<&Access::attribute>>(context, call, rule);
}

template <void (Access::*kSet)(py::handle, py::handle, py::handle), size_t kCount>
void set_attribute(RuleContext& context, Call& call) {
  if (call.values.size() != kCount || !PyUnicode_Check(call[1].ptr())) return;
  context.heap.settle(call[1]);
  (context.access.*kSet)(call[0], call[1], call[2]);
}

void get_through(RuleContext& context, Call& call) {
  const py::object name = py::getattr(call[0], "__name__", py::str("a descriptor"));
  context.access.get_through(call[0], call[1].is_none() ? py::handle() : call[1], name);
}

void set_through(RuleContext& context, Call& call) {
  const py::object name = py::getattr(call[0], "__name__", py::str("a descriptor"));
  context.access.set_through(call[0], call[1], name, call[2]);
}

void attributes_of(RuleContext& context, Call& call) {
  static const py::handle name = interned("__dict__");
  if (!call[0]) throw Refusal(Reason::UnknownCall, "vars()");
  context.access.attribute(call[0], name);
}

// Containers.

template <void (Access::*kRead)(py::handle, py::handle)>
void with_key(RuleContext& context, Call& call) {
  (context.access.*kRead)(call[0], call[1]);
}

template <void (Access::*kSet)(py::handle, py::handle, py::handle), size_t kCount>
void set_item(RuleContext& context, Call& call) {
  if (call.values.size() == kCount) (context.access.*kSet)(call[0], call[1], call[2]);
}

py::object rewrite(RuleContext& context, Call& call, const Rule& rule) {
  context.attempt([&] {
    read_arguments(context, call, rule.reads);
    context.side_effects.rewrite(call[0], context.heap.kind_of(call[0]));
  });
  return context.run(call);
}

/// `append` and its like work on any contents, so a log may grow without a new capture.
py::object blind_change(RuleContext& context, Call& call, const Rule& rule) {
  if (call.values.size() != rule.least_arguments || call.keywords)
    return context.run(call);  // It raises.
  bool is_blind = false;
  context.attempt(
      [&] { is_blind = rule.reads.last() != Read::Deep || context.heap.is_simple_key(call[1]); });
  if (!is_blind) return rewrite(context, call, rule);
  context.attempt([&] {
    const bool matters =
        context.heap.find(call[0]) != nullptr || context.heap.phase() != Phase::Program;
    if (matters)
      return context.side_effects.change(unbound_method(call),
                                         {call.values.begin(), call.values.end()});
    context.heap.read(call[0], context.heap.kind_of(call[0]));
  });
  return context.run(call);
}

py::object length(RuleContext& context, Call& call, const Rule& rule) {
  py::object varying;
  if (call.values.size() == 1 && call[0])
    context.attempt([&] { varying = context.heap.varying_length(call[0]); });
  return varying ? varying : numeric(context, call, rule);
}

void extend(RuleContext& context, Call& call) {
  if (call.values.size() == 2) context.access.update(call[0], call[1]);
}

/// `OrderedDict` goes through the methods of a subclass.
bool changes_one_entry(RuleContext& context, const Call& call) {
  context.access.entry(call[0], call[1]);
  if (call.values.size() > 3) return false;
  if (!call.keywords && !is_python_class(Py_TYPE(call[0].ptr())) &&
      context.heap.is_simple_key(call[1]))
    return true;
  context.side_effects.rewrite(call[0], Kind::Dict);
  return false;
}

void pop_entry(RuleContext& context, Call& call) {
  if (changes_one_entry(context, call)) context.side_effects.set_entry(call[0], call[1], {});
}

void set_default(RuleContext& context, Call& call) {
  if (changes_one_entry(context, call) && !context.heap.entry(call[0], call[1]))
    context.side_effects.set_entry(call[0], call[1], call[2] ? call[2] : py::none());
}

/// `dict(...)` and `update`: a mapping's values are only stored, but pairs are unpacked.
void read_pairs(RuleContext& context, Call& call, size_t position) {
  if (!call[position]) return;
  if (PyDict_Check(call[position].ptr())) return context.access.iterate(call[position]);
  call.values[position] = inspecting(context, call[position]);
}

void new_dict(RuleContext& context, Call& call) { read_pairs(context, call, call.count() - 1); }

void update_dict(RuleContext& context, Call& call) {
  if (call.count() > 1) read_pairs(context, call, call.count() - 1);
  context.side_effects.rewrite(call[0], Kind::Dict);
}

void copy_container(RuleContext& context, Call& call) {
  static const py::handle name = interned("default_factory");
  context.access.iterate(call[0]);
  if (is_default_dict(call[0])) context.access.attribute(call[0], name);
}

// Construction.

const Rule* constructor_rule(PyTypeObject* type) {
  return find_rule("new", PyType_FastSubclass(type, Py_TPFLAGS_BASE_EXC_SUBCLASS)
                              ? "BaseException"
                              : native_base(type)->tp_name);
}

py::object new_partial(RuleContext& context, Call& call, const Rule& /*rule*/) {
  // It takes in the arguments of a partial that it is given.
  context.attempt([&] {
    if (call[0] && is_instance(call[0], call.callee))
      context.access.iterate(call[0].attr("keywords"));
  });
  py::object partial = context.run(call);
  context.heap.note_fresh(partial.attr("keywords"));
  return partial;
}

/// `Base.__new__(cls, ...)`. A mutable object gets its contents from `__init__`.
py::object allocate(RuleContext& context, Call& call, const Rule& rule) {
  const Rule* constructor = constructor_rule(as_type(call[0]));
  if (constructor == nullptr || !PyType_Check(call[1].ptr()) || call[0].is(as_object(&PyType_Type)))
    return unknown(context, call, rule);
  context.attempt([&] {
    context.heap.adopt_known(call[1]);
    const Kind kind = classify(as_type(call[0]));
    if (!is_mutable_container(kind) && kind != Kind::Instance)
      read_arguments(context, call, constructor->reads, 2);
  });
  py::object object = context.run(call);
  if (constructor->handler == new_partial) context.heap.note_fresh(object.attr("keywords"));
  return object;
}

py::object initialize(RuleContext& context, Call& call, const Rule& rule) {
  PyTypeObject* base = PyDescr_TYPE(call.callee.ptr());
  const Rule* constructor = constructor_rule(base);
  if (base == &PyBaseObject_Type) return context.run(call);
  if (constructor == nullptr) return unknown(context, call, rule);
  context.attempt([&] {
    const Kind kind = context.heap.kind_of(call[0]);
    if (kind == Kind::Dict) return update_dict(context, call);
    read_arguments(context, call, constructor->reads, 1);
    if (is_mutable_container(kind)) {
      context.side_effects.rewrite(call[0], kind);
    } else {
      context.side_effects.change_unknown(call[0]);
    }
  });
  return context.run(call);
}

py::object type_of(RuleContext& context, Call& call, const Rule& rule) {
  if (call.values.size() != 1) return unknown(context, call, rule);
  context.attempt([&] { context.heap.kind_of(call[0]); });
  return context.run(call);
}

/// `type.__call__(cls, ...)` from a metaclass, and `operator.call`.
py::object forward_call(RuleContext& context, Call& call, const Rule& rule) {
  const bool is_slot = !PyCFunction_Check(call.callee.ptr());
  Call inner = call.to(call[0]);
  inner.values.erase(inner.values.begin());
  if (is_slot && PyType_Check(call[0].ptr())) return context.construct(inner);
  if (is_slot && is_python_class(Py_TYPE(call[0].ptr()))) return unknown(context, call, rule);
  return context.perform(std::move(inner));
}

/// `__reduce_ex__`, by which `copy` takes an object apart.
py::object reduce(RuleContext& context, Call& call, const Rule& /*rule*/) {
  static const py::handle slot_names = import_forever("copyreg", "_slotnames");
  context.attempt([&] {
    const py::handle object = call[0];
    const Kind kind = context.heap.kind_of(object);
    if (kind != Kind::Instance && kind != Kind::Value && !is_container(kind))
      throw Refusal(Reason::OpaqueObject, describe_object(object));
    slot_names(py::type::handle_of(object));  // Its first call writes to the class.
    for (const py::handle helper : items_of(hooks().COPYREG_FUNCTIONS))
      context.heap.adopt_known(helper);
    copy_container(context, call);
    if (const py::handle attributes = context.heap.instance_dict(object, kind, /*make=*/true))
      context.access.iterate(attributes);
    for (const auto& [offset, name] : members_of(Py_TYPE(object.ptr())))
      context.heap.member(object, offset, py::str(name));
  });
  py::object parts = context.run(call);
  // The arguments and the state are tuples of their own.
  if (PyTuple_CheckExact(parts.ptr()) && Py_REFCNT(parts.ptr()) == 1) {
    for (const py::handle part : items_of(parts)) context.heap.note_if_fresh(part);
  }
  return parts;
}

// Functions.

py::object extreme(RuleContext& context, Call& call, const Rule& /*rule*/) {
  const bool largest = text_of(call.callee.attr("__name__")) == "max";
  context.attempt(
      [&] { read_arguments(context, call, call.count() == 1 ? Read::DeepItems : Read::Deep); });
  if (call.values.size() == 1 && call[0] && PyIter_Check(call[0].ptr()) != 0) {
    const py::handle gather = hooks().gather_if_tensors;
    context.attempt([&] { context.heap.adopt_known(gather); });
    call.values[0] = context.perform(call.to(gather));
  }
  py::object chosen = choose(context, call, largest);
  return chosen ? chosen : context.run(call);
}

void start_iteration(RuleContext& context, Call& call) {
  read_arguments(context, call,
                 call.count() == 1 ? Reads(Read::Iterated) : Reads(Read::CalledAsKey, Read::Deep));
}

py::object address(RuleContext& context, Call& call, const Rule& /*rule*/) {
  const py::handle only_compare = hooks().ID_USERS;
  context.attempt([&] {
    if (is_atom(call[0]) && context.is_called_from(only_compare)) return;
    guard_address(context, call[0]);
    if (is_atom(call[0])) call.values[0] = borrow(context.numbers.original(call[0]));
  });
  py::object number = context.run(call);
  context.attempt([&] {
    if (context.is_called_from(only_compare)) return;
    if (PyType_Check(call[0].ptr())) {
      context.heap.adopt_known(call[0]);
      return;
    }
    if (context.heap.find(call[0]) != nullptr) {
      context.heap.pin(call[0]);
    } else {
      context.reconstructor.note_address(number);
    }
  });
  return number;
}

void compare_identity(RuleContext& context, Call& call) {
  guard_identity(context, call[0], call[1]);
  for (py::object& value : call.values) value = borrow(context.numbers.original(value));
}

void hash(RuleContext& context, Call& call) {
  context.access.reveal(call[0]);
  if (!context.heap.is_constant(call[0]) &&
      Py_TYPE(call[0].ptr())->tp_hash == PyBaseObject_Type.tp_hash)
    context.heap.pin(call[0]);
}

/// Only classes matter to `isinstance` and its like, whichever argument is the instance.
void know_classes(RuleContext& context, py::handle value) {
  const Nesting nesting;
  context.heap.kind_of(value);
  if (PyType_Check(value.ptr())) context.heap.adopt_known(value);
  if (!PyTuple_CheckExact(value.ptr())) return;
  for (const py::handle item : items_of(value)) {
    if (PyType_Check(item.ptr()) || PyTuple_CheckExact(item.ptr())) know_classes(context, item);
  }
}

void check_class(RuleContext& context, Call& call) {
  for (const py::object& value : call.values) know_classes(context, value);
}

/// An abstract class keeps its answers in caches, which stay right as long as the token does.
py::object check_abstract_class(RuleContext& context, Call& call, const Rule& rule) {
  static const py::handle token = import_forever("abc", "get_cache_token");
  Call ask(token, {});
  query(context, ask, rule);
  context.attempt([&] { check_class(context, call); });
  return call.run();
}

py::object show(RuleContext& context, Call& call, const Rule& rule) {
  py::object text = defer_text(context, call);
  return text ? text : pure(context, call, rule);
}

/// A field such as `{0.name}` would read an attribute out of sight.
py::object format_text(RuleContext& context, Call& call, const Rule& rule) {
  context.attempt([&] {
    const bool is_plain =
        std::ranges::all_of(call.values, [&](py::handle v) { return context.heap.is_constant(v); });
    if (!is_plain && hooks().has_compound_fields(call[0]).ptr() == Py_True)
      throw Refusal(Reason::UnknownCall, "a format field with . or [");
  });
  return show(context, call, rule);
}

/// `itemgetter`, `attrgetter` and `methodcaller`, as the calls that they stand for.
py::object call_getter(RuleContext& context, Call& call, const Rule& rule) {
  const py::handle stand_in = hooks().call_getter;
  if (call.values.size() != 2) return context.run(call);  // It raises.
  const py::tuple recipe = call[0].attr("__reduce__")();
  if (!PyType_Check(recipe[0].ptr())) return unknown(context, call, rule);
  context.attempt([&] { context.heap.adopt_known(stand_in); });
  const py::object name = recipe[0].attr("__name__");
  return context.perform(Call(stand_in, std::array{name.ptr(), recipe[1].ptr(), call[1].ptr()}));
}

// Context variables.

void read_context(RuleContext& context, Call& call) {
  static const py::handle peek =
      py::cpp_function(
          [](py::handle variable, bool with_default) {
            PyObject* value = nullptr;
            check(PyContextVar_Get(variable.ptr(), with_default ? nullptr : Py_NotImplemented,
                                   &value));
            return value != nullptr ? own(value) : borrow(Py_NotImplemented);
          },
          py::name("context_value"))
          .release();
  const Outer* outer = context.heap.read(call[0], Kind::ContextVar);
  if (outer == nullptr || outer->writes || !context.notes.asked.insert(call[0].ptr()).second)
    return;
  Guards& guards = context.heap.guards();
  const Reg callee = guards.load_constant(peek);
  for (const py::handle with_default : {Py_False, Py_True}) {
    const Reg reg =
        guards.load_call(callee, {outer->reg, context.heap.register_of(with_default)}, {});
    context.heap.adopt(peek(call[0], with_default), reg);
  }
}

py::object write_context(RuleContext& context, Call& call, const Rule& /*rule*/) {
  context.attempt([&] { read_context(context, call); });
  py::object token = context.run(call);
  context.attempt([&] {
    // A block that resets what it has set can run twice.
    const auto is_given = [&](const py::object& open) { return open.is(call[1]); };
    if (context.heap.phase() == Phase::Opaque &&
        (!token.is_none() || std::erase_if(context.notes.tokens, is_given) > 0)) {
      if (!token.is_none()) context.notes.tokens.push_back(token);
      return context.heap.taint(call[0]);
    }
    context.side_effects.changed(unbound_method(call), {call.values.begin(), call.values.end()},
                                 token);
  });
  return token;
}

/// The program's own exceptions need no guard, but its caller may be handling one.
py::object handled_exception(RuleContext& context, Call& call, const Rule& rule) {
  if (context.notes.began_in_handler) return unknown(context, call, rule);
  context.notes.needs_no_handler = true;
  return context.run(call);
}

py::object make_weak_reference(RuleContext& context, Call& call, const Rule& rule) {
  if (call.values.size() != 1) return unknown(context, call, rule);
  return context.heap.find(call[0]) != nullptr ? query(context, call, rule) : context.run(call);
}

/// The engine may keep an object of the call's own alive for longer than eager would.
py::object follow_weak_reference(RuleContext& context, Call& call, const Rule& rule) {
  if (context.heap.find(call[0]) != nullptr) return query(context, call, rule);
  const py::handle referent = referent_of(call[0]);
  const bool is_held = std::ranges::any_of(context.frames(), [&](const Frame& frame) {
    return std::ranges::any_of(std::views::iota(0, as_code(frame.code)->co_nlocalsplus),
                               [&](int i) { return frame.local(i).is(referent); });
  });
  return is_held && !referent.is_none() ? context.run(call)
                                        : unknown_computation(context, call, rule);
}

/// A C context manager that a library uses for its own bookkeeping.
py::object harmless_context(RuleContext& context, Call& call, const Rule& rule) {
  return context.is_called_from(hooks().HARMLESS_CONTEXT_USERS) ? context.run(call)
                                                                : unknown(context, call, rule);
}

/// A filter may turn a warning into an exception, which cannot wait for the end of the graph.
py::object warn(RuleContext& context, Call& call, const Rule& rule) {
  const py::handle error_filters = hooks().error_filters;
  Call ask(error_filters, {});
  context.attempt([&] { context.heap.adopt_known(error_filters); });
  query(context, ask, rule);
  return located_effect(context, call, rule);
}

using A = Access;
constexpr std::string_view kDicts = "dict collections.OrderedDict collections.defaultdict";
constexpr std::string_view kSequences = "list collections.deque";

using enum Read;

constexpr auto kRules = std::to_array<Rule>({
    {"builtins", "bin chr hex oct ord", pure},
    {"builtins", "abs divmod pow round", numeric},
    {"builtins", "format repr ascii", show, DeepAndAddresses},
    {"builtins", "all any sorted", pure, {DeepItems, Deep}},
    {"builtins", "sum", gathering<numeric>, {DeepItems, Deep}},
    {"builtins", "len", length, Length},
    {"builtins", "next", pure, {Iterated, Stored}},
    {"builtins", "globals", pure},
    {"builtins", "iter", after<start_iteration>},
    {"builtins", "min max", gathering<numeric<extreme>>},
    Rule{"builtins", "id", address}.needs(1),
    Rule{"builtins", "hash", after<hash>}.needs(1),
    Rule{"builtins", "callable isinstance issubclass", after<check_class>}.needs(1),
    Rule{"builtins", "getattr hasattr", read_attribute}.needs(2),
    Rule{"builtins", "setattr", after<set_attribute<&A::set_attribute, 3>>}.needs(3),
    Rule{"builtins", "delattr", after<set_attribute<&A::set_attribute, 2>>}.needs(2),
    {"builtins", "vars", after<attributes_of>},
    {"builtins", "print", effect},

    {"new", "complex bytes range NoneType", pure},
    {"new", "int float", numeric},
    {"new", "bool", pure, Truth},
    {"new", "str", show, DeepAndAddresses},
    {"new",
     "object BaseException slice super function method property staticmethod classmethod "
     "types.SimpleNamespace types.GenericAlias mappingproxy cell "
     "operator.attrgetter operator.methodcaller "
     "functools.KeyWrapper _thread._local _contextvars.ContextVar",
     pure, Stored},
    {"new", "list tuple", new_sequence, Iterated},
    {"new", "torch.Size", gathering<numeric>, DeepItems},
    {"new",
     "collections.deque enumerate reversed itertools.islice "
     "itertools.batched itertools.combinations itertools.combinations_with_replacement "
     "itertools.permutations itertools.cycle",
     pure,
     {Iterated, Deep}},
    {"new", "zip itertools.chain itertools.product itertools.zip_longest itertools.pairwise", pure,
     Iterated},
    {"new", "set frozenset itertools.compress", pure, DeepItems},
    {"new", "map", pure, {Called, Iterated}},
    {"new",
     "filter itertools.filterfalse itertools.takewhile itertools.dropwhile",
     pure,
     {CalledAsKey, DeepItems}},
    {"new", "itertools.starmap", pure, {Called, DeepItems}},
    {"new", "itertools.accumulate itertools.groupby", pure, {DeepItems, CalledAsKey}},
    {"new", "itertools.count operator.itemgetter", pure},
    {"new", "itertools.repeat", pure, {Stored, Deep}},
    {"new", kDicts, after<new_dict>},
    {"new", "functools.partial", new_partial},
    {"new", "type", type_of},

    Rule{"slot", "__getattribute__", after<get_attribute<&A::native_attribute>>}.needs(2),
    Rule{"slot", "__setattr__", after<set_attribute<&A::set_native_attribute, 3>>}.needs(3),
    Rule{"slot", "__delattr__", after<set_attribute<&A::set_native_attribute, 2>>}.needs(2),
    Rule{"slot", "__get__", after<get_through>}.needs(2),
    Rule{"slot", "__set__", after<set_through>}.needs(3),
    Rule{"slot", "__delete__", after<set_through>}.needs(2),
    Rule{"slot", "__getitem__", subscript<after<with_key<&A::native_item>>>}.needs(2),
    Rule{"slot", "__setitem__", subscript<after<set_item<&A::set_native_item, 3>>>}.needs(3),
    Rule{"slot", "__delitem__", after<set_item<&A::set_native_item, 2>>}.needs(2),
    Rule{"slot", "__contains__", after<with_key<&A::contains>>}.needs(2),
    {"slot", "__len__", pure, Length},
    {"slot", "__bool__", pure, Truth},
    {"slot", "__iter__ __next__ __reversed__ __length_hint__", pure, Iterated},
    {"slot", "__repr__ __str__ __format__", pure, DeepAndAddresses},
    Rule{"slot", "__hash__", after<hash>}.needs(1),
    Rule{"slot", "__new__", allocate}.needs(2),
    {"slot", "__init__", initialize},
    Rule{"slot", "__call__", forward_call}.needs(1),
    {"slot", "__reduce__ __reduce_ex__ __getstate__ __getnewargs__", reduce},
    {"slot", "__iadd__ __isub__ __imul__ __ior__ __iand__ __ixor__", after<extend>},
    {"slot",
     "__eq__ __ne__ __lt__ __le__ __gt__ __ge__ __add__ __sub__ __mul__ __truediv__ "
     "__floordiv__ __mod__ __divmod__ __pow__ __and__ __or__ __xor__ __lshift__ __rshift__ "
     "__radd__ __rsub__ __rmul__ __rtruediv__ __rfloordiv__ __rmod__ __rpow__ __rand__ "
     "__ror__ __rxor__ __neg__ __pos__ __abs__ __invert__ __int__ __float__ __index__ "
     "__class_getitem__ __round__ __trunc__ __floor__ __ceil__",
     pure},

    {"str", "format format_map", format_text, DeepAndAddresses},
    {"str bytes", "join", show, {Deep, DeepItems}},
    {"str bytes int float complex range slice tuple re.Pattern", "*", pure},
    {"re.Match", "group groups groupdict start end span", pure},
    {"re.Pattern", "sub subn", pure, {Deep, CalledAsKey, Deep}},
    {"code", "replace", pure},
    {"numpy.ufunc numpy._ArrayFunctionDispatcher", "__call__", call_numpy},
    {"numpy.ndarray numpy._core._multiarray_umath numpy", "*", call_numpy},
    {"numpy.generic numpy.ndarray", "item", numeric},
    {"generator", "send throw close", pure, {Iterated, Stored}},
    {"BaseException", "with_traceback add_note",
     after<[](RuleContext& e, Call& c) { e.side_effects.change_unknown(c[0]); }>},
    Rule{"type", "mro __instancecheck__ __subclasscheck__", after<check_class>}.needs(1),

    Rule{kSequences, "append appendleft", blind_change, Stored}.needs(2),
    Rule{"set", "add discard", blind_change, {Stored, Deep}}.needs(2),
    Rule{"list collections.deque set dict collections.OrderedDict", "clear", blind_change, Stored}
        .needs(1),
    {kSequences, "extend", after<extend>},
    {kSequences, "pop popleft reverse rotate", rewrite, {Stored, Deep}},
    {kSequences, "insert", rewrite, {Stored, Deep, Stored}},
    {kSequences, "extendleft", rewrite, {Stored, Iterated}},
    {kSequences, "remove sort", rewrite},
    {kSequences, "index count", pure},
    {"set",
     "pop remove update difference_update intersection_update symmetric_difference_update",
     rewrite,
     {Iterated, DeepItems}},
    {"set frozenset",
     "union intersection difference symmetric_difference issubset issuperset isdisjoint",
     pure,
     {Iterated, DeepItems}},
    {"dict_keys dict_items", "isdisjoint", pure, {Deep, DeepItems}},
    {"list collections.deque set frozenset dict collections.OrderedDict collections.defaultdict "
     "mappingproxy",
     "copy __copy__", after<copy_container>},
    Rule{"dict", "get", after<with_key<&A::entry>>}.needs(2),
    {"dict collections.OrderedDict mappingproxy", "keys values items", pure, Iterated},
    {"mappingproxy", "get", pure, {Iterated, Deep, Stored}},
    Rule{kDicts, "pop", after<pop_entry>}.needs(2),
    Rule{kDicts, "setdefault", after<set_default>}.needs(2),
    {kDicts, "update", after<update_dict>},
    {kDicts, "popitem move_to_end", rewrite, {Stored, Deep}},
    {kDicts, "fromkeys", pure, {Stored, DeepItems, Stored}},
    Rule{"_collections", "_count_elements", rewrite, {Deep, DeepItems}}.needs(2),

    {"math", "prod fsum dist sumprod", numeric, DeepItems},
    {"math cmath", "*", numeric},
    Rule{"_operator", "getitem", subscript<after<with_key<&A::item>>>}.needs(2),
    Rule{"_operator", "setitem", subscript<after<set_item<&A::set_item, 3>>>}.needs(3),
    Rule{"_operator", "delitem", after<set_item<&A::set_item, 2>>}.needs(2),
    {"_operator",
     "iadd iconcat isub imul imatmul itruediv ifloordiv imod ipow ior iand ixor ilshift irshift",
     numeric<after<extend>>},
    Rule{"_operator", "contains", numeric<after<with_key<&A::contains>>>}.needs(2),
    {"_operator", "countOf indexOf", pure, {DeepItems, Deep}},
    Rule{"_operator", "is_ is_not", after<compare_identity>}.needs(2),
    {"_operator", "is_none is_not_none", pure, Stored},
    {"_operator", "truth not_", pure, Truth},
    Rule{"_operator", "call", forward_call}.needs(1),
    {"_operator", "*", numeric},
    {"operator.itemgetter operator.attrgetter operator.methodcaller", "__call__", call_getter},
    {"_functools", "reduce", pure, {Called, Iterated, Stored}},
    {"_functools", "cmp_to_key", pure, CalledAsKey},
    {"functools.KeyWrapper", "__call__", pure, {Iterated, Stored}},
    {"itertools", "tee", pure, {Iterated, Deep}},
    {"itertools.chain", "from_iterable", pure, {Stored, DeepItems}},
    {"_bisect", "bisect_left bisect_right", pure},
    Rule{"_bisect", "insort_left insort_right", rewrite}.needs(2),
    Rule{"_heapq", "heapify heappush heappop heappushpop heapreplace", rewrite}.needs(1),
    {"_typing", "_idfunc", pure, Stored},
    {"sys", "intern", pure},
    {"_random.Random", "random", draw},
    Rule{"_abc", "_abc_instancecheck _abc_subclasscheck", check_abstract_class}.needs(2),
    {"_contextvars.ContextVar", "get", after<read_context>},
    Rule{"_contextvars.ContextVar", "set reset", write_context}.needs(2),
    {"functools._lru_cache_wrapper", "__call__", call_cached},
    {"weakref.ReferenceType", "__call__", follow_weak_reference},
    Rule{"new", "weakref.ReferenceType", make_weak_reference}.needs(1),
    {"_thread.RLock", "__enter__ __exit__", harmless_context},
    {"sys", "exc_info exception", handled_exception},
    {"sys", "getrecursionlimit", query},
    {"_thread", "get_ident", query},
    {"_warnings", "warn", warn},
    {"_warnings", "_filters_mutated", effect},
});

}  // namespace

std::span<const Rule> python_rules() { return kRules; }

}  // namespace fxx::compile
