// Finds what a callee really is, and the rule for it.
#include "fxx/ir/words.h"
#include "fxx/python/compile/engine/engine.h"
#include "fxx/python/compile/rules/overrides.h"
#include "fxx/python/compile/rules/rules.h"
#include "fxx/python/compile/rules/support.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/cpython/patch.h"

namespace fxx::compile {
namespace {

constexpr Rule kNoRule = {};

/// The callee comes first, as the `self` of a method.
PyObject* call_through_engine(PyObject* /*module*/, PyObject* const* values, Py_ssize_t count,
                              PyObject* keywords) {
  RuleContext* engine = RuleContext::current();
  if (engine == nullptr || !Stepper::is_on())
    return PyObject_Vectorcall(values[0], values + 1, count - 1, keywords);
  return guarded([&] {
    const size_t named = keywords != nullptr ? PyTuple_GET_SIZE(keywords) : 0;
    const Stepper::Switch off(false);
    return engine->perform(
        Call(values[0], {values + 1, count - 1 + named}, named > 0 ? keywords : nullptr));
  });
}

const Rule* find_method_rule(const PyTypeObject* type, std::string_view name) {
  for (const bool wildcards : {false, true}) {
    for (const PyTypeObject* base = type; base != nullptr; base = base->tp_base) {
      if (const Rule* rule = find_rule(base->tp_name, name, wildcards)) return rule;
    }
    if (const Rule* rule = find_rule("slot", name, /*wildcards=*/false)) return rule;
  }
  return nullptr;
}

/// The instance that a built-in method is bound to, or null for a function.
py::handle bound_self(py::handle callee) {
  PyObject* self = PyCFunction_GET_SELF(callee.ptr());
  const bool is_function = self == nullptr || PyModule_Check(self) || PyCapsule_CheckExact(self) ||
                           std::string_view(Py_TYPE(self)->tp_name).starts_with("pybind11");
  return is_function ? nullptr : self;
}

const Rule* find_function_rule(py::handle callee) {
  const auto* function = reinterpret_cast<PyCFunctionObject*>(callee.ptr());
  const std::string_view name = function->m_ml->ml_name;
  PyObject* self = function->m_self;
  if (self != nullptr && PyType_Check(self)) {
    const Rule* of_metaclass = find_rule("type", name);
    return of_metaclass != nullptr ? of_metaclass : find_method_rule(as_type(self), name);
  }
  if (bound_self(callee)) return find_method_rule(Py_TYPE(self), name);
  const py::handle module = function->m_module;
  const std::string_view owner = self != nullptr && PyModule_Check(self)   ? PyModule_GetName(self)
                                 : module && PyUnicode_Check(module.ptr()) ? text_of(module)
                                                                           : "";
  return find_rule(owner.starts_with("torch._ops.") ? "torch._ops" : owner, name);
}

/// As `dict.pop(ordered, key)` does. `SideEffects` would repeat it through `OrderedDict`'s own
/// method.
bool bypasses_order(py::handle descriptor, py::handle self) {
  return PyDescr_TYPE(descriptor.ptr()) == &PyDict_Type && PyODict_Check(self.ptr()) &&
         _PyType_Lookup(&PyODict_Type, PyDescr_NAME(descriptor.ptr())) != descriptor.ptr();
}

py::object bind(py::handle descriptor, py::handle object, py::handle type) {
  const descrgetfunc get = Py_TYPE(descriptor.ptr())->tp_descr_get;
  return get != nullptr ? own(get(descriptor.ptr(), object.ptr(), type.ptr())) : borrow(descriptor);
}

/// Nothing if the call leaves a `functools.Placeholder` open.
std::optional<Call> spread_partial(const Call& call) {
  static const py::handle placeholder =
      py::getattr(import_module("functools"), "Placeholder", py::handle()).release();
  const py::tuple leading = call.callee.attr("args");
  const auto named = own<py::dict>(PyDict_Copy(call.callee.attr("keywords").ptr()));
  for (size_t i = call.count(); i < call.values.size(); ++i)
    named[call.keyword_of(i)] = call.values[i];
  Call inner(call.callee.attr("func"), items_of(leading));
  size_t used = 0;
  for (py::object& value : inner.values) {
    if (!value.is(placeholder)) continue;
    if (used == call.count()) return std::nullopt;
    value = call.values[used++];
  }
  inner.values.append(call.values.begin() + used, call.values.begin() + call.count());
  for (const auto [name, value] : named) inner.values.push_back(borrow(value));
  if (!named.empty()) inner.keywords = py::tuple(named);
  return inner;
}

/// In code that runs again anyway, only what it changes matters.
void note_changes(Engine& engine, const Call& call) {
  constexpr Words kChanges(
      "append appendleft extend extendleft insert pop popleft popitem remove discard add clear "
      "update setdefault sort reverse rotate move_to_end __setitem__ __delitem__ set");
  const py::handle callee = call.callee;
  const bool is_function = PyCFunction_Check(callee.ptr());
  if (!is_function && !is_descriptor(callee)) return;
  const py::object name = callee.attr("__name__");
  const py::handle self = is_function ? bound_self(callee) : call[0];
  if (self && kChanges.contains(text_of(name))) engine.heap.taint(self);
  if (Words("setattr __setattr__").contains(text_of(name)) && call.count() == 3 &&
      PyUnicode_Check(call[1].ptr())) {
    engine.access.set_native_attribute(call[0], call[1], call[2]);
  }
}

}  // namespace

const Rule* native_rule(py::handle callee) {
  PyObject* raw = callee.ptr();
  if (PyCFunction_Check(raw)) return find_function_rule(callee);
  if (PyType_Check(raw))
    return find_rule("new",
                     PyExceptionClass_Check(raw) ? "BaseException" : as_type(callee)->tp_name);
  if (!is_descriptor(callee)) return find_rule(native_base(Py_TYPE(raw))->tp_name, "__call__");
  const std::string_view name = text_of(PyDescr_NAME(raw));
  return Py_IS_TYPE(raw, &PyWrapperDescr_Type) ? find_rule("slot", name)
                                               : find_method_rule(PyDescr_TYPE(raw), name);
}

py::object diverted(py::handle callee) {
  static PyMethodDef definition = {"call", function_cast<PyCFunction>(call_through_engine),
                                   METH_FASTCALL | METH_KEYWORDS, nullptr};
  static const py::handle function = own(PyCFunction_New(&definition, nullptr)).release();
  return own(PyMethod_New(function.ptr(), callee.ptr()));
}

py::object Engine::perform(Call call) {
  static const py::handle call_name = interned("__call__");
  static const py::handle partial = import_forever("functools", "partial");
  static const py::handle function_name = interned("_fxx_function");
  if (!is_recording()) return call.run();
  const py::object callee = call.callee;
  PyObject* raw = callee.ptr();
  if (PyMethod_Check(raw)) {
    call.callee = borrow(PyMethod_GET_FUNCTION(raw));
    call.prepend(PyMethod_GET_SELF(raw));
    return perform(std::move(call));
  }
  if (heap.phase() == Phase::Repeated) {
    attempt([&] { note_changes(*this, call); });
    return run(call);
  }
  if (is_allowed_in_graph(callee)) return opaque(*this, call, kNoRule);
  if (PyFunction_Check(raw)) return perform_function(call);
  if (PyCFunction_Check(raw) || is_descriptor(callee)) return perform_native(call);
  if (Py_TYPE(raw)->tp_call == nullptr) return run(call);  // It raises.

  py::object next;
  attempt([&] {
    heap.kind_of(callee);
    if (PyWeakref_CheckProxy(raw)) {
      next = borrow(heap.behind_proxy(callee));
    } else if (const py::handle method = overridden(callee, call_name)) {
      if (role_of(method) == Role::ModuleCall) next = forward_of(callee);
      if (!next)
        next = bind(heap.class_attribute(py::type::handle_of(callee), call_name), callee,
                    py::type::handle_of(callee));
    } else if (is_instance(callee, hooks().Compiled)) {
      next = borrow(access.attribute(callee, function_name));
    } else if (is_instance(callee, partial)) {
      heap.contents(callee.attr("keywords"), Kind::Dict);
    }
  });
  if (next) return perform(call.to(next));
  if (PyType_Check(raw))
    return role_of(callee) == Role::Query ? query(*this, call, kNoRule) : construct(call);
  if (is_instance(callee, partial)) {
    std::optional<Call> inner = spread_partial(call);
    return inner ? perform(std::move(*inner)) : run(call);  // Without one, it raises.
  }
  if (has_type(callee, "method-wrapper")) {
    call.callee = borrow(member_at(callee, sizeof(PyObject)));
    call.prepend(callee.attr("__self__"));
    return perform(std::move(call));
  }
  if (Py_IS_TYPE(raw, &PyStaticMethod_Type) || PyInstanceMethod_Check(raw))
    return perform(call.to(callee.attr("__func__")));
  return perform_native(call);
}

py::object Engine::perform_function(Call& call) {
  const Role role = role_of(call.callee);
  const bool in_program = heap.phase() == Phase::Program;
  switch (role) {
    case Role::IsCompiling: {
      // Libraries then skip their checks of data. PyTorch itself would take paths that only suit
      // Dynamo.
      const Frame caller = Frame::current();
      // A subgraph must agree with its eager runs, as on the first call and in a recomputation.
      if (in_program && !options_.is_subgraph && author_of(caller.code) == Author::User)
        return py::bool_(true);
      break;
    }
    case Role::Check:
      if (const py::handle original = Patch::displaced_by(call.callee))
        return perform(call.to(original));
      break;
    case Role::TensorHook: return opaque_change(*this, call, kNoRule);
    case Role::HookRemoval:
      if (call[0] && heap.is_tainted(call[0], {})) return opaque(*this, call, kNoRule);
      break;
    case Role::Opaque: return opaque(*this, call, kNoRule);
    case Role::Log: return located_effect(*this, call, kNoRule);
    case Role::Query: return query(*this, call, kNoRule);
    case Role::Eager: return unknown(*this, call, kNoRule);
    case Role::Backward: return backward(*this, call, kNoRule);
    case Role::UsesDynamo: return unwatched(*this, call, kNoRule);
    case Role::Draw: return draw(*this, call, kNoRule);
    case Role::CallsModes:
      if (py::object result = call_past_modes(*this, call)) return result;
      break;
    case Role::ConstantResult: return constant_result(*this, call, kNoRule);
    case Role::Checkpoint:
      if (!in_program) return run(call);  // Its substitute calls it.
      [[fallthrough]];
    case Role::Substituted: return perform_with(hooks().substitute_for(call.callee), call);
    case Role::NewSubgraph: return in_program ? new_subgraph() : run(call);
    case Role::Initializes: refuse(Reason::Initializing, {}); break;
    case Role::GraphBreak:
      // PyTorch's own, as in its optimizers, only help Dynamo.
      if (is_called_by_user()) refuse(Reason::GraphBreak, {});
      break;
    case Role::NumPy: return call_numpy(*this, call, kNoRule);
    case Role::ShowsTensor: refuse(Reason::ReadsData, "the text of a tensor"); break;
    case Role::CopyTensor:
      if (py::object copy = in_program ? copy_tensor(*this, call) : py::object()) return copy;
      break;
    default: break;
  }
  if (role == Role::HidesFromDynamo || is_disabled(call.callee)) {
    if (const py::object inner = hooks().hidden_optimizer_code(call.callee); !inner.is_none()) {
      attempt([&] { heap.pin(call.callee); });
      return perform_with(inner, call);
    }
  }
  attempt([&] {
    heap.enter_function(call.callee);
    refuse_if_disabled(call.callee);
  });
  if (is_direct_) segmenter_.link(Frame::current(), call.callee);
  notes.returns_to_program = true;
  return run(call);
}

py::object Engine::new_subgraph() {
  note_progress();
  py::object subgraph = hooks().Subgraph(options_.kernels);
  attempt([&] {
    heap.adopt(subgraph, heap.guards().load_constant(subgraph));
    entry_.subgraphs.push_back(subgraph);
  });
  return subgraph;
}

py::object Engine::perform_native(Call& call) {
  is_direct_ = false;
  const py::handle callee = call.callee;
  PyObject* raw = callee.ptr();
  const bool is_function = PyCFunction_Check(raw);
  const py::handle self = is_function             ? bound_self(callee)
                          : is_descriptor(callee) ? nullptr
                                                  : callee;
  if (self) {
    call.prepend(self);
    call.has_bound_self = true;
  } else if (!is_function && (!call[0] || !PyObject_TypeCheck(call[0].ptr(), PyDescr_TYPE(raw)))) {
    return run(call);  // It raises.
  }
  if (!self && !is_function && bypasses_order(callee, call[0]))
    return unknown(*this, call, kNoRule);
  const Rule* rule = nullptr;
  if (self) {
    rule = native_rule(callee);  // Holding on to the callee would keep `self` alive.
  } else {
    const auto [known, is_new] = rules_.emplace(raw, std::pair(borrow(callee), nullptr));
    rule = is_new ? known->second.second = native_rule(callee) : known->second.second;
  }
  if (rule == nullptr) {
    const py::handle original = Patch::displaced_by(callee);
    if (original) return perform(call.to(original));
    const py::object substitute = hooks().substitute_for(callee);
    return substitute.is_none() ? unknown(*this, call, kNoRule) : perform_with(substitute, call);
  }
  py::object result =
      call.count() < rule->least_arguments ? run(call) : rule->handler(*this, call, *rule);
  note_result(result);
  return result;
}

py::object Engine::construct(const Call& call) {
  static const py::handle new_name = interned("__new__");
  static const py::handle init_name = interned("__init__");
  const py::handle type = call.callee;
  is_direct_ = false;
  attempt([&] { heap.adopt_known(type); });
  if (!is_python_class(as_type(type))) {
    Call native = call;
    const Rule* rule = native_rule(type);
    if (rule == nullptr) return unknown(*this, native, kNoRule);
    py::object object = rule->handler(*this, native, *rule);
    note_result(object);
    return object;
  }
  if (heap.phase() == Phase::Program && is_wrapper_class(type)) return repeat_in_graph(*this, call);
  Call creation = call.to(bind(_PyType_Lookup(as_type(type), new_name.ptr()), {}, type));
  creation.prepend(type);
  py::object object = perform(std::move(creation));
  if (!is_instance(object, type)) return object;
  const py::handle actual = py::type::handle_of(object);
  const py::handle init = _PyType_Lookup(as_type(actual), init_name.ptr());
  attempt([&] { heap.class_attribute(actual, init_name); });
  const py::object result = perform(call.to(bind(init, object, actual)));
  if (!result.is_none()) {
    throw py::type_error(
        c10::str("__init__() should return None, not '", Py_TYPE(result.ptr())->tp_name, "'"));
  }
  return object;
}

/// A module without hooks only calls its `forward`. Going there at once saves half of a capture.
py::object Engine::forward_of(py::handle module) {
  const py::handle call_impl = hooks().MODULE_CALL_IMPL;
  static const std::array kNames = {interned("_call_impl"), interned("_compiled_call_impl"),
                                    interned("forward"), interned("__getattribute__")};
  const py::handle type = py::type::handle_of(module);
  const py::handle attributes = heap.instance_dict(module, heap.kind_of(module), /*make=*/true);
  if (!attributes || overridden(module, kNames[3])) return {};
  const auto found = [&](py::handle name) {
    const py::handle own = heap.entry(attributes, name);
    return own ? own : heap.class_attribute(type, name);
  };
  if (!found(kNames[0]).is(call_impl) || !found(kNames[1]).is(py::none())) return {};
  heap.enter_function(call_impl);
  for (const py::handle name : items_of(hooks().MODULE_HOOKS)) {
    if (!heap.entry_is_empty(attributes, name)) return {};
  }
  for (const py::handle name : items_of(hooks().GLOBAL_HOOKS)) {
    const py::handle hooks = heap.entry(PyFunction_GET_GLOBALS(call_impl.ptr()), name);
    if (!hooks || !PyDict_Check(hooks.ptr())) return {};
    heap.truth(hooks, Kind::Dict);
    if (PyDict_GET_SIZE(hooks.ptr()) > 0) return {};
  }
  const py::handle in_class = heap.class_attribute(type, kNames[2]);
  if (!in_class || !PyFunction_Check(in_class.ptr())) return {};
  const py::handle own = heap.entry(attributes, kNames[2]);
  return own ? borrow(own) : bind(in_class, module, type);
}

}  // namespace fxx::compile
