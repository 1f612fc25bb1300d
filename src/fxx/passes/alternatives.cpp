#include "fxx/passes/alternatives.h"

#include "fxx/passes/numbering.h"

namespace fxx {
namespace {

using Inputs = std::vector<Program::Input>;

size_t first_constant(const Retraced& variant) {
  return variant.program.state_count() - variant.constants.size();
}

/// `program` with `inputs`, among which its own stand at `positions`.
Program with_inputs(const Program& program, Inputs inputs, const std::vector<size_t>& positions) {
  const auto graph = std::make_shared<Graph>();
  std::vector<Node*> placeholders;
  for (Program::Input& input : inputs) {
    Node* placeholder =
        placeholders.emplace_back(graph->placeholder(input.placeholder->name().str()));
    placeholder->value = std::exchange(input.placeholder, placeholder)->value;
  }
  std::vector<Node*> copies(program.graph->id_limit(), graph->root());
  for (size_t i = 0; i < positions.size(); ++i) {
    const Node& old = *program.inputs[i].placeholder;
    copies[old.id()] = placeholders[positions[i]];
    copies[old.id()]->value = old.value;
  }
  const auto copy_of = [&](const Node& node) { return copies[node.id()]; };
  for (const Node& node : program.graph->nodes()) {
    if (node.opcode() != Opcode::Placeholder)
      copies[node.id()] = graph->copy(node, [&](Node* input) { return copy_of(*input); });
  }
  Program moved = program.moved_to(graph, copy_of, copy_of);
  moved.inputs = std::move(inputs);
  for (Program::Update& update : moved.updates) update.input = positions[update.input];
  return moved;
}

}  // namespace

Retraced unite(std::vector<Retraced> variants) {
  if (variants.size() == 1) return std::move(variants[0]);
  const Program& main = variants[0].program;
  const size_t shared = first_constant(variants[0]);
  Inputs inputs(main.inputs.begin(), main.inputs.begin() + static_cast<ptrdiff_t>(shared));
  std::vector<at::Tensor> constants;
  const auto position_of = [&](Program::Input input, const at::Tensor& tensor, bool is_main) {
    for (size_t i = 0; i < constants.size() && !is_main; ++i) {
      const at::Tensor& known = constants[i];
      const bool are_literals =
          is_literal(*input.placeholder) && is_literal(*inputs[shared + i].placeholder);
      if (known.is_same(tensor) || (are_literals && known.options().type_equal(tensor.options()) &&
                                    !known.is_meta() && known.equal(tensor)))
        return shared + i;
    }
    while (std::ranges::count(inputs, input.path, &Program::Input::path) > 0) input.path += '_';
    inputs.push_back(std::move(input));
    constants.push_back(tensor);
    return inputs.size() - 1;
  };
  std::vector<std::vector<size_t>> positions(variants.size());
  for (size_t v = 0; v < variants.size(); ++v) {
    const auto& [program, own] = variants[v];
    for (size_t i = 0; i < program.state_count(); ++i)
      positions[v].push_back(i < shared ? i
                                        : position_of(program.inputs[i], own[i - shared], v == 0));
  }
  for (const Program::Input& input : std::span(main.inputs).subspan(main.state_count())) {
    for (std::vector<size_t>& own : positions) own.push_back(inputs.size());
    inputs.push_back(input);
  }

  Program united =
      inputs.size() == main.inputs.size() ? main : with_inputs(main, inputs, positions[0]);
  for (size_t v = 1; v < variants.size(); ++v) {
    // Only the first can be unflattened.
    variants[v].program.calls.clear();
    variants[v].program.assignments.clear();
    united.alternatives.push_back(with_inputs(variants[v].program, united.inputs, positions[v]));
  }
  return {std::move(united), std::move(constants)};
}

Program for_inference(const Program& program, std::span<const at::Tensor> state) {
  const auto is_on = [](const Condition& condition) {
    return condition.kind == Condition::Kind::GradMode && condition.answer != 0;
  };
  const auto suits = [&](const Program& variant) {
    for (const Condition& condition : variant.conditions) {
      for (size_t i = 0; i < state.size() && condition.kind == Condition::Kind::RequiresGrad; ++i) {
        const Node& input = *variant.inputs[i].placeholder;
        if (input.value.tensor()->requires_grad != state[i].requires_grad() &&
            std::ranges::count(condition.subjects, input.name().str()) > 0)
          return false;
      }
    }
    return std::ranges::none_of(variant.conditions, is_on);
  };
  const auto other = std::ranges::find_if(program.alternatives, suits);
  Program chosen = suits(program) || other == program.alternatives.end() ? program : *other;
  const auto on = std::ranges::find_if(chosen.conditions, is_on);
  TORCH_CHECK_VALUE(
      on == chosen.conditions.end(),
      "the model asked for grad mode, and the program holds only with gradients on\n  ", on->line,
      "\nExport it under torch.no_grad().");
  chosen.alternatives.clear();
  std::erase_if(chosen.conditions, [](const Condition& condition) {
    return condition.kind == Condition::Kind::GradMode;
  });
  return chosen;
}

}  // namespace fxx
