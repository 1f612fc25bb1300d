// The variables and parameters of the Python function that a graph becomes. Its source text and its
// bytecode are both made from this.
#pragma once

#include "fxx/python/objects/graph_object.h"

namespace fxx {

struct Parameter {
  /// In the order of a signature.
  enum class Kind : uint8_t { Positional, Rest, KeywordOnly, Options };
  const Node* node;
  Kind kind;
  std::string name;
};

class Variables {
 public:
  explicit Variables(py::handle graph);

  /// Throws if the graph has been edited since.
  GraphObject& graph() const;
  const std::vector<Parameter>& parameters() const { return parameters_; }
  const std::string& name_of(const Node& node) const { return names_.at(node.id()); }
  /// Whether a global of this name would be hidden.
  bool is_local(std::string_view name) const { return taken_.has(Name::parse(name)); }

  /// Calls `f` on each value that can be dropped once `node` has run.
  template <class F>
  void for_each_dying(const Node& node, const F& f) const {
    for (const Use& use : node.inputs()) {
      if (last_readers_[use.value->id()] == &node) f(*use.value);
    }
    if (node.uses().empty()) f(node);
  }

 private:
  void add_parameter(const Node& placeholder);

  py::object graph_;
  uint64_t version_;
  Namespace taken_;
  std::vector<Parameter> parameters_;
  std::vector<std::string> names_;
  std::vector<const Node*> last_readers_;
};

}  // namespace fxx
