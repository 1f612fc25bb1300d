// The base class of `fxx.Graph`, with the methods that work on nodes.
#include <pybind11/stl.h>

#include "fxx/passes/effects.h"
#include "fxx/python/bindings/bindings.h"
#include "fxx/python/codegen/codegen.h"
#include "fxx/python/objects/arguments.h"
#include "fxx/python/objects/attributes.h"
#include "fxx/record/modes.h"
#include "fxx/record/settings.h"

namespace fxx {
namespace {

/// It goes on rightly if nodes are added or erased on the way.
struct Walk {
  py::object position;
  bool backwards = false;

  template <class F>
  void references(const F& f) const {
    f(position);
  }
  void clear() { position = {}; }
};

PyObject* advance(PyObject* self) {
  return guarded([&]() -> py::object {
    Walk& walk = NativeType<Walk>::of(self);
    if (!walk.position) return {};
    const NodeObject& at = NodeObject::of(walk.position);
    const Node* next = walk.backwards ? at.node->previous() : at.node->next();
    return walk.position = next->opcode() == Opcode::Root ? py::object() : at.owner().wrap(*next);
  });
}

py::object get_root(py::handle self) {
  return GraphObject::of(self).wrap(*GraphObject::of(self).graph.root());
}
py::object get_length(py::handle self) {
  return py::int_(GraphObject::of(self).graph.node_count());
}
py::object get_version(py::handle self) { return py::int_(GraphObject::of(self).graph.version()); }

py::object walk(py::handle self, bool backwards) {
  py::object iterator = NativeType<Walk>::make();
  NativeType<Walk>::of(iterator) = {get_root(self), backwards};
  return iterator;
}

py::object add_node(py::handle self, py::handle op, py::handle target, py::handle args,
                    py::handle kwargs, py::handle name, py::handle type) {
  GraphObject& graph = GraphObject::of(self);
  return graph.wrap(*graph.create(parse_opcode(op), target, args, kwargs, name, type));
}

void erase_node(py::handle self, py::handle erased) {
  Node& node = *NodeObject::of(erased).node;
  if (!node.erased()) return GraphObject::of(self).graph.erase(node);
  check(PyErr_WarnFormat(PyExc_UserWarning, 1, "erase_node(%R) on an already erased node",
                         erased.ptr()));
}

py::object node_copy(py::handle self, py::handle original, const py::object& transform) {
  GraphObject& graph = GraphObject::of(self);
  const NodeObject& source = NodeObject::of(original);
  const auto map = [&](Node* input) {
    return transform.is_none() ? Argument(input)
                               : to_argument(transform(source.owner().wrap(*input)));
  };
  return graph.wrap(*graph.copy(source.owner(), *source.node, map));
}

py::object graph_copy(py::handle self, py::handle other, const py::object& values,
                      bool return_output_node) {
  GraphObject& graph = GraphObject::of(self);
  GraphObject& source = GraphObject::of(other);
  const auto value_of = [&](const Node* node) { return py::object(values[source.wrap(*node)]); };
  std::vector<const Node*> originals;  // A graph may be copied into itself.
  for (const Node& node : source.graph.nodes()) originals.push_back(&node);
  for (const Node* node : originals) {
    const py::object key = source.wrap(*node);
    if (values.contains(key)) continue;
    if (node->opcode() == Opcode::Output) {
      const py::object result =
          map_leaves(to_python(node->args().at(0), source), [&](py::handle leaf) {
            return NodeObject::holds(leaf) ? value_of(NodeObject::of(leaf).node) : borrow(leaf);
          });
      return return_output_node ? py::object(py::make_tuple(result, key)) : result;
    }
    values[key] = graph.wrap(
        *graph.copy(source, *node, [&](Node* input) { return to_argument(value_of(input)); }));
  }
  return py::none();
}

py::tuple insert_at(py::handle self, py::handle anchor, bool after) {
  GraphObject& graph = GraphObject::of(self);
  const NodeObject& place = NodeObject::of(anchor);
  if (&place.owner() != &graph) graph.graph.require_member(*place.node);
  const Graph::InsertionPoint old = graph.graph.insert_at({place.node, after});
  return py::make_tuple(graph.wrap(*old.anchor), old.after);
}

template <class Test>
py::list select(py::handle self, const Test& test) {
  GraphObject& graph = GraphObject::of(self);
  py::list found;
  for (const Node& node : graph.graph.nodes()) {
    if (test(node)) found.append(graph.wrap(node));
  }
  return found;
}

py::list find_nodes(py::handle self, py::handle op, py::handle target, bool /*sort*/) {
  const Opcode opcode = parse_opcode(op);
  const Target wanted =
      target.is_none() ? Target(Text("")) : GraphObject::of(self).target_for(target);
  return select(self, [&](const Node& node) {
    return node.opcode() == opcode && (target.is_none() || same_target(node.target(), wanted));
  });
}

void lint(py::handle self) {
  const Graph& graph = GraphObject::of(self).graph;
  graph.verify();
  if (const py::object owner = self.attr("owning_module"); !owner.is_none())
    verify_attributes(graph, owner);
}

}  // namespace

void bind_graph(py::module_& module) {
  PyTypeObject* walk_type =
      as_type(NativeType<Walk>::define("fxx._C.NodeIterator", "Walks the nodes of a Graph."));
  walk_type->tp_iter = PyObject_SelfIter;
  walk_type->tp_iternext = advance;

  const py::handle type =
      NativeType<GraphObject>::define("fxx._C.GraphBase", "The nodes of a Graph.");
  module.attr("GraphBase") = type;
  const auto none = py::none();
  Members(type)
      .property<get_root>("_root")
      .property<get_length>("_len")
      .property<get_version>("_version")
      .method("_walk", walk)
      .method("_insert_at", insert_at)
      .method("_copy_all",
              [](py::handle self, py::handle other) {
                GraphObject::of(self).copy_all(GraphObject::of(other).graph,
                                               &GraphObject::of(other));
              })
      .method("_nodes_with",
              [](py::handle self, py::handle key) {
                return select(self, [&](const Node& node) {
                  return static_cast<bool>(GraphObject::of(self).meta_entry(node, key));
                });
              })
      .method("create_node", add_node, py::arg("op"), py::arg("target"), py::arg("args") = none,
              py::arg("kwargs") = none, py::arg("name") = none, py::arg("type_expr") = none,
              "Add a node at the insertion point.")
      .method("erase_node", erase_node, py::arg("to_erase"), "Remove a node that has no users.")
      .method("node_copy", node_copy, py::arg("node"), py::arg("arg_transform") = none,
              "Add a copy of a node, with `arg_transform` of each of its inputs.")
      .method("graph_copy", graph_copy, py::arg("g"), py::arg("val_map"),
              py::arg("return_output_node") = false,
              "Copy the nodes of `g` that `val_map` lacks, add them to it, and return the copy of "
              "the result.")
      .method("find_nodes", find_nodes, py::kw_only(), py::arg("op"), py::arg("target") = none,
              py::arg("sort") = true)
      .method("lint", lint,
              "Raise unless nodes come after their inputs, have unique names, and name attributes "
              "that exist.");

  module.def("copy_attributes", [](py::handle graph, py::handle source, py::handle target) {
    copy_attributes(GraphObject::of(graph).graph, source, target);
  });
}

void bind_codegen(py::module_& module) {
  py::class_<Variables>(module, "Variables")
      .def(py::init<py::handle>())
      .def("is_local", &Variables::is_local)
      .def("assemble", assemble_function)
      .def("write", [](const Variables& self, const std::string& root, py::handle globals,
                       py::handle describe) {
        const Source source = write_source(self, root, globals, describe);
        return py::make_tuple(source.parameters, source.body, source.result,
                              source.return_annotation);
      });

  module.def("changes_modes", [](py::handle graph) {
    // NOLINTNEXTLINE(readability-use-anyofallof): a Chain is no standard range.
    for (const Node& node : GraphObject::of(graph).graph.nodes()) {
      if (changes_mode(node) || (operator_of(node) && changes_setting(*operator_of(node))))
        return true;
    }
    return false;
  });
  py::class_<ModeStates>(module, "ModeStates")
      .def(py::init<>())
      .def("restore", &ModeStates::restore);
}

}  // namespace fxx
