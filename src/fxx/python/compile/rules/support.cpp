#include "fxx/python/compile/rules/support.h"

#include <algorithm>

#include "fxx/ir/words.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/record/real_recorder.h"

namespace fxx::compile {
namespace {

/// `__reduce__` tells all about these.
constexpr Words kReducible(
    "list_iterator list_reverseiterator tuple_iterator range_iterator longrange_iterator "
    "str_iterator str_ascii_iterator bytes_iterator set_iterator iterator callable_iterator "
    "reversed enumerate zip map filter");

/// For these it gives a list of what is left, which would miss later changes of the values.
bool iterates_over_dict(std::string_view name) {
  return name == "odict_iterator" || (name.starts_with("dict_") && name.ends_with("iterator"));
}

/// Since Python 3.14, none is.
bool is_reducible_itertool(PyTypeObject* type) {
  static const py::handle reduce = interned("__reduce__");
  const std::string_view name = type->tp_name;
  return name.starts_with("itertools.") && !name.starts_with("itertools._") &&
         _PyType_Lookup(type, reduce.ptr()) != _PyType_Lookup(&PyBaseObject_Type, reduce.ptr());
}

struct DictIteration {
  py::handle dict;  ///< Null once it has ended.
  const char* view;
  bool backwards;
};

DictIteration iteration_of(py::handle iterator, std::string_view name) {
  if (name != "odict_iterator") {
    const auto has = [&](std::string_view part) {
      return name.find(part) != std::string_view::npos;
    };
    const char* view = has("key") ? "keys" : has("value") ? "values" : "items";
    return {member_at(iterator, sizeof(PyObject)), view, has("reverse")};
  }
  // Its first field has a bit each for going backwards, for keys and for values.
  constexpr std::array kViews = {"keys", "keys", "values", "items"};
  const int kind = *reinterpret_cast<const int*>(iterator.ptr() + 1);
  return {member_at(iterator, sizeof(PyObject) + sizeof(void*)), kViews.at(kind / 2),
          kind % 2 == 1};
}

}  // namespace

std::string_view text_of(py::handle string) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(string.ptr(), &size);
  if (text == nullptr) throw py::error_already_set();
  return {text, static_cast<size_t>(size)};
}

Role role_of(py::handle function) {
  constexpr auto kNames = std::to_array<std::pair<const char*, Role>>({
      {"module_call", Role::ModuleCall},
      {"is_compiling", Role::IsCompiling},
      {"opaque", Role::Opaque},
      {"tensor_hook", Role::TensorHook},
      {"hook_removal", Role::HookRemoval},
      {"log", Role::Log},
      {"query", Role::Query},
      {"shows_tensor", Role::ShowsTensor},
      {"copy_tensor", Role::CopyTensor},
      {"lazy", Role::Lazy},
      {"check", Role::Check},
      {"substituted", Role::Substituted},
      {"checkpoint", Role::Checkpoint},
      {"new_subgraph", Role::NewSubgraph},
      {"uses_dynamo", Role::UsesDynamo},
      {"calls_modes", Role::CallsModes},
      {"draw", Role::Draw},
      {"initializes", Role::Initializes},
      {"graph_break", Role::GraphBreak},
      {"eager", Role::Eager},
      {"backward", Role::Backward},
      {"hides_from_dynamo", Role::HidesFromDynamo},
      {"numpy", Role::NumPy},
  });
  struct Roles {
    ska::flat_hash_map<const PyObject*, Role> by_address;
    ska::flat_hash_map<std::string_view, std::pair<std::string_view, Role>> by_name;
  };
  static const Roles kRoles = [&] {
    Roles roles;
    const py::handle table = hooks().ROLES;
    for (const auto& [name, role] : kNames) {
      for (const py::handle holder : table[name]) {
        roles.by_address.emplace(holder.ptr(), role);
        if (!PyUnicode_Check(holder.ptr())) continue;
        const std::string_view path = text_of(holder);
        const size_t colon = path.find(':');
        roles.by_name.emplace(path.substr(colon + 1), std::pair(path.substr(0, colon), role));
      }
    }
    return roles;
  }();
  if (const auto found = kRoles.by_address.find(function.ptr()); found != kRoles.by_address.end())
    return found->second;
  if (!PyFunction_Check(function.ptr())) return Role::None;
  static const py::handle constant_mark = interned("_dynamo_marked_constant");
  const auto* raw = reinterpret_cast<PyFunctionObject*>(function.ptr());
  if (raw->func_dict != nullptr && dict_entry(raw->func_dict, constant_mark))
    return Role::ConstantResult;
  // `functools.wraps` changes a function's own names, and so does PyTorch for what it exposes.
  const py::handle qualified = as_code(raw->func_code)->co_qualname;
  const auto named = PyUnicode_IS_ASCII(qualified.ptr()) ? kRoles.by_name.find(text_of(qualified))
                                                         : kRoles.by_name.end();
  static const py::handle name_key = interned("__name__");
  const py::handle module =
      named != kRoles.by_name.end() ? dict_entry(raw->func_globals, name_key) : nullptr;
  const bool is_listed = module && module.equal(py::str(named->second.first));
  return is_listed ? named->second.second : Role::None;
}

bool is_allowed_in_graph(py::handle callable) {
  const py::handle allowed = hooks().ALLOWED_IN_GRAPH;
  return PyDict_GET_SIZE(allowed.ptr()) > 0 &&
         allowed.contains(own(PyLong_FromVoidPtr(callable.ptr())));
}

bool is_disabled(py::handle function) {
  static const py::handle mark = interned("_torchdynamo_disable");
  static const py::handle wrapped = interned("_torchdynamo_orig_callable");
  return own_attribute(function, mark).ptr() == Py_True || own_attribute(function, wrapped);
}

py::object gradient_of(py::handle tensor) { return to_python(as_tensor(tensor).mutable_grad()); }

void refuse_if_disabled(py::handle function) {
  if (is_disabled(function))
    throw Refusal(Reason::Disabled, std::string(py::str(function.attr("__qualname__"))));
}

void warm_up(py::handle object, Kind kind, py::handle name, RealRecorder& recorder) {
  static const py::handle get_attr = interned("__getattr__");
  py::handle fallback = _PyType_Lookup(Py_TYPE(object.ptr()), get_attr.ptr());
  if (!fallback && kind == Kind::Module) fallback = own_attribute(object, get_attr);
  if (!fallback || role_of(fallback) != Role::Lazy || own_attribute(object, name)) return;
  const RealRecorder::CallPolicyGuard unrecorded(recorder, RealRecorder::CallPolicy::Ignore);
  py::hasattr(object, name);
}

bool is_profiler_range(py::handle object) {
  return has_type(object, "torch._C.ScriptObject") &&
         hooks().is_profiler_range(object).ptr() == Py_True;
}

bool is_cached_function(py::handle object) {
  return has_type(object, "functools._lru_cache_wrapper");
}

void raise_refusal(const std::string& text, py::handle traceback) {
  const py::handle error_type = hooks().CompileError;
  const py::object error = error_type(text);
  if (traceback) check(PyException_SetTraceback(error.ptr(), traceback.ptr()));
  PyErr_SetObject(error_type.ptr(), error.ptr());
  throw py::error_already_set();
}

py::object make_callback(py::handle watched, py::handle function) {
  py::object callback = hooks().Callback(watched);
  callback.attr("function") = function;
  return callback;
}

py::object function_behind_callback(py::handle object) {
  return py::type::handle_of(object).is(hooks().Callback) ? object.attr("function") : py::object();
}

bool is_type_expression(py::handle object) {
  return Words("types.GenericAlias types.UnionType typing.Union")
      .contains(Py_TYPE(object.ptr())->tp_name);
}

py::handle viewed_dict(py::handle object) {
  PyObject* raw = object.ptr();
  const bool is_view = Py_IS_TYPE(raw, &PyDictProxy_Type) || PyDictKeys_Check(raw) ||
                       PyDictValues_Check(raw) || PyDictItems_Check(raw);
  return is_view ? member_at(object, sizeof(PyObject)) : nullptr;
}

bool is_default_dict(py::handle dict) {
  static const py::handle type = import_forever("collections", "defaultdict");
  return is_instance(dict, type);
}

bool is_plain_factory(py::handle factory) {
  if (!PyType_Check(factory.ptr()) || is_python_class(as_type(factory))) return false;
  const Kind kind = classify(as_type(factory));
  return kind == Kind::Value || is_container(kind);
}

bool has_plain_getters(const PyTypeObject* type) {
  return std::string_view(type->tp_name) == "re.Match";
}

bool holds_tensor(py::handle object) {
  if (!PyList_Check(object.ptr()) && !PyTuple_Check(object.ptr())) return is_tensor(object);
  const Nesting nesting;
  return std::ranges::any_of(items_of(object), holds_tensor);
}

bool is_known_iterator(py::handle object) {
  const std::string_view name = Py_TYPE(object.ptr())->tp_name;
  return PyGen_CheckExact(object.ptr()) || kReducible.contains(name) || iterates_over_dict(name) ||
         is_reducible_itertool(Py_TYPE(object.ptr()));
}

std::pair<py::object, py::tuple> recipe_of_iterator(py::handle iterator) {
  const py::tuple parts = hooks().reduce_iterator(iterator);
  const std::string_view name = Py_TYPE(iterator.ptr())->tp_name;
  if (iterates_over_dict(name)) {
    if (const auto [dict, view, backwards] = iteration_of(iterator, name); dict) {
      const size_t left = py::len(parts[1][py::int_(0)]);
      return {borrow(hooks().iterate_over_dict), py::make_tuple(dict, view, backwards, left)};
    }
  }
  return {borrow(hooks().restore_iterator), parts};
}

}  // namespace fxx::compile
