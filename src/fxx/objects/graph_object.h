// What stands behind `fxx.Graph` and `fxx.Node`. A node's Python object and its `meta` are made
// when someone first asks for them, and then live as long as the graph.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "fxx/cpython/native_type.h"
#include "fxx/ir/graph.h"

namespace fxx {

class GraphObject {
 public:
  static GraphObject& of(py::handle object) { return NativeType<GraphObject>::of(object); }
  py::handle object() const { return NativeType<GraphObject>::object_of(*this); }

  py::object wrap(const Node& node);
  py::dict meta(const Node& node);
  /// An entry that a user or the tracer put into `meta`, or null. This does not make the dict.
  py::handle meta_entry(const Node& node, py::handle key) const;
  void set_meta(const Node& node, py::object meta) { std::swap(extra(node).meta, meta); }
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
    for (const Extra& held : extras_) {
      for (const py::handle object :
           {py::handle(held.wrapper), py::handle(held.meta), py::handle(held.type)})
        f(object);
    }
  }
  void clear() { const std::vector<Extra> dropped = std::exchange(extras_, {}); }

  Graph graph;

 private:
  struct Extra {
    py::object wrapper;
    py::object meta;
    py::object type;
  };
  Extra& extra(const Node& node);
  const Extra& extra_if_any(const Node& node) const;

  std::vector<Extra> extras_;  ///< By id. It is only as long as it has had to be.
  ska::flat_hash_map<const PyObject*, std::pair<py::object, Target>> targets_;
};

struct NodeObject {
  static bool holds(py::handle object) { return NativeType<NodeObject>::holds(object); }
  static NodeObject& of(py::handle object);

  GraphObject& owner() const { return GraphObject::of(graph); }
  Graph& ir() const { return owner().graph; }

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

}  // namespace fxx
