#include "fxx/record/program.h"

#include <algorithm>

namespace fxx {

Program Program::of(std::shared_ptr<const Graph> graph) {
  Program program{std::move(graph)};
  for (const Node& node : program.graph->nodes()) {
    if (node.opcode() == Opcode::Placeholder)
      program.inputs.push_back({InputKind::User, node.name().str(), false, &node});
  }
  return program;
}

size_t Program::state_count() const {
  return std::ranges::find(inputs, InputKind::User, &Input::kind) - inputs.begin();
}

Program Program::moved_to(std::shared_ptr<const Graph> other,
                          c10::function_ref<Argument(const Node&)> value,
                          c10::function_ref<const Node*(const Node&)> position) const {
  Program moved = *this;
  moved.graph = std::move(other);
  moved.measured.clear();
  moved.sized_by_data.clear();
  moved.alternatives.clear();
  for (Input& input : moved.inputs) {
    const Node* placeholder = value(*input.placeholder).node();
    TORCH_CHECK(placeholder != nullptr && placeholder->opcode() == Opcode::Placeholder,
                "the graph has lost its input '", input.placeholder->name().str(), "'");
    input.placeholder = placeholder;
  }
  for (SubmoduleCall& call : moved.calls) {
    if (call.after != nullptr) call.after = position(*call.after);
    for (Arguments* values : {&call.inputs, &call.outputs}) {
      for (Argument& leaf : *values) leaf.substitute([&](Node* node) { return value(*node); });
      if (!call.preserved) std::erase_if(*values, [](auto& leaf) { return !leaf.node(); });
    }
  }
  for (Assignment& assignment : moved.assignments) {
    assignment.value = value(*assignment.value).node();
    assignment.after = position(*assignment.after);
  }
  // Without one of them, the others would give the state a wrong history.
  if (std::ranges::any_of(moved.assignments, [](auto& a) { return !a.value || !a.after; }))
    moved.assignments.clear();
  return moved;
}

}  // namespace fxx
