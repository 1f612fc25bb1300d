#include "fxx/ir/graph.h"

#include <gtest/gtest.h>

#include "fxx/ir/print.h"

namespace fxx {
namespace {

const Operator* add() { return &Operator::named("aten::add.Tensor"); }

TEST(Names, AreUniqueIdentifiersThatShadowNothing) {
  Namespace names;
  const auto claim = [&](const char* text) { return names.claim(Name::parse(text)).str(); };
  EXPECT_EQ(claim("add"), "add");
  EXPECT_EQ(claim("add_2"), "add_2");
  EXPECT_EQ(claim("add"), "add_3");
  EXPECT_EQ(claim("add_0"), "add_0");
  EXPECT_EQ(claim("relu_"), "relu_");
  EXPECT_EQ(claim("relu_"), "relu__1");
  EXPECT_EQ(claim("sum"), "sum_1");
  EXPECT_EQ(claim("0.weight"), "_0_weight");
  EXPECT_EQ(claim("x_99999999999999"), "x_99999999999999");
  EXPECT_EQ(names.claim_parameter(Name::parse("input")).str(), "input");
  EXPECT_EQ(names.claim_parameter(Name::parse("class")).str(), "class_1");
}

TEST(Graph, CountsEachUserOnce) {
  Graph graph;
  Node* x = graph.placeholder("x");
  Node* twice = graph.call(add(), {x, x});
  Node* thrice = graph.call(add(), {twice, x});
  EXPECT_EQ(twice->inputs().size(), 1);
  EXPECT_EQ(x->user_count(), 2);
  EXPECT_EQ((*x->uses().begin()).user, twice);
  EXPECT_TRUE(thrice->uses().empty());
}

TEST(Graph, PrintsAsTorchFxDoes) {
  Graph graph;
  Node* x = graph.placeholder("x");
  Node* w = graph.placeholder("w", nullptr);
  graph.output({graph.call(add(), {x, w}, {{"alpha", c10::IValue(2.0)}})});
  graph.verify();
  EXPECT_EQ(format_graph(graph),
            "graph():\n"
            "    %w : [num_users=1] = placeholder[target=w]\n"
            "    %x : [num_users=1] = placeholder[target=x]\n"
            "    %add : [num_users=1] = call_function[target=torch.ops.aten.add.Tensor]"
            "(args = (%x, %w), kwargs = {alpha: 2.0})\n"
            "    return (add,)");
}

std::string names_of(const Graph& graph) {
  std::string names;
  for (const Node& node : graph.nodes()) names += node.name().str() + ' ';
  return names;
}

TEST(Graph, EditsKeepUsesAndOrder) {
  Graph graph;
  Node* x = graph.placeholder("x");
  Node* y = graph.placeholder("y");
  Node* first = graph.call(add(), {x, y});
  Node* second = graph.call(add(), {first, Sequence{Sequence::Kind::List, {x}}});
  graph.replace_uses(*x, y);
  EXPECT_TRUE(x->uses().empty());
  EXPECT_EQ(y->user_count(), 2);
  graph.move_before(*second, *first);
  EXPECT_LT(graph.position(*second), graph.position(*first));
  EXPECT_THROW(graph.verify(), c10::Error);
  graph.erase(*second);
  EXPECT_EQ(second->next(), first);
  EXPECT_EQ(names_of(graph), "x y add ");
  graph.verify();
}

TEST(Graph, RefusedEditsChangeNothing) {
  Graph graph;
  Graph other;
  Node* foreign = other.placeholder("y");
  Node* x = graph.placeholder("x");
  Node* sum = graph.call(add(), {x, x});
  Node* gone = graph.call(add(), {x, x});
  graph.erase(*gone);
  const uint64_t version = graph.version();
  EXPECT_THROW(graph.call(add(), {x, foreign}), c10::Error);
  EXPECT_THROW(graph.set_arguments(*sum, {gone}, {}), c10::Error);
  EXPECT_THROW(graph.move_before(*sum, *foreign), c10::Error);
  EXPECT_THROW(graph.erase(*x), c10::Error);
  EXPECT_THROW(graph.erase(*graph.root()), c10::Error);
  EXPECT_EQ(graph.version(), version);
  EXPECT_EQ(names_of(graph), "x add ");
}

}  // namespace
}  // namespace fxx
