#include "fxx/python/trace/builder.h"

#include "fxx/ir/refusal.h"
#include "fxx/python/convert/annotations.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/model/module_tree.h"
#include "fxx/python/objects/arguments.h"
#include "fxx/python/trace/proxy.h"
#include "fxx/python/trace/session.h"

namespace fxx {
namespace {

class Overridable {
 public:
  explicit Overridable(const char* name)
      : name_(interned(name)), default_(py::object(hooks().Tracer.attr(name)).release()) {}

  /// The tracer's own version, bound. Null if it has the default.
  py::object in(py::handle tracer) const {
    const bool is_default = _PyType_Lookup(Py_TYPE(tracer.ptr()), name_.ptr()) == default_.ptr() &&
                            !own_attribute(tracer, name_);
    return is_default ? py::object() : tracer.attr(name_);
  }

 private:
  py::handle name_;
  py::handle default_;
};

py::object create_arg(py::handle tracer, py::handle value) {
  static const Overridable method("create_arg");
  const py::object own = method.in(tracer);
  return own ? own(value) : defaults::create_arg(tracer, value);
}

py::object path_of_module(py::handle tracer, py::handle module) {
  static const Overridable method("path_of_module");
  const TraceSession* session = TraceSession::of(tracer);
  py::object known =
      session != nullptr && !method.in(tracer) ? session->path_of(module) : py::object();
  return known ? known : tracer.attr("path_of_module")(module);
}

bool is_leaf(py::handle tracer, py::handle module, py::handle path) {
  static const Overridable method("is_leaf_module");
  const py::object own = method.in(tracer);
  return own ? static_cast<bool>(py::bool_(own(module, path))) : defaults::is_leaf_module(module);
}

bool is_set(py::handle tracer, py::handle option) { return py::bool_(tracer.attr(option)); }

const Overridable& getattr_method() {
  static const Overridable method("getattr");
  return method;
}

}  // namespace

void refuse_trace(const py::tuple& why) {
  const py::object error = call_python(hooks().trace_refusal, why);
  py::set_error(py::type::handle_of(error), error);
  throw py::error_already_set();
}

py::object create_node(py::handle tracer, const NodeRequest& request) {
  static const Overridable method("create_node");
  const auto& [opcode, target, args, kwargs, name, type] = request;
  const py::object own = method.in(tracer);
  return own ? own(to_python(opcode), target, args, kwargs, name, type)
             : defaults::create_node(tracer, request);
}

py::object create_proxy(py::handle tracer, const NodeRequest& request) {
  static const Overridable method("create_proxy");
  const Stepper::Switch off(false);
  const py::object own = method.in(tracer);
  return own ? own(to_python(request.opcode), request.target, request.args, request.kwargs)
             : defaults::create_proxy(tracer, request, py::none());
}

py::object call_module(py::handle tracer, py::handle module, py::handle forward,
                       const py::tuple& args, const py::dict& kwargs) {
  static const Overridable method("call_module");
  const Stepper::Switch off(false);
  const py::object own = method.in(tracer);
  return own ? own(module, forward, args, kwargs)
             : defaults::call_module(tracer, module, forward, args, kwargs);
}

bool may_replace_member(py::handle tracer, py::handle value) {
  return is_tensor(value) || getattr_method().in(tracer);
}

py::object defaults::create_node(py::handle tracer, const NodeRequest& request) {
  static const py::handle graph_key = interned("graph");
  static const py::handle checks = interned("check_mutable_operations");
  static const py::handle traces = interned("record_stack_traces");
  const auto& [opcode, target, args, kwargs, name, type] = request;
  const py::object graph = tracer.attr(graph_key);
  TraceSession* session = TraceSession::of(tracer);
  if (session != nullptr) session->sync_modes();
  if (session != nullptr && GraphObject::of(graph).graph.id_limit() > kMaxCapturedNodes)
    refuse_trace(py::make_tuple("length"));

  Node* node = GraphObject::of(graph).create(opcode, target, args, kwargs, name, type);
  if (session != nullptr) node->origin.module = session->module_call();
  py::object made = GraphObject::of(graph).wrap(*node);
  if (is_set(tracer, checks) || is_set(tracer, traces) || preserves_node_meta())
    tracer.attr("_apply_options")(made);
  return made;
}

py::object defaults::create_proxy(py::handle tracer, const NodeRequest& request,
                                  py::handle factory) {
  static const Overridable method("proxy");
  static const py::handle assertion = import_forever("torch", "_assert");
  const Stepper::Switch off(false);
  NodeRequest converted = request;
  // The message of an assertion is worth no check of its own.
  if (const TraceSession* session = TraceSession::of(tracer);
      session != nullptr && !request.target.is(assertion)) {
    converted.args = session->spell_out(request.args);
    converted.kwargs = session->spell_out(request.kwargs);
  }
  converted.args = fxx::create_arg(tracer, converted.args);
  if (!request.kwargs.empty()) converted.kwargs = fxx::create_arg(tracer, converted.kwargs);
  const py::object node = fxx::create_node(tracer, converted);
  const py::object make = factory.is_none() ? method.in(tracer) : borrow(factory);
  return make ? make(node) : make_proxy(node, tracer);
}

py::object defaults::create_arg(py::handle tracer, py::handle value) {
  PyObject* raw = value.ptr();
  if (is_proxy(value)) return node_of(value);
  if (TraceSession* session = TraceSession::of(tracer)) session->changing().note_use(value);
  if (raw == Py_None || PyLong_CheckExact(raw) || PyFloat_CheckExact(raw) || PyBool_Check(raw) ||
      PyUnicode_CheckExact(raw))
    return borrow(value);
  const bool plain_dict = PyDict_CheckExact(raw) && !find_proxy(own(PyDict_Keys(raw)));
  if (PyTuple_CheckExact(raw) || PyList_CheckExact(raw) || PySlice_Check(raw) || plain_dict) {
    return map_items(
        value, [&](py::handle item) { return fxx::create_arg(tracer, item); }, Mutability::Mutable);
  }
  return tracer.attr("_create_rare_arg")(value);
}

py::object defaults::call_module(py::handle tracer, py::handle module, py::handle forward,
                                 const py::tuple& args, const py::dict& kwargs) {
  TraceSession* session = TraceSession::of(tracer);
  // A layer that was made in `forward` is only code, if it has no state.
  if (session != nullptr && !session->path_of(module) &&
      tracer.attr("_is_passing_layer")(module).cast<bool>()) {
    return call_python(forward, args, kwargs);
  }
  const py::object path = path_of_module(tracer, module);
  std::optional<TraceSession::InModule> scope;
  if (session != nullptr) scope.emplace(*session, module, py::str(path));
  // Hooks run only if the module itself is called.
  if (is_leaf(tracer, module, path) || has_hooks(module, HookKind::Any)) {
    return fxx::create_proxy(tracer, {Opcode::CallModule, path, args, kwargs});
  }
  return call_python(forward, args, kwargs);
}

bool defaults::is_leaf_module(py::handle module) {
  static const py::handle key = interned("__module__");
  static const py::handle sequential = import_forever("torch.nn", "Sequential");
  const py::str package = py::type::handle_of(module).attr(key);
  const auto name = package.cast<std::string_view>();
  return (name.starts_with("torch.nn") || name.starts_with("torch.ao.nn") ||
          name.starts_with("torch.jit")) &&
         !is_instance(module, sequential);
}

}  // namespace fxx
