#include "fxx/ir/regions.h"

#include <c10/util/flat_hash_map.h>

#include <ranges>

namespace fxx {

Region Region::between(const Node& before, const Node& after) {
  Region region;
  for (Node* node = before.next(); node != &after; node = node->next())
    region.nodes.push_back(node);
  return region;
}

std::vector<Node*> Region::inputs() const {
  std::vector<Node*> found;
  collect_inputs({}, found);
  return found;
}

std::vector<Node*> Region::outputs() const {
  const ska::flat_hash_set<const Node*> members(nodes.begin(), nodes.end());
  std::vector<Node*> found;
  for (Node* node : nodes) {
    bool escapes = false;
    for (const Use& use : node->uses()) escapes = escapes || members.count(use.user) == 0;
    if (escapes) found.push_back(node);
  }
  return found;
}

void Region::collect_inputs(const Arguments& results, std::vector<Node*>& inputs) const {
  ska::flat_hash_set<const Node*> known(nodes.begin(), nodes.end());
  known.insert(inputs.begin(), inputs.end());
  const auto read = [&](Node* input) {
    if (known.insert(input).second) inputs.push_back(input);
  };
  for (const Node* node : nodes) {
    for (const Use& use : node->inputs()) read(use.value);
  }
  for (const Argument& result : results) result.for_each_node(read);
}

std::shared_ptr<Graph> Region::extract(const std::vector<Node*>& inputs, Arguments results) const {
  auto body = std::make_shared<Graph>();
  ska::flat_hash_map<const Node*, Node*> copies;
  const auto copy_of = [&](Node* node) -> Argument { return copies.at(node); };
  for (const Node* input : inputs) {
    Node* placeholder = copies[input] = body->placeholder(input->name().str());
    placeholder->value = input->value;
  }
  for (const Node* node : nodes) {
    if (copies.count(node) == 0) copies.emplace(node, body->copy(*node, copy_of));
  }
  for (Argument& result : results) result.substitute(copy_of);
  body->output(std::move(results));
  return body;
}

void Region::erase(Graph& graph) const {
  for (Node* node : std::views::reverse(nodes)) graph.erase(*node);
}

Node* add_subgraph(Graph& graph, std::string_view stem, std::shared_ptr<const Graph> body) {
  Node* node = graph.create(Opcode::GetAttr, {Stem(stem), 0}, Text(stem));
  graph.retarget(*node, Opcode::GetAttr, Text(node->name().str()));
  node->value = Value(std::move(body));
  return node;
}

bool is_loop_condition(const Node& node) {
  const Node* user = node.uses().empty() ? nullptr : (*node.uses().begin()).user;
  return user != nullptr && builtin_of(*user) == Builtin::WhileLoop &&
         user->args().front().node() == &node;
}

std::shared_ptr<Graph> copy_graph(const Graph& graph, std::vector<Argument>& copies) {
  auto copy = std::make_shared<Graph>();
  copies.assign(graph.id_limit(), {});
  for (const Node& node : graph.nodes()) {
    if (node.opcode() == Opcode::Placeholder) {
      copies[node.id()] = copy->placeholder(node.name().str());
      copy->last()->value = node.value;
    } else {
      copies[node.id()] = copy->copy(node, [&](Node* input) { return copies[input->id()]; });
    }
  }
  return copy;
}

}  // namespace fxx
