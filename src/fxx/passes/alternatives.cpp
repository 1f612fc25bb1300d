#include "fxx/passes/alternatives.h"

#include <set>

#include "fxx/interpreter/conditions.h"
#include "fxx/interpreter/size_formula.h"
#include "fxx/passes/numbering.h"
#include "fxx/shape/symbolic.h"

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

/// Its questions about sizes, and their answers.
std::vector<std::pair<SizeFormula, int64_t>> way_of(const Program& variant) {
  std::vector<std::pair<SizeFormula, int64_t>> way;
  for (const Condition& condition : variant.conditions) {
    if (condition.kind == Condition::Kind::Size)
      way.emplace_back(condition.subjects, condition.answer);
  }
  return way;
}

size_t count_dynamic_sizes(const Program& variant) {
  size_t count = 0;
  for (const Program::Input& input : variant.inputs)
    count += std::ranges::count_if(sizes_of(input), [](auto& size) { return expr_of(size); });
  return count;
}

/// What the checks of all variants leave of a symbol of the most `general`.
Range served_range(const Program& program, const Program& general, const Expr& symbol) {
  for (size_t i = general.state_count(); i < general.inputs.size(); ++i) {
    const Sizes sizes = sizes_of(general.inputs[i]);
    for (size_t d = 0; d < sizes.size(); ++d) {
      const Expr* size = original_expr_of(sizes[d]);
      const std::optional<Affine> form = size != nullptr ? Affine::of(*size) : std::nullopt;
      if (!form || form->symbol != &symbol) continue;
      Range all{Range::kInfinity, -Range::kInfinity};
      for (size_t v = 0; v <= program.alternatives.size(); ++v) {
        const Sizes own = sizes_of(variant_of(program, v).inputs[i]);
        if (d >= own.size()) continue;
        const auto fixed = static_cast<double>(typical(own[d]));
        const Range range = expr_of(own[d]) ? expr_of(own[d])->range : Range{fixed, fixed};
        all = {std::min(all.low, range.low), std::max(all.high, range.high)};
      }
      const auto root = [&](double end) {
        return (end - static_cast<double>(form->offset)) / static_cast<double>(form->scale);
      };
      return {root(all.low), root(all.high)};
    }
  }
  return symbol.range;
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
  std::vector<Program> chosen;
  std::set<decltype(way_of(program))> ways;
  for (size_t v = 0; v <= program.alternatives.size(); ++v) {
    const Program& variant = variant_of(program, v);
    if (suits(variant) && ways.insert(way_of(variant)).second) chosen.push_back(variant);
  }
  if (chosen.empty()) chosen.push_back(program);
  const auto on = std::ranges::find_if(chosen[0].conditions, is_on);
  TORCH_CHECK_VALUE(
      on == chosen[0].conditions.end(),
      "the model asked for grad mode, and the program holds only with gradients on\n  ", on->line,
      "\nExport it under torch.no_grad().");
  for (Program& variant : chosen) {
    variant.alternatives.clear();
    std::erase_if(variant.conditions, [](const Condition& condition) {
      return condition.kind == Condition::Kind::GradMode;
    });
  }
  Program first = std::move(chosen[0]);
  first.alternatives.assign(chosen.begin() + 1, chosen.end());
  return first;
}

const Program& most_general(const Program& program) {
  const auto best = std::ranges::max_element(program.alternatives, {}, count_dynamic_sizes);
  return best != program.alternatives.end() &&
                 count_dynamic_sizes(*best) > count_dynamic_sizes(program)
             ? *best
             : program;
}

std::vector<Program::Dimension> served_dimensions(const Program& program) {
  const Program& general = most_general(program);
  std::vector<Program::Dimension> dimensions = general.dimensions;
  if (way_of(program).empty()) return dimensions;
  for (Program::Dimension& dimension : dimensions) {
    const Range range = served_range(program, general, *original_expr_of(dimension.symbol));
    dimension.min = static_cast<int64_t>(range.low);
    dimension.max = range.is_finite() ? static_cast<int64_t>(range.high) : Program::Dimension().max;
  }
  return dimensions;
}

}  // namespace fxx
