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
  EXPECT_EQ(claim("add"), "add_1");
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
  EXPECT_EQ(python_code(graph, Detail::CodeOnly),
            "def forward(self, w, x):\n"
            "    add = torch.ops.aten.add.Tensor(x, w, alpha = 2.0);  x = w = None\n"
            "    return (add,)\n");
}

TEST(Graph, VerifyFindsFaults) {
  const auto fault_of = [](const auto& build) -> std::string {
    Graph graph;
    build(graph, graph.placeholder("x"));
    graph.output({});
    try {
      graph.verify();
    } catch (const c10::Error& error) {
      return error.msg();
    }
    return {};
  };
  const auto expect_fault = [&](const char* text, const auto& build) {
    EXPECT_NE(fault_of(build).find(text), std::string::npos) << text;
  };
  Graph other;
  Node* foreign = other.placeholder("y");
  expect_fault("lacks the argument 'other'", [](Graph& g, Node* x) { g.call(add(), {x}); });
  expect_fault("too many", [](Graph& g, Node* x) { g.call(add(), {x, x, x, x}); });
  expect_fault("keyword", [](Graph& g, Node* x) { g.call(add(), {x, x}, {{"beta", x}}); });
  expect_fault("does not define", [&](Graph& g, Node* x) { g.call(add(), {x, foreign}); });
  expect_fault("not last", [](Graph& g, Node* x) { g.output({x}); });
}

}  // namespace
}  // namespace fxx
