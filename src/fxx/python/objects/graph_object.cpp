#include "fxx/python/objects/graph_object.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/overloaded.h>

#include "fxx/python/convert/annotations.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/cpython/collector.h"
#include "fxx/python/objects/arguments.h"
#include "fxx/shape/fake_tensor.h"

namespace fxx {
namespace {

py::handle resolve_forever(const Target& target) {
  std::string name = qualified_name(target);
  name[name.find('.')] = ':';
  return import_module("pkgutil").attr("resolve_name")(name).release();
}

const std::array<py::handle, kBuiltinCount>& builtin_functions() {
  static const auto functions = [] {
    std::array<py::handle, kBuiltinCount> all;
    for (size_t i = 0; i < all.size(); ++i) all.at(i) = resolve_forever(static_cast<Builtin>(i));
    return all;
  }();
  return functions;
}

/// Operators and builtins have one form however they got into a graph, so that targets compare.
Target function_target(py::handle callable) {
  static const py::handle overload = import_forever("torch._ops", "OpOverload");
  const auto& builtins = builtin_functions();
  if (const auto* found =
          std::ranges::find(builtins, callable.ptr(), [](py::handle f) { return f.ptr(); });
      found != builtins.end()) {
    return static_cast<Builtin>(found - builtins.begin());
  }
  if (is_instance(callable, overload)) {
    const py::object schema = callable.attr("_schema");
    const c10::OperatorName name(py::str(schema.attr("name")),
                                 py::str(schema.attr("overload_name")));
    if (const auto handle = c10::Dispatcher::singleton().findSchema(name))
      return &Operator::of(*handle);
  }
  return std::make_shared<const PythonFunction>(borrow(callable));
}

Name default_name(py::handle target) {
  static const py::handle key = interned("__name__");
  py::object word =
      PyUnicode_Check(target.ptr()) ? borrow(target) : py::getattr(target, key, py::none());
  if (!PyUnicode_Check(word.ptr())) word = py::type::handle_of(target).attr(key);
  return Name::after(word.cast<std::string_view>());
}

py::object example_of(const Value& value) {
  if (const TensorSpec* spec = value.tensor())
    return to_python(make_fake(*spec), hooks().FakeTensor);
  if (const c10::Scalar* number = value.number()) return to_python(c10::IValue(*number));
  if (value.items() == nullptr) return py::none();
  py::list items;
  for (const Value& item : *value.items()) items.append(example_of(item));
  return py::tuple(items);
}

/// What a node's `meta` holds until someone changes it: whatever its capture knew.
py::dict initial_meta(const Node& node) {
  py::dict meta;
  const py::object example = example_of(node.value);
  if (node.origin.site || !example.is_none()) meta["val"] = example;
  if (node.origin.site || node.origin.module)
    meta["nn_module_stack"] = module_stack(node.origin.module.get());
  if (node.origin.site) meta["stack_trace"] = node.origin.stack_trace();
  if (node.origin.custom) meta["custom"] = to_python(*node.origin.custom);
  const Operator* op = node.origin.site ? operator_of(node) : nullptr;
  if (op == nullptr && !node.origin.from) return meta;
  py::list steps;
  for (const Provenance* from = node.origin.from.get(); from != nullptr; from = from->earlier.get())
    steps.insert(0, py::make_tuple(from->name, from->target, from->pass));
  hooks().describe_source(meta, node.name().str(), op != nullptr ? op->path() : "", steps);
  return meta;
}

}  // namespace

py::object GraphObject::wrap(const Node& node) {
  if (!wrappers_.get(node)) {
    py::object wrapper = NativeType<NodeObject>::make();
    NativeType<NodeObject>::of(wrapper) = {borrow(object()), const_cast<Node*>(&node)};
    wrappers_.set(node, std::move(wrapper));
  }
  return borrow(wrappers_.get(node));
}

py::dict GraphObject::meta(const Node& node) {
  if (!metas_.get(node)) set_meta(node, initial_meta(node));
  return borrow<py::dict>(metas_.get(node));
}

py::handle GraphObject::meta_entry(const Node& node, py::handle key) const {
  const py::handle meta = metas_.get(node);
  return meta ? PyDict_GetItem(meta.ptr(), key.ptr()) : nullptr;
}

bool GraphObject::store_annotations() {
  static const py::handle key = interned("custom");
  bool has_changed = false;
  for (Node& node : graph.nodes()) {
    if (!metas_.get(node)) continue;
    const py::handle custom = meta_entry(node, key);
    const bool is_same = custom && node.origin.custom ? custom.equal(to_python(*node.origin.custom))
                                                      : !custom && !node.origin.custom;
    if (is_same) continue;
    node.origin.custom = custom ? to_annotations(custom) : nullptr;
    has_changed = true;
  }
  return has_changed;
}

py::object GraphObject::type(const Node& node) const {
  return types_.get(node) ? borrow(types_.get(node)) : py::none();
}

void GraphObject::set_type(const Node& node, py::handle type) { types_.set(node, borrow(type)); }

Target GraphObject::target_for(py::handle target) {
  if (PyUnicode_Check(target.ptr())) return Text(target.cast<std::string_view>());
  if (const auto known = targets_.find(target.ptr()); known != targets_.end())
    return known->second.second;
  if (PyCallable_Check(target.ptr()) == 0) {
    throw py::value_error("a target must be a Callable or a str, but got " +
                          std::string(py::repr(target)));
  }
  Target made = function_target(target);
  targets_.emplace(target.ptr(), std::pair(borrow(target), made));
  return made;
}

Node* GraphObject::create(Opcode opcode, py::handle target, py::handle args, py::handle kwargs,
                          py::handle name, py::handle type) {
  const bool wants_callable = opcode == Opcode::CallFunction;
  if (wants_callable ? PyCallable_Check(target.ptr()) == 0 : !PyUnicode_Check(target.ptr())) {
    throw py::value_error(c10::str("the target ", std::string(py::repr(target)), " has type ",
                                   Py_TYPE(target.ptr())->tp_name, " but a ",
                                   wants_callable ? "Callable" : "str", " is expected"));
  }
  const Name wanted =
      name.is_none() ? default_name(target) : Name::parse(std::string(py::str(name)));
  Node* node =
      graph.create(opcode, wanted, target_for(target), to_arguments(args), to_keywords(kwargs));
  if (!type.is_none()) set_type(*node, type);
  return node;
}

Node* GraphObject::copy(const GraphObject& source, const Node& original, Graph::NodeMap map) {
  Node* node = graph.copy(original, map);
  if (const py::handle meta = source.metas_.get(original))
    set_meta(*node, own(PyDict_Copy(meta.ptr())));
  if (const py::handle type = source.types_.get(original)) set_type(*node, type);
  return node;
}

void GraphObject::copy_all(const Graph& source, const GraphObject* annotated) {
  const CollectorPause pause;
  std::vector<Node*> copies(source.id_limit());
  const auto copy_of = [&](Node* input) -> Argument {
    if (copies[input->id()] == nullptr) source.verify();  // It says which node is out of order.
    return copies[input->id()];
  };
  for (const Node& node : source.nodes()) {
    copies[node.id()] =
        annotated != nullptr ? copy(*annotated, node, copy_of) : graph.copy(node, copy_of);
    // An exported graph's inputs may shadow builtins.
    if (copies[node.id()]->name() != node.name() && node.name().stem.reserved())
      graph.rename(*copies[node.id()], node.name());
  }
}

NodeObject& NodeObject::of(py::handle object) {
  NodeObject& self = NativeType<NodeObject>::of(object);
  if (self.node == nullptr)
    throw py::type_error("a Node must be made by a Graph, with create_node or the like");
  return self;
}

py::object new_graph() { return hooks().Graph(); }

Opcode parse_opcode(py::handle name) {
  const auto* last = kOpcodeNames.end() - 1;  // The root is not for users to make.
  const auto* found = PyUnicode_Check(name.ptr())
                          ? std::find(kOpcodeNames.begin(), last, name.cast<std::string_view>())
                          : last;
  if (found == last) {
    throw py::value_error("unknown opcode " + std::string(py::repr(name)) + "; there are " +
                          c10::Join(", ", std::vector(kOpcodeNames.begin(), last)));
  }
  return static_cast<Opcode>(found - kOpcodeNames.begin());
}

py::handle to_python(Opcode opcode) {
  static std::array<py::handle, kOpcodeNames.size()> names;
  py::handle& name = names.at(static_cast<size_t>(opcode));
  if (!name) name = interned(std::string(to_string(opcode)).c_str());
  return name;
}

py::object to_python(const Target& target) {
  static auto& operators = *new ska::flat_hash_map<const Operator*, py::handle>;
  return std::visit(
      c10::overloaded([](Text text) -> py::object { return py::str(text.str()); },
                      [](const Operator* op) {
                        if (operators.count(op) == 0) operators.emplace(op, resolve_forever(op));
                        return borrow(operators.at(op));
                      },
                      [](Builtin builtin) {
                        return borrow(builtin_functions().at(static_cast<size_t>(builtin)));
                      },
                      [](const std::shared_ptr<const HostFunction>& host) {
                        return static_cast<const PythonFunction&>(*host).callable();
                      }),
      target);
}

py::dict module_stack(const ModuleCall* innermost) {
  if (innermost == nullptr) return {};
  const ModuleCall& call = *innermost;
  py::dict stack = module_stack(call.caller.get());
  const std::string key = call.key();
  if (const auto* type = static_cast<const py::object*>(call.host_type.get())) {
    stack[py::str(key)] = py::make_tuple(call.path, *type);
  } else {
    stack[py::str("L__self__" + key)] = py::make_tuple(call.path, call.type);
  }
  return stack;
}

}  // namespace fxx
