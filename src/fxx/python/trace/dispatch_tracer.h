// What `make_fx` records with: a torch dispatch mode that lets each operator run, and adds its
// node. It lies below autograd, autocast and `torch.func`, and so sees what they call.
#pragma once

#include <unordered_map>

#include "fxx/python/convert/source_locator.h"
#include "fxx/python/objects/graph_object.h"
#include "fxx/record/bindings.h"
#include "fxx/record/operator_facts.h"
#include "fxx/record/undo.h"

namespace fxx {

class DispatchTracer {
 public:
  struct Options {
    bool undoes;         ///< It saves each tensor from outside before an operator writes to it.
    bool allows_values;  ///< The program may read computed values, which the graph then checks.
  };

  DispatchTracer(py::object graph, py::dict decompositions, bool undoes, bool allows_values)
      : graph_(std::move(graph)),
        decompositions_(std::move(decompositions)),
        options_{undoes, allows_values} {}

  void bind_input(py::handle node, py::handle tensor);
  /// `mode` is the Python object of this tracer.
  py::object dispatch(py::handle mode, py::handle function, const py::tuple& args,
                      py::handle kwargs);
  /// The node that holds a tensor now.
  py::object node_for(py::handle tensor);
  /// Whether no tensor from outside has a part in its values.
  bool is_literal(py::handle tensor) const;
  void undo() { undo_.restore(); }

  /// The tensors that `get_attr` nodes name.
  py::dict constants;

 private:
  struct Callee {
    py::object function;
    py::object kernel;
    py::object decomposition;  ///< May be null.
    OperatorFacts facts;
  };
  enum class Source : uint8_t { Outside, Computed, Literal };

  Graph& graph() const { return GraphObject::of(graph_).graph; }
  const Callee& callee_of(py::handle function);
  py::object record(const Callee& callee, const py::tuple& args, py::handle kwargs);
  Argument argument(py::handle value, std::vector<at::Tensor>& tensors);
  Node* node_of(py::handle tensor);
  Node* add_constant(py::handle tensor);
  Node* append(Target target, Arguments args, Keywords kwargs = {});
  void bind(Node* node, py::handle result, Source source);
  void check_value(Node* node, py::handle result);
  Source source_of(const at::Tensor& tensor) const;

  py::object graph_;
  py::dict decompositions_;
  Options options_;
  Undo undo_;
  Bindings bindings_;
  SourceLocator locator_;
  std::unordered_map<const PyObject*, Callee> callees_;
  /// An operator that makes a storage overwrites what a dead one has left here.
  ska::flat_hash_map<const c10::StorageImpl*, Source> sources_;
  std::array<size_t, 2> constant_counts_{};
};

}  // namespace fxx
