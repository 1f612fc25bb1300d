#include <algorithm>

#include "fxx/python/codegen/codegen.h"

namespace fxx {

Variables::Variables(py::handle graph)
    : graph_(borrow(graph)), version_(GraphObject::of(graph).graph.version()) {
  const Graph& ir = GraphObject::of(graph).graph;
  names_.resize(ir.id_limit());
  last_readers_ = last_readers(ir);
  for (const Node& node : ir.nodes()) {
    if (node.opcode() == Opcode::Placeholder) add_parameter(node);
  }
  std::ranges::sort(parameters_, {},
                    [&](const Parameter& p) { return std::pair(p.kind, ir.position(*p.node)); });
  for (const Node& node : ir.nodes()) {
    if (node.opcode() != Opcode::CallFunction) node.path();
    TORCH_CHECK_VALUE(!node.args().empty() ||
                          (node.opcode() != Opcode::CallMethod && node.opcode() != Opcode::Output),
                      "Node ", node.name().str(), " is a ", to_string(node.opcode()),
                      ", so it needs an argument");
    if (names_[node.id()].empty() && node.opcode() != Opcode::Output)
      names_[node.id()] = taken_.claim(node.name()).str();
  }
}

void Variables::add_parameter(const Node& placeholder) {
  static const py::handle keyword_only = interned("keyword_only");
  using Kind = Parameter::Kind;
  const std::string& target = placeholder.path();
  const size_t stars = std::min(target.find_first_not_of('*'), target.size());
  const auto has = [this](const auto& test) { return std::ranges::any_of(parameters_, test); };

  Kind kind = stars == 0 ? Kind::Positional : stars == 1 ? Kind::Rest : Kind::Options;
  TORCH_CHECK_VALUE(stars == 0 || !has([&](const Parameter& p) { return p.kind == kind; }),
                    "the graph has two inputs like ", target);
  if (kind == Kind::Positional && !parameters_.empty()) {
    const Parameter& previous = parameters_.back();
    // Python allows no positional parameter without a default after one that has it.
    if (previous.kind != Kind::Positional ||
        (placeholder.args().empty() && !previous.node->args().empty()))
      kind = Kind::KeywordOnly;
  }
  if (kind == Kind::Positional && graph().meta_entry(placeholder, keyword_only))
    kind = Kind::KeywordOnly;

  const Name name = taken_.claim_parameter(Name::parse(std::string_view(target).substr(stars)));
  parameters_.push_back({&placeholder, kind, name.str()});
  if (name == placeholder.name()) names_[placeholder.id()] = name.str();
}

GraphObject& Variables::graph() const {
  GraphObject& graph = GraphObject::of(graph_);
  TORCH_CHECK(graph.graph.version() == version_,
              "the graph was edited while its code was being generated");
  return graph;
}

}  // namespace fxx
