// What stands behind `fxx.Graph` and `fxx.Node`. A node's Python object and its `meta` are made
// when someone first asks for them, and then live as long as the graph.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "fxx/ir/graph.h"
#include "fxx/python/cpython/native_type.h"

namespace fxx {

class GraphObject {
 public:
  static GraphObject& of(py::handle object) { return NativeType<GraphObject>::of(object); }
  py::handle object() const { return NativeType<GraphObject>::object_of(*this); }

  py::object wrap(const Node& node);
  py::dict meta(const Node& node);
  /// An entry that a user or the tracer put into `meta`, or null. This does not make the dict.
  py::handle meta_entry(const Node& node, py::handle key) const;
  void set_meta(const Node& node, py::object meta) { metas_.set(node, std::move(meta)); }
  /// Puts each `meta["custom"]` into its node, where passes and files find it. Says if any is new.
  bool store_annotations();
  /// The node's annotation, or None.
  py::object type(const Node& node) const;
  void set_type(const Node& node, py::handle type);

  /// A target from Python, which is a string or a callable.
  Target target_for(py::handle target);
  /// As torch.fx's `create_node`. `name` and `type` may be None.
  Node* create(Opcode opcode, py::handle target, py::handle args, py::handle kwargs,
               py::handle name, py::handle type);
  /// As `Graph::copy`, with the annotation and `meta`.
  Node* copy(const GraphObject& source, const Node& original, Graph::NodeMap map);
  /// Copies the nodes of `source`, whose objects `annotated` holds if there are any.
  void copy_all(const Graph& source, const GraphObject* annotated);

  template <class F>
  void references(const F& f) const {
    for (const Table* table : {&wrappers_, &metas_, &types_}) {
      for (const py::object& held : table->by_id) f(held);
    }
  }
  void clear() {
    for (Table* table : {&wrappers_, &metas_, &types_}) std::exchange(*table, {});
  }

  Graph graph;

 private:
  /// It is only as long as it has had to be.
  struct Table {
    std::vector<py::object> by_id;

    py::handle get(const Node& node) const {
      return node.id() < by_id.size() ? py::handle(by_id[node.id()]) : py::handle();
    }
    void set(const Node& node, py::object value) {
      if (node.id() >= by_id.size()) by_id.resize(node.id() + 1);
      std::swap(by_id[node.id()], value);
    }
  };

  Table wrappers_;
  Table metas_;
  Table types_;
  ska::flat_hash_map<const PyObject*, std::pair<py::object, Target>> targets_;
};

struct NodeObject {
  static bool holds(py::handle object) { return NativeType<NodeObject>::holds(object); }
  static NodeObject& of(py::handle object);

  GraphObject& owner() const { return GraphObject::of(graph); }

  /// The graph is never cleared, so `node` stays valid. The graph breaks their cycle.
  template <class F>
  void references(const F& f) const {
    f(graph);
  }
  void clear() {}

  py::object graph;
  Node* node = nullptr;
};

/// A new, empty `fxx.Graph`.
py::object new_graph();

Opcode parse_opcode(py::handle name);
py::handle to_python(Opcode opcode);
py::object to_python(const Target& target);

/// An `nn_module_stack`, in the form of torch.fx or of torch.export, whichever made the calls.
py::dict module_stack(const ModuleCall* innermost);

}  // namespace fxx
