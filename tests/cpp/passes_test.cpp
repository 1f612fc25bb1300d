#include <gtest/gtest.h>

#include "fxx/passes/elimination.h"
#include "fxx/passes/rewrite.h"

namespace fxx {
namespace {

Node* aten(Graph& graph, const std::string& name, Arguments args) {
  return graph.call(&Operator::named("aten::" + name), std::move(args));
}

Node* method(Graph& graph, const char* name, Arguments args) {
  return graph.create(Opcode::CallMethod, Name::after(name), Text(name), std::move(args));
}

std::string calls_of(const Graph& graph) {
  std::string calls;
  for (const Node& node : graph.nodes()) {
    if (node.is_call()) calls.append(operation_of(node)) += ' ';
  }
  return calls;
}

TEST(DeadCode, KeepsWritesAndDraws) {
  Graph graph;
  Node* x = graph.placeholder("x");
  aten(graph, "cos", {aten(graph, "sin", {x})});
  method(graph, "relu_", {x});
  aten(graph, "rand_like", {x});
  graph.output({x});
  EffectAnalysis effects;
  EXPECT_TRUE(eliminate_dead_code(
      graph, [&](Node& node) { return !node.is_call() || effects.of(node).must_run(); }));
  EXPECT_EQ(calls_of(graph), "relu_ rand_like ");
}

TEST(CommonSubexpressions, StayApartIfAViewOfOneIsWrittenTo) {
  Graph graph;
  Node* x = graph.placeholder("x");
  Node* a = aten(graph, "sin", {x});
  Node* b = aten(graph, "sin", {x});
  Node* c = aten(graph, "cos", {x});
  Node* d = aten(graph, "cos", {x});
  method(graph, "zero_", {method(graph, "t", {a})});
  graph.output({a, b, c, d});
  EffectAnalysis effects;
  eliminate_common_subexpressions(graph, effects, [](Node&) { return false; });
  EXPECT_EQ(calls_of(graph), "sin sin cos t zero_ ");
}

TEST(Rewriter, MatchesAnySpellingAndRunsBeforeAWriteToItsInput) {
  Graph graph;
  Node* x = graph.placeholder("x");
  Node* sine = method(graph, "sin", {x});
  method(graph, "zero_", {x});
  graph.output({sine});
  Graph pattern;
  pattern.output({aten(pattern, "sin", {pattern.placeholder("a")})});
  Graph replacement;
  replacement.output({aten(replacement, "cos", {replacement.placeholder("a")})});

  EXPECT_TRUE(find_matches(graph, pattern, {}).empty());
  std::vector<Match> matches = find_matches(graph, pattern, {.any_spelling = true});
  ASSERT_EQ(matches.size(), 1);
  EffectAnalysis effects;
  Rewriter(graph, pattern, effects)
      .replace(matches[0], replacement,
               [&](const Node& node, Graph::NodeMap map) { return graph.copy(node, map); });
  graph.verify();
  EXPECT_EQ(calls_of(graph), "cos zero_ ");
}

}  // namespace
}  // namespace fxx
