#include "fxx/python/objects/attributes.h"

#include <ranges>

#include "fxx/ir/words.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/cpython/collector.h"
#include "fxx/python/model/module_tree.h"

namespace fxx {
namespace {

bool names_attribute(const Node& node) {
  return node.opcode() == Opcode::GetAttr || node.opcode() == Opcode::CallModule;
}

py::object step_to(py::handle owner, const py::str& name) {
  if (const py::handle member = registered_member(owner, name)) return borrow(member);
  py::object found = py::getattr(owner, name, py::none());
  return found.is_none() && !py::hasattr(owner, name) ? py::object() : found;
}

py::object require(py::object found, const Node& node) {
  TORCH_CHECK(found, "Node ", node.name().str(), " target ", node.path(),
              " references nonexistent attribute of its module");
  return found;
}

/// What `nn.Module()` gives, in a quarter of the time.
py::object empty_module(py::handle like) {
  static const py::handle type = import_forever("torch.nn", "Module");
  static const py::handle training = interned("training");
  static const py::handle blank = type().attr("__dict__").cast<py::dict>().release();
  py::object module = own(PyBaseObject_Type.tp_new(as_type(type), py::tuple().ptr(), nullptr));
  // Not a new dict: Python 3.13.0 would go on reading the object's inline values.
  const auto attributes = own<py::dict>(PyObject_GenericGetDict(module.ptr(), nullptr));
  check(PyDict_Update(attributes.ptr(), blank.ptr()));
  for (const auto [name, value] : borrow<py::dict>(blank)) {
    PyObject* raw = value.ptr();
    if (PyDict_Check(raw))
      attributes[name] = own(PyODict_Check(raw) ? PyODict_New() : PyDict_New());
    if (PySet_Check(raw)) attributes[name] = py::set();
  }
  attributes[training] = py::getattr(like, training, py::bool_(true));
  return module;
}

void copy_attribute(const Node& node, py::object from, py::object to) {
  static const py::handle children = interned("_modules");
  const py::handle place = hooks().place_attribute;
  std::string_view rest = node.path();
  for (bool last = false; !last;) {
    const size_t dot = rest.find('.');
    last = dot == std::string_view::npos;
    const py::str name(rest.substr(0, dot));
    rest.remove_prefix(dot + 1);
    const py::object original = require(step_to(from, name), node);
    py::object present = borrow(registered_member(to, name));
    if (present.is(original)) return;
    if (last && !is_module(original)) {
      place(to, name, original, from);
    } else if (last || !present) {
      present = last ? original : empty_module(original);
      if (_PyType_Lookup(Py_TYPE(to.ptr()), name.ptr()) != nullptr || own_attribute(to, name)) {
        place(to, name, present, from);  // It explains the clash.
      }
      own_attribute(to, children)[name] = present;
    }
    from = original;
    to = present;
  }
}

constexpr Words kMayReturnInput("Identity Flatten Unflatten");
constexpr Words kRandomInTraining("RReLU MultiheadAttention RNN LSTM GRU");

bool is_on(py::handle module, const char* flag) {
  return own_attribute(module, py::str(flag)).ptr() == Py_True;
}

/// Only torch's own layers without children or hooks are understood.
Effects effects_of_module(py::handle module) {
  if (!module || !is_module(module)) return {};
  const py::handle type = py::type::handle_of(module);
  const std::string_view name = as_type(type)->tp_name;
  const bool is_dropout = name.find("Dropout") != std::string_view::npos;
  const bool has_hook = has_hooks(module, HookKind::Any);
  const bool training = is_on(module, "training");
  Effects effects{
      .known = !has_hook &&
               std::string(py::str(type.attr("__module__"))).starts_with("torch.nn.modules."),
      .writes = is_on(module, "inplace"),
      .random = training && (is_dropout || kRandomInTraining.contains(name)),
      .ordered = has_hook || (training && is_on(module, "track_running_stats")) ||
                 is_on(module, "_is_impure") ||
                 py::getattr(type, "_is_impure", py::none()).ptr() == Py_True};
  bool is_first = true;
  for (const py::handle child : module.attr("_modules").attr("values")()) {
    const Effects part = effects_of_module(child);
    effects.known = false;
    effects.writes = effects.writes || (std::exchange(is_first, false) && part.writes);
    effects.random = effects.random || part.random;
    effects.ordered = effects.ordered || part.ordered;
  }
  if (effects.known && !effects.writes && !is_dropout && !kMayReturnInput.contains(name))
    effects.result = Effects::Result::Fresh;
  return effects;
}

}  // namespace

bool is_module(py::handle object) {
  static const py::handle type = import_forever("torch.nn", "Module");
  return is_instance(object, type);
}

py::object find_attribute(py::handle root, std::string_view path) {
  py::object found = borrow(root);
  for (const auto& name : std::views::split(path, '.')) {
    found = step_to(found, py::str(name.data(), name.size()));
    if (!found) break;
  }
  return found;
}

void copy_attributes(const Graph& graph, py::handle source, py::handle target) {
  const CollectorPause pause;
  for (const Node& node : graph.nodes()) {
    if (names_attribute(node)) copy_attribute(node, borrow(source), borrow(target));
  }
}

void verify_attributes(const Graph& graph, py::handle root) {
  if (!graph.has_had(Opcode::GetAttr) && !graph.has_had(Opcode::CallModule)) return;
  for (const Node& node : graph.nodes()) {
    if (!names_attribute(node)) continue;
    const py::object found = require(find_attribute(root, node.path()), node);
    TORCH_CHECK(node.opcode() == Opcode::GetAttr || is_module(found), "Node ", node.name().str(),
                " target ", node.path(), " does not reference an nn.Module");
  }
}

EffectAnalysis effects_in(py::object root) {
  return EffectAnalysis(
      [root = std::move(root),
       known = ska::flat_hash_map<std::string, Effects>()](const Node& node) mutable {
        if (known.count(node.path()) == 0)
          known[node.path()] = effects_of_module(find_attribute(root, node.path()));
        return known[node.path()];
      });
}

}  // namespace fxx
