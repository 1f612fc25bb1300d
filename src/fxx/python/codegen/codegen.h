// A graph as a Python function and as its source. Both are made from the same `Variables`.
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

/// `forward(self, ...)`, with line numbers for the source that starts at `first_line` of `file`.
/// It is assembled directly, and does what that source says. What it calls is added to `globals`,
/// under names that no source can spell.
py::object assemble_function(const Variables& variables, const py::dict& globals,
                             const py::str& file, int first_line);

/// In torch.fx's form. Whatever came from a user is quoted.
struct Source {
  std::vector<std::string> parameters;  ///< With annotations and defaults.
  /// Lines that give parameters their nodes' names, and then one for each call or attribute.
  std::vector<std::string> body;
  std::string result = "None";
  std::string return_annotation;
};

/// `globals` is a `fxx._names.Globals`, which spells functions, types and rare constants.
/// `describe` may be None, or give for each node a comment to precede it and an annotation.
Source write_source(const Variables& variables, const std::string& root, py::handle globals,
                    py::handle describe);

}  // namespace fxx
