// The rules for Python's builtins and its standard library.
#include "fxx/compile/arithmetic.h"
#include "fxx/compile/identity.h"
#include "fxx/compile/numpy.h"
#include "fxx/compile/rules.h"
#include "fxx/compile/support.h"
#include "fxx/compile/texts.h"

namespace fxx::compile {
namespace {

/// A handler that only looks at the call before it is made.
template <void (*kLook)(Engine&, Call&)>
py::object after(Engine& engine, Call& call, const Rule& /*rule*/) {
  engine.attempt([&] { kLook(engine, call); });
  return engine.run(call);
}

/// `sum(genexpr)` and its like, which would pin each number as it comes.
template <Rule::Handler* kThen>
py::object gathering(Engine& engine, Call& call, const Rule& rule) {
  static const py::handle gather = support("gather_numbers");
  if (call.values.size() == 1 && call[0] && PyGen_CheckExact(call[0].ptr()) &&
      engine.heap.phase() == Phase::Program) {
    engine.attempt([&] { engine.heap.adopt_known(gather); });
    call.values[0] = engine.perform(call.to(gather));
  }
  return kThen(engine, call, rule);
}

template <Rule::Handler* kOtherwise>
py::object subscript(Engine& engine, Call& call, const Rule& rule) {
  if (call.values.size() != rule.least || call.keywords) return kOtherwise(engine, call, rule);
  py::object result = subscript_tensor(engine, call);
  if (!result && is_numpy_data(engine, call[0])) result = compute(engine, call);
  return result ? result : kOtherwise(engine, call, rule);
}

py::object unbound_method(const Call& call) {
  return as_object(native_base(Py_TYPE(call[0].ptr()))).attr(call.callee.attr("__name__"));
}

// Attributes.

template <py::handle (Access::*kGet)(py::handle, py::handle)>
void get_attribute(Engine& engine, Call& call) {
  engine.heap.settle(call[1]);
  if (PyUnicode_CheckExact(call[1].ptr())) return void((engine.access.*kGet)(call[0], call[1]));
  if (PyUnicode_Check(call[1].ptr())) throw Refusal(Reason::OpaqueObject, describe_object(call[1]));
}

template <void (Access::*kSet)(py::handle, py::handle, py::handle), size_t kCount>
void set_attribute(Engine& engine, Call& call) {
  if (call.values.size() != kCount || !PyUnicode_Check(call[1].ptr())) return;
  engine.heap.settle(call[1]);
  (engine.access.*kSet)(call[0], call[1], call[2]);
}

void get_through(Engine& engine, Call& call) {
  const py::object name = py::getattr(call[0], "__name__", py::str("a descriptor"));
  engine.access.get_through(call[0], call[1].is_none() ? py::handle() : call[1], name);
}

void set_through(Engine& engine, Call& call) {
  const py::object name = py::getattr(call[0], "__name__", py::str("a descriptor"));
  engine.access.set_through(call[0], call[1], name, call[2]);
}

void attributes_of(Engine& engine, Call& call) {
  static const py::handle name = interned("__dict__");
  if (!call[0]) throw Refusal(Reason::UnknownCall, "vars()");
  engine.access.attribute(call[0], name);
}

// Containers.

template <void (Access::*kRead)(py::handle, py::handle)>
void with_key(Engine& engine, Call& call) {
  (engine.access.*kRead)(call[0], call[1]);
}

template <void (Access::*kSet)(py::handle, py::handle, py::handle), size_t kCount>
void set_item(Engine& engine, Call& call) {
  if (call.values.size() == kCount) (engine.access.*kSet)(call[0], call[1], call[2]);
}

py::object rewrite(Engine& engine, Call& call, const Rule& rule) {
  engine.attempt([&] {
    read_arguments(engine, call, rule.reads);
    engine.journal.rewrite(call[0], engine.heap.kind_of(call[0]));
  });
  return engine.run(call);
}

/// `append` and its like work on any contents, so a log may grow without a new capture.
py::object blind_change(Engine& engine, Call& call, const Rule& rule) {
  if (call.values.size() != rule.least || call.keywords) return engine.run(call);  // It raises.
  bool is_blind = false;
  engine.attempt(
      [&] { is_blind = !rule.reads.ends_with('d') || engine.heap.is_simple_key(call[1]); });
  if (!is_blind) return rewrite(engine, call, rule);
  engine.attempt([&] {
    const bool matters =
        engine.heap.find(call[0]) != nullptr || engine.heap.phase() != Phase::Program;
    if (matters)
      return engine.journal.change(unbound_method(call), {call.values.begin(), call.values.end()});
    engine.heap.read(call[0], engine.heap.kind_of(call[0]));
  });
  return engine.run(call);
}

void extend(Engine& engine, Call& call) {
  if (call.values.size() == 2) engine.access.update(call[0], call[1]);
}

/// `OrderedDict` goes through the methods of a subclass.
bool changes_one_entry(Engine& engine, const Call& call) {
  engine.access.entry(call[0], call[1]);
  if (call.values.size() > 3) return false;
  if (!call.keywords && !is_python_class(Py_TYPE(call[0].ptr())) &&
      engine.heap.is_simple_key(call[1]))
    return true;
  engine.journal.rewrite(call[0], Kind::Dict);
  return false;
}

void pop_entry(Engine& engine, Call& call) {
  if (changes_one_entry(engine, call)) engine.journal.set_entry(call[0], call[1], {});
}

void set_default(Engine& engine, Call& call) {
  if (changes_one_entry(engine, call) && !engine.heap.entry(call[0], call[1]))
    engine.journal.set_entry(call[0], call[1], call[2] ? call[2] : py::none());
}

/// `dict(...)` and `update`: a mapping's values are only stored, but pairs are unpacked.
void read_pairs(Engine& engine, Call& call, size_t position) {
  if (!call[position]) return;
  if (PyDict_Check(call[position].ptr())) return engine.access.iterate(call[position]);
  call.values[position] = inspecting(engine, call[position]);
}

void new_dict(Engine& engine, Call& call) { read_pairs(engine, call, call.count() - 1); }

void update_dict(Engine& engine, Call& call) {
  if (call.count() > 1) read_pairs(engine, call, call.count() - 1);
  engine.journal.rewrite(call[0], Kind::Dict);
}

void copy_container(Engine& engine, Call& call) {
  static const py::handle name = interned("default_factory");
  engine.access.iterate(call[0]);
  if (is_default_dict(call[0])) engine.access.attribute(call[0], name);
}

// Construction.

const Rule* constructor_rule(PyTypeObject* type) {
  return find_rule("new", PyType_FastSubclass(type, Py_TPFLAGS_BASE_EXC_SUBCLASS)
                              ? "BaseException"
                              : native_base(type)->tp_name);
}

py::object new_partial(Engine& engine, Call& call, const Rule& /*rule*/) {
  // It takes in the arguments of a partial that it is given.
  engine.attempt([&] {
    if (call[0] && is_instance(call[0], call.callee))
      engine.access.iterate(call[0].attr("keywords"));
  });
  py::object partial = engine.run(call);
  engine.heap.note_fresh(partial.attr("keywords"));
  return partial;
}

/// `Base.__new__(cls, ...)`. A mutable object gets its contents from `__init__`.
py::object allocate(Engine& engine, Call& call, const Rule& rule) {
  const Rule* constructor = constructor_rule(as_type(call[0]));
  if (constructor == nullptr || !PyType_Check(call[1].ptr()) || call[0].is(as_object(&PyType_Type)))
    return unknown(engine, call, rule);
  engine.attempt([&] {
    engine.heap.adopt_known(call[1]);
    const Kind kind = classify(as_type(call[0]));
    if (!is_mutable_container(kind) && kind != Kind::Instance)
      read_arguments(engine, call, constructor->reads, 2);
  });
  py::object object = engine.run(call);
  if (constructor->handler == new_partial) engine.heap.note_fresh(object.attr("keywords"));
  return object;
}

py::object initialize(Engine& engine, Call& call, const Rule& rule) {
  PyTypeObject* base = PyDescr_TYPE(call.callee.ptr());
  const Rule* constructor = constructor_rule(base);
  if (base == &PyBaseObject_Type) return engine.run(call);
  if (constructor == nullptr) return unknown(engine, call, rule);
  engine.attempt([&] {
    const Kind kind = engine.heap.kind_of(call[0]);
    if (kind == Kind::Dict) return update_dict(engine, call);
    read_arguments(engine, call, constructor->reads, 1);
    is_mutable_container(kind) ? engine.journal.rewrite(call[0], kind)
                               : engine.journal.change_unknown(call[0]);
  });
  return engine.run(call);
}

py::object type_of(Engine& engine, Call& call, const Rule& rule) {
  if (call.values.size() != 1) return unknown(engine, call, rule);
  engine.attempt([&] { engine.heap.kind_of(call[0]); });
  return engine.run(call);
}

/// `type.__call__(cls, ...)` from a metaclass, and `operator.call`.
py::object forward_call(Engine& engine, Call& call, const Rule& rule) {
  const bool is_slot = !PyCFunction_Check(call.callee.ptr());
  Call inner = call.to(call[0]);
  inner.values.erase(inner.values.begin());
  if (is_slot && PyType_Check(call[0].ptr())) return construct(engine, inner, rule);
  if (is_slot && is_python_class(Py_TYPE(call[0].ptr()))) return unknown(engine, call, rule);
  return engine.perform(std::move(inner));
}

/// `__reduce_ex__`, by which `copy` takes an object apart.
py::object reduce(Engine& engine, Call& call, const Rule& /*rule*/) {
  static const py::handle helpers = support("COPYREG_FUNCTIONS");
  static const py::handle slot_names = import_forever("copyreg", "_slotnames");
  engine.attempt([&] {
    const py::handle object = call[0];
    const Kind kind = engine.heap.kind_of(object);
    if (kind != Kind::Instance && kind != Kind::Value && !is_container(kind))
      throw Refusal(Reason::OpaqueObject, describe_object(object));
    slot_names(py::type::handle_of(object));  // Its first call writes to the class.
    for (const py::handle helper : items_of(helpers)) engine.heap.adopt_known(helper);
    copy_container(engine, call);
    if (const py::handle attributes = engine.heap.instance_dict(object, kind, /*make=*/true))
      engine.access.iterate(attributes);
    for (const auto& [offset, name] : members_of(Py_TYPE(object.ptr())))
      engine.heap.member(object, offset, py::str(name));
  });
  py::object parts = engine.run(call);
  // The arguments and the state are tuples of their own.
  if (PyTuple_CheckExact(parts.ptr()) && Py_REFCNT(parts.ptr()) == 1) {
    for (const py::handle part : items_of(parts)) engine.heap.note_if_fresh(part);
  }
  return parts;
}

// Functions.

py::object extreme(Engine& engine, Call& call, const Rule& /*rule*/) {
  const bool largest = text_of(call.callee.attr("__name__")) == "max";
  engine.attempt([&] { read_arguments(engine, call, call.count() == 1 ? "c" : "d"); });
  if (call.values.size() == 1 && call[0] && PyIter_Check(call[0].ptr()) != 0) {
    static const py::handle gather = support("gather_if_tensors");
    engine.attempt([&] { engine.heap.adopt_known(gather); });
    call.values[0] = engine.perform(call.to(gather));
  }
  py::object chosen = choose(engine, call, largest);
  return chosen ? chosen : engine.run(call);
}

void start_iteration(Engine& engine, Call& call) {
  read_arguments(engine, call, call.count() == 1 ? "i" : "kd");
}

py::object address(Engine& engine, Call& call, const Rule& /*rule*/) {
  static const py::handle only_compare = support("ID_USERS");
  engine.attempt([&] {
    if (is_atom(call[0]) && engine.is_called_from(only_compare)) return;
    guard_address(engine, call[0]);
    if (is_atom(call[0])) call.values[0] = borrow(engine.numbers.original(call[0]));
  });
  py::object number = engine.run(call);
  engine.attempt([&] {
    if (engine.is_called_from(only_compare)) return;
    if (PyType_Check(call[0].ptr())) return void(engine.heap.adopt_known(call[0]));
    engine.heap.find(call[0]) != nullptr ? engine.heap.pin(call[0])
                                         : engine.builder.note_address(number);
  });
  return number;
}

void compare_identity(Engine& engine, Call& call) {
  guard_identity(engine, call[0], call[1]);
  for (py::object& value : call.values) value = borrow(engine.numbers.original(value));
}

void hash(Engine& engine, Call& call) {
  engine.access.reveal(call[0]);
  if (!engine.heap.is_constant(call[0]) &&
      Py_TYPE(call[0].ptr())->tp_hash == PyBaseObject_Type.tp_hash)
    engine.heap.pin(call[0]);
}

/// Only classes matter to `isinstance` and its like, whichever argument is the instance.
void know_classes(Engine& engine, py::handle value) {
  const Nesting nesting;
  engine.heap.kind_of(value);
  if (PyType_Check(value.ptr())) engine.heap.adopt_known(value);
  if (!PyTuple_CheckExact(value.ptr())) return;
  for (const py::handle item : items_of(value)) {
    if (PyType_Check(item.ptr()) || PyTuple_CheckExact(item.ptr())) know_classes(engine, item);
  }
}

void check_class(Engine& engine, Call& call) {
  for (const py::object& value : call.values) know_classes(engine, value);
}

/// An abstract class keeps its answers in caches, which stay right as long as the token does.
py::object check_abstract_class(Engine& engine, Call& call, const Rule& rule) {
  static const py::handle token = import_forever("abc", "get_cache_token");
  Call ask(token, {});
  query(engine, ask, rule);
  engine.attempt([&] { check_class(engine, call); });
  return call.run();
}

py::object show(Engine& engine, Call& call, const Rule& rule) {
  py::object text = defer_text(engine, call);
  return text ? text : pure(engine, call, rule);
}

/// A field such as `{0.name}` would read an attribute out of sight.
py::object format_text(Engine& engine, Call& call, const Rule& rule) {
  static const py::handle looks_inside = support("has_compound_fields");
  engine.attempt([&] {
    const bool is_plain =
        std::ranges::all_of(call.values, [&](py::handle v) { return engine.heap.is_constant(v); });
    if (!is_plain && looks_inside(call[0]).ptr() == Py_True)
      throw Refusal(Reason::UnknownCall, "a format field with . or [");
  });
  return show(engine, call, rule);
}

/// `itemgetter`, `attrgetter` and `methodcaller`, as the calls that they stand for.
py::object call_getter(Engine& engine, Call& call, const Rule& rule) {
  static const py::handle stand_in = support("call_getter");
  if (call.values.size() != 2) return engine.run(call);  // It raises.
  const py::tuple recipe = call[0].attr("__reduce__")();
  if (!PyType_Check(recipe[0].ptr())) return unknown(engine, call, rule);
  engine.attempt([&] { engine.heap.adopt_known(stand_in); });
  const py::object name = recipe[0].attr("__name__");
  return engine.perform(Call(stand_in, std::array{name.ptr(), recipe[1].ptr(), call[1].ptr()}));
}

// Context variables.

void read_context(Engine& engine, Call& call) {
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
  const Outer* outer = engine.heap.read(call[0], Kind::ContextVar);
  if (outer == nullptr || outer->writes || !engine.notes.asked.insert(call[0].ptr()).second) return;
  Guards& guards = engine.heap.guards();
  const Reg callee = guards.load({.code = Command::Constant, .constant = borrow(peek)});
  for (const py::handle with_default : {Py_False, Py_True}) {
    const Reg reg =
        guards.load_call(callee, {outer->reg, engine.heap.register_of(with_default)}, {});
    engine.heap.adopt(peek(call[0], with_default), reg);
  }
}

py::object write_context(Engine& engine, Call& call, const Rule& /*rule*/) {
  engine.attempt([&] { read_context(engine, call); });
  py::object token = engine.run(call);
  engine.attempt([&] {
    engine.journal.changed(unbound_method(call), {call.values.begin(), call.values.end()}, token);
  });
  return token;
}

/// The program's own exceptions need no guard, but its caller may be handling one.
py::object handled_exception(Engine& engine, Call& call, const Rule& rule) {
  return engine.notes.began_in_handler ? unknown(engine, call, rule)
                                       : (engine.entry.needs_no_handler = true, engine.run(call));
}

/// A C context manager that a library uses for its own bookkeeping.
py::object harmless_context(Engine& engine, Call& call, const Rule& rule) {
  return engine.is_called_from(support("HARMLESS_CONTEXT_USERS")) ? engine.run(call)
                                                                  : unknown(engine, call, rule);
}

/// A filter may turn a warning into an exception, which cannot wait for the end of the graph.
py::object warn(Engine& engine, Call& call, const Rule& rule) {
  static const py::handle error_filters = support("error_filters");
  Call ask(error_filters, {});
  engine.attempt([&] { engine.heap.adopt_known(error_filters); });
  query(engine, ask, rule);
  return located_effect(engine, call, rule);
}

using A = Access;
constexpr std::string_view kDicts = "dict collections.OrderedDict collections.defaultdict";
constexpr std::string_view kSequences = "list collections.deque";

constexpr auto kRules = std::to_array<Rule>({
    {"builtins", "bin chr hex oct ord", pure},
    {"builtins", "abs divmod pow round", numeric},
    {"builtins", "format repr ascii", show, "r"},
    {"builtins", "all any sorted", pure, "cd"},
    {"builtins", "sum", gathering<numeric>, "cd"},
    {"builtins", "len", numeric, "l"},
    {"builtins", "next", pure, "i-"},
    {"builtins", "globals", pure},
    {"builtins", "iter", after<start_iteration>},
    {"builtins", "min max", gathering<numeric<extreme>>},
    {"builtins", "id", address, "", 1},
    {"builtins", "hash", after<hash>, "", 1},
    {"builtins", "callable isinstance issubclass", after<check_class>, "", 1},
    {"builtins", "getattr hasattr", after<get_attribute<&A::attribute>>, "", 2},
    {"builtins", "setattr", after<set_attribute<&A::set_attribute, 3>>, "", 3},
    {"builtins", "delattr", after<set_attribute<&A::set_attribute, 2>>, "", 2},
    {"builtins", "vars", after<attributes_of>},
    {"builtins", "print", effect},

    {"new", "complex bytes range NoneType", pure},
    {"new", "int float", numeric},
    {"new", "bool", pure, "t"},
    {"new", "str", show, "r"},
    {"new",
     "object BaseException slice super function method property staticmethod classmethod "
     "types.SimpleNamespace types.GenericAlias mappingproxy cell "
     "operator.attrgetter operator.methodcaller "
     "functools.KeyWrapper _thread._local _contextvars.ContextVar",
     pure, "-"},
    {"new",
     "list tuple collections.deque enumerate reversed itertools.islice "
     "itertools.batched itertools.combinations itertools.combinations_with_replacement "
     "itertools.permutations itertools.cycle",
     pure, "id"},
    {"new", "zip itertools.chain itertools.product itertools.zip_longest itertools.pairwise", pure,
     "i"},
    {"new", "set frozenset itertools.compress", pure, "c"},
    {"new", "map", pure, "fi"},
    {"new", "filter itertools.filterfalse itertools.takewhile itertools.dropwhile", pure, "kc"},
    {"new", "itertools.starmap", pure, "fc"},
    {"new", "itertools.accumulate itertools.groupby", pure, "ck"},
    {"new", "itertools.count operator.itemgetter", pure},
    {"new", "itertools.repeat", pure, "-d"},
    {"new", kDicts, after<new_dict>},
    {"new", "functools.partial", new_partial},
    {"new", "type", type_of},

    {"slot", "__getattribute__", after<get_attribute<&A::native_attribute>>, "", 2},
    {"slot", "__setattr__", after<set_attribute<&A::set_native_attribute, 3>>, "", 3},
    {"slot", "__delattr__", after<set_attribute<&A::set_native_attribute, 2>>, "", 2},
    {"slot", "__get__", after<get_through>, "", 2},
    {"slot", "__set__", after<set_through>, "", 3},
    {"slot", "__delete__", after<set_through>, "", 2},
    {"slot", "__getitem__", after<with_key<&A::native_item>>, "", 2},
    {"slot", "__setitem__", after<set_item<&A::set_native_item, 3>>, "", 3},
    {"slot", "__delitem__", after<set_item<&A::set_native_item, 2>>, "", 2},
    {"slot", "__contains__", after<with_key<&A::contains>>, "", 2},
    {"slot", "__len__", pure, "l"},
    {"slot", "__bool__", pure, "t"},
    {"slot", "__iter__ __next__ __reversed__ __length_hint__", pure, "i"},
    {"slot", "__repr__ __str__ __format__", pure, "r"},
    {"slot", "__hash__", after<hash>, "", 1},
    {"slot", "__new__", allocate, "", 2},
    {"slot", "__init__", initialize},
    {"slot", "__call__", forward_call, "", 1},
    {"slot", "__reduce__ __reduce_ex__ __getstate__ __getnewargs__", reduce},
    {"slot", "__iadd__ __isub__ __imul__ __ior__ __iand__ __ixor__", after<extend>},
    {"slot",
     "__eq__ __ne__ __lt__ __le__ __gt__ __ge__ __add__ __sub__ __mul__ __truediv__ "
     "__floordiv__ __mod__ __divmod__ __pow__ __and__ __or__ __xor__ __lshift__ __rshift__ "
     "__radd__ __rsub__ __rmul__ __rtruediv__ __rfloordiv__ __rmod__ __rpow__ __rand__ "
     "__ror__ __rxor__ __neg__ __pos__ __abs__ __invert__ __int__ __float__ __index__ "
     "__class_getitem__ __round__ __trunc__ __floor__ __ceil__",
     pure},

    {"str", "format format_map", format_text, "r"},
    {"str bytes", "join", show, "dc"},
    {"str bytes int float complex range slice tuple re.Pattern", "*", pure},
    {"re.Match", "group groups groupdict start end span", pure},
    {"re.Pattern", "sub subn", pure, "dkd"},
    {"code", "replace", pure},
    {"numpy.ufunc numpy._ArrayFunctionDispatcher", "__call__", call_numpy},
    {"numpy.ndarray numpy._core._multiarray_umath numpy", "*", call_numpy},
    {"numpy.generic numpy.ndarray", "item", numeric},
    {"generator", "send throw close", pure, "i-"},
    {"BaseException", "with_traceback add_note",
     after<[](Engine& e, Call& c) { e.journal.change_unknown(c[0]); }>},
    {"type", "mro __instancecheck__ __subclasscheck__", after<check_class>, "", 1},

    {kSequences, "append appendleft", blind_change, "-", 2},
    {"set", "add discard", blind_change, "-d", 2},
    {"list collections.deque set dict collections.OrderedDict", "clear", blind_change, "-", 1},
    {kSequences, "extend", after<extend>},
    {kSequences, "pop popleft reverse rotate", rewrite, "-d"},
    {kSequences, "insert", rewrite, "-d-"},
    {kSequences, "extendleft", rewrite, "-i"},
    {kSequences, "remove sort", rewrite},
    {kSequences, "index count", pure},
    {"set", "pop remove update difference_update intersection_update symmetric_difference_update",
     rewrite, "ic"},
    {"set frozenset",
     "union intersection difference symmetric_difference issubset issuperset isdisjoint", pure,
     "ic"},
    {"dict_keys dict_items", "isdisjoint", pure, "dc"},
    {"list collections.deque set frozenset dict collections.OrderedDict collections.defaultdict "
     "mappingproxy",
     "copy __copy__", after<copy_container>},
    {"dict", "get", after<with_key<&A::entry>>, "", 2},
    {"dict collections.OrderedDict mappingproxy", "keys values items", pure, "i"},
    {"mappingproxy", "get", pure, "id-"},
    {kDicts, "pop", after<pop_entry>, "", 2},
    {kDicts, "setdefault", after<set_default>, "", 2},
    {kDicts, "update", after<update_dict>},
    {kDicts, "popitem move_to_end", rewrite, "-d"},
    {kDicts, "fromkeys", pure, "-c-"},
    {"_collections", "_count_elements", rewrite, "dc", 2},

    {"math", "prod fsum dist sumprod", numeric, "c"},
    {"math cmath", "*", numeric},
    {"_operator", "getitem", subscript<after<with_key<&A::item>>>, "", 2},
    {"_operator", "setitem", subscript<after<set_item<&A::set_item, 3>>>, "", 3},
    {"_operator", "delitem", after<set_item<&A::set_item, 2>>, "", 2},
    {"_operator",
     "iadd iconcat isub imul imatmul itruediv ifloordiv imod ipow ior iand ixor ilshift irshift",
     numeric<after<extend>>},
    {"_operator", "contains", numeric<after<with_key<&A::contains>>>, "", 2},
    {"_operator", "countOf indexOf", pure, "cd"},
    {"_operator", "is_ is_not", after<compare_identity>, "", 2},
    {"_operator", "is_none is_not_none", pure, "-"},
    {"_operator", "truth not_", pure, "t"},
    {"_operator", "call", forward_call, "", 1},
    {"_operator", "*", numeric},
    {"operator.itemgetter operator.attrgetter operator.methodcaller", "__call__", call_getter},
    {"_functools", "reduce", pure, "fi-"},
    {"_functools", "cmp_to_key", pure, "k"},
    {"functools.KeyWrapper", "__call__", pure, "i-"},
    {"itertools", "tee", pure, "id"},
    {"itertools.chain", "from_iterable", pure, "-c"},
    {"_bisect", "bisect_left bisect_right", pure},
    {"_bisect", "insort_left insort_right", rewrite, "d", 2},
    {"_heapq", "heapify heappush heappop heappushpop heapreplace", rewrite, "d", 1},
    {"_typing", "_idfunc", pure, "-"},
    {"sys", "intern", pure},
    {"_abc", "_abc_instancecheck _abc_subclasscheck", check_abstract_class, "", 2},
    {"_contextvars.ContextVar", "get", after<read_context>},
    {"_contextvars.ContextVar", "set reset", write_context, "", 2},
    {"functools._lru_cache_wrapper weakref.ReferenceType", "__call__", query},
    {"_thread.RLock torch._C.DisableTorchFunctionSubclass", "__enter__ __exit__", harmless_context},
    {"new", "torch._C.DisableTorchFunctionSubclass", harmless_context},
    {"sys", "exc_info exception", handled_exception},
    {"sys", "getrecursionlimit", query},
    {"_thread", "get_ident", query},
    {"_warnings", "warn", warn},
    {"_warnings", "_filters_mutated", effect},
});

}  // namespace

std::span<const Rule> python_rules() { return kRules; }

}  // namespace fxx::compile
