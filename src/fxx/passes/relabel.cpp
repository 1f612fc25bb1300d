#include "fxx/passes/relabel.h"

#include <ATen/core/function_schema.h>

#include "fxx/ir/regions.h"

namespace fxx {
namespace {

using Edit = c10::function_ref<void(Graph&, Node&)>;
using Move = c10::function_ref<c10::Device(c10::Device)>;

std::shared_ptr<const Graph> edited_copy(const Graph& source, Edit edit, Arguments& copies) {
  const std::shared_ptr<Graph> graph = copy_graph(source, copies);
  for (Node& node : graph->nodes()) {
    Arguments inner;
    if (const auto* body = node.value.graph()) node.value = Value(edited_copy(**body, edit, inner));
    edit(*graph, node);
  }
  return graph;
}

Program edited_copy(const Program& source, Edit edit) {
  Arguments copies;
  const std::shared_ptr<const Graph> graph = edited_copy(*source.graph, edit, copies);
  Program program = source.moved_to(
      graph, [&](const Node& old) { return copies[old.id()]; },
      [&](const Node& old) { return copies[old.id()].node(); });
  for (const Program& alternative : source.alternatives)
    program.alternatives.push_back(edited_copy(alternative, edit));
  return program;
}

Value moved_value(const Value& value, Move move) {
  if (const TensorSpec* spec = value.tensor()) {
    TensorSpec moved = *spec;
    moved.device = move(spec->device);
    return Value(std::move(moved));
  }
  if (value.items() == nullptr) return value;
  std::vector<Value> items;
  for (const Value& item : *value.items()) items.push_back(moved_value(item, move));
  return Value(std::move(items));
}

}  // namespace

Program with_provenance(const Program& program, std::string_view pass) {
  return edited_copy(program, [&](Graph& /*graph*/, Node& node) {
    if (node.opcode() != Opcode::CallFunction) return;
    const Operator* op = operator_of(node);
    node.origin.from = std::make_shared<Provenance>(
        Provenance{node.origin.from, node.name().str(),
                   op != nullptr ? op->path() : qualified_name(node.target()), std::string(pass)});
  });
}

Program on_devices(const Program& program, Move move) {
  return edited_copy(program, [&](Graph& graph, Node& node) {
    const auto relocate = [&](Argument& argument) {
      const c10::IValue* value = argument.constant();
      if (value != nullptr && value->isDevice()) argument = c10::IValue(move(value->toDevice()));
    };
    Arguments args = node.args();
    Keywords kwargs = node.kwargs();
    std::ranges::for_each(args, relocate);
    std::ranges::for_each(kwargs, relocate, &Keyword::value);
    // A factory that names no device makes its tensor on the CPU.
    const Operator* op = operator_of(node);
    const auto position =
        op != nullptr ? op->schema().argumentIndexWithName("device") : std::nullopt;
    if (position && op->schema().arguments()[*position].kwarg_only() &&
        node.value.tensor() != nullptr) {
      std::erase_if(kwargs, [](const Keyword& keyword) { return keyword.name == "device"; });
      kwargs.push_back({"device", c10::IValue(move(node.value.tensor()->device))});
    }
    graph.set_arguments(node, std::move(args), std::move(kwargs));
    node.value = moved_value(node.value, move);
  });
}

}  // namespace fxx
