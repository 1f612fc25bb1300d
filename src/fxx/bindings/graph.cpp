// `fxx.Graph` and `fxx.Node`. A node's Python object is made when someone first asks for it, and
// then lives as long as its graph, so that identity and `meta` persist.
#include <c10/util/overloaded.h>

#include "fxx/bindings/bindings.h"
#include "fxx/export/python_function.h"
#include "fxx/export/python_values.h"
#include "fxx/ir/print.h"
#include "fxx/shape/fake_tensor.h"

namespace fxx {
namespace {

struct GraphObject {
  std::shared_ptr<const Graph> graph;
  py::list nodes;  ///< By id. None until made.
};

struct NodeObject {
  std::shared_ptr<const Node> node;  ///< Keeps the graph's memory alive by itself.
  py::object graph;
  py::dict meta;
  bool meta_filled = false;

  py::object sibling(const Node* other) const;
  py::object convert(const Argument& argument) const;
};

py::object wrap_node(const py::object& graph, const Node* node) {
  if (node == nullptr) return py::none();
  const auto& owner = graph.cast<const GraphObject&>();
  if (owner.nodes[node->id()].is_none()) {
    owner.nodes[node->id()] = py::cast(NodeObject{{owner.graph, node}, graph});
  }
  return owner.nodes[node->id()];
}

py::object NodeObject::sibling(const Node* other) const { return wrap_node(graph, other); }

py::object NodeObject::convert(const Argument& argument) const {
  return argument.visit(c10::overloaded([&](Node* input) { return sibling(input); },
                                        [&](const Sequence& sequence) -> py::object {
                                          py::list items;
                                          for (const Argument& item : sequence.items)
                                            items.append(convert(item));
                                          if (sequence.kind == Sequence::Kind::List) return items;
                                          return py::tuple(items);
                                        },
                                        [](const auto& constant) { return to_python(constant); }));
}

py::object target_of(const Node& node) {
  if (node.opcode() != Opcode::CallFunction) {
    return py::str(node.opcode() == Opcode::Output ? "output" : node.name().str());
  }
  if (const auto* host = std::get_if<std::shared_ptr<const HostFunction>>(&node.target())) {
    return dynamic_cast<const PythonFunction&>(**host).callable();
  }
  static const py::handle resolve = import_forever("pkgutil", "resolve_name");
  std::string name = qualified_name(node.target());
  name[name.find('.')] = ':';
  return resolve(name);
}

py::object example_of(const Value& value) {
  static const py::handle fake_tensor = import_forever("fxx.export._support", "FakeTensor");
  return std::visit(
      c10::overloaded(
          [](std::monostate) -> py::object { return py::none(); },
          [](const TensorSpec& spec) { return to_python(make_fake(spec), fake_tensor); },
          [](const c10::Scalar& number) { return to_python(c10::IValue(number)); },
          [](const std::vector<Value>& values) -> py::object {
            py::list items;
            for (const Value& item : values) items.append(example_of(item));
            return py::tuple(items);
          }),
      value.held);
}

py::dict module_stack(const ModuleCall* innermost) {
  std::vector<const ModuleCall*> calls;
  for (const ModuleCall* call = innermost; call != nullptr; call = call->caller.get())
    calls.insert(calls.begin(), call);
  py::dict stack;
  for (const ModuleCall* call : calls) {
    const std::string repeat =
        call->earlier_calls > 0 ? '@' + std::to_string(call->earlier_calls) : "";
    stack[py::str("L__self__" + call->path + repeat)] = py::make_tuple(call->path, call->type);
  }
  return stack;
}

py::dict meta_of(NodeObject& self) {
  const Node& node = *self.node;
  if (std::exchange(self.meta_filled, true) || node.opcode() == Opcode::Output) return self.meta;
  self.meta["val"] = example_of(node.value);
  if (node.opcode() == Opcode::CallFunction) {
    self.meta["nn_module_stack"] = module_stack(node.origin.module.get());
    self.meta["stack_trace"] = node.origin.stack_trace();
  }
  return self.meta;
}

/// Every cycle runs through a list or a dict, which the collector can clear. So it only needs to
/// see our references, and no handle is ever left half cleared.
template <class Object, auto... kMembers>
py::custom_type_setup collectable() {
  return py::custom_type_setup([](PyHeapTypeObject* heap_type) {
    heap_type->ht_type.tp_flags |= Py_TPFLAGS_HAVE_GC;
    heap_type->ht_type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
      Py_VISIT(Py_TYPE(self));
      if (!py::detail::is_holder_constructed(self)) return 0;
      const auto& object = py::handle(self).cast<const Object&>();
      for (PyObject* member : {(object.*kMembers).ptr()...}) Py_VISIT(member);
      return 0;
    };
  });
}

void bind_node(py::module_& module) {
  using Self = const NodeObject&;
  py::class_<NodeObject>(module, "Node",
                         collectable<NodeObject, &NodeObject::graph, &NodeObject::meta>(),
                         "One step of a graph, with the attributes of torch.fx.Node.")
      .def_readonly("graph", &NodeObject::graph)
      .def_property_readonly("name", [](Self self) { return self.node->name().str(); })
      .def_property_readonly("op", [](Self self) { return to_string(self.node->opcode()); })
      .def_property_readonly("target", [](Self self) { return target_of(*self.node); })
      .def_property_readonly(
          "args",
          [](Self self) {
            return self.convert(Sequence{Sequence::Kind::Tuple, self.node->args()});
          })
      .def_property_readonly("kwargs",
                             [](Self self) {
                               py::dict kwargs;
                               for (const auto& [name, value] : self.node->kwargs())
                                 kwargs[py::str(name)] = self.convert(value);
                               return kwargs;
                             })
      .def_property_readonly("users",
                             [](Self self) {
                               py::dict users;
                               for (const Use& use : self.node->uses())
                                 users[self.sibling(use.user)] = py::none();
                               return users;
                             })
      .def_property_readonly("all_input_nodes",
                             [](Self self) {
                               py::list inputs;
                               for (const Use& use : self.node->inputs())
                                 inputs.append(self.sibling(use.value));
                               return inputs;
                             })
      .def_property_readonly("next", [](Self self) { return self.sibling(self.node->next()); })
      .def_property_readonly("prev", [](Self self) { return self.sibling(self.node->previous()); })
      .def_property_readonly("meta", meta_of)
      .def_property_readonly(
          "stack_trace", [](NodeObject& self) { return meta_of(self).attr("get")("stack_trace"); })
      .def("format_node", [](Self self) { return format_node(*self.node); })
      .def("__repr__", [](Self self) { return self.node->name().str(); });
}

py::list nodes_of(const py::object& graph) {
  py::list nodes;
  for (const Node& node : graph.cast<const GraphObject&>().graph->nodes())
    nodes.append(wrap_node(graph, &node));
  return nodes;
}

py::list find_nodes(const py::object& graph, std::string_view op, const py::object& target) {
  py::list found;
  for (const Node& node : graph.cast<const GraphObject&>().graph->nodes()) {
    if (to_string(node.opcode()) == op && (target.is_none() || target_of(node).equal(target))) {
      found.append(wrap_node(graph, &node));
    }
  }
  return found;
}

}  // namespace

py::object wrap_graph(std::shared_ptr<const Graph> graph) {
  py::list nodes(graph->size());
  for (size_t id = 0; id < graph->size(); ++id) nodes[id] = py::none();
  return py::cast(GraphObject{std::move(graph), std::move(nodes)});
}

void bind_graph(py::module_& module) {
  bind_node(module);
  using Self = const GraphObject&;
  py::class_<GraphObject>(module, "Graph", collectable<GraphObject, &GraphObject::nodes>(),
                          "A list of nodes in the order they run. It cannot be edited.")
      .def_property_readonly("nodes",
                             [](const py::object& self) { return py::tuple(nodes_of(self)); })
      .def("find_nodes", find_nodes, py::kw_only(), py::arg("op"), py::arg("target") = py::none())
      .def("output_node",
           [](const py::object& self) { return wrap_node(self, self.cast<Self>().graph->last()); })
      .def("lint", [](Self self) { self.graph->verify(); })
      .def("_python_code",
           [](Self self, bool detailed) {
             return python_code(*self.graph,
                                detailed ? Detail::ShapesAndSources : Detail::CodeOnly);
           })
      .def("__str__", [](Self self) { return format_graph(*self.graph); });
}

}  // namespace fxx
