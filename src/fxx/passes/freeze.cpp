#include "fxx/passes/freeze.h"

#include <c10/core/InferenceMode.h>

#include <set>
#include <unordered_set>

#include "fxx/interpreter/conditions.h"
#include "fxx/interpreter/input_check.h"
#include "fxx/interpreter/storage.h"
#include "fxx/ir/interrupts.h"
#include "fxx/ir/refusal.h"
#include "fxx/ir/regions.h"
#include "fxx/ir/words.h"
#include "fxx/ops/traits.h"
#include "fxx/passes/alternatives.h"
#include "fxx/passes/constants.h"
#include "fxx/passes/elimination.h"
#include "fxx/passes/functionalize.h"
#include "fxx/passes/grouped_heads.h"
#include "fxx/passes/layout_dependence.h"
#include "fxx/record/settings.h"
#include "fxx/shape/fake_tensor.h"

namespace fxx {
namespace {

constexpr Words kSeeMemoryOrGradients(
    "fxx.check_layout.default fxx.grad.default fxx.autograd_grad.default");

class NoDecompositions final : public DecompositionTable {
  Entry find(const Operator& /*op*/) override { return Entry::None; }
  std::optional<Stack> call(const Operator& /*op*/, const Stack& /*arguments*/) override {
    return std::nullopt;
  }
  void raise_if_fatal(const std::exception_ptr& error) override { raise_if_interrupt(error); }
};

/// The tensors of a program may have been replaced since it was exported.
void check_state(const Program& program, std::span<const at::Tensor> state) {
  const InputCheck check(program.dimensions, program.sensitivity.strides);
  for (size_t i = 0; i < state.size(); ++i) {
    const Program::Input& input = program.inputs[i];
    const InputCheck::Mismatch reason =
        check.mismatch(state[i], *input.placeholder->value.tensor());
    TORCH_CHECK_VALUE(!reason, "the program's '", input.path, "' ", reason.value_or(""));
  }
}

/// Whether only the values of its tensors matter to a graph: it writes to none, and looks neither
/// at their memory nor at their gradients.
bool is_functional(const Graph& graph) {
  EffectAnalysis effects;
  return !any_node(graph, [&](const Node& node) {
    const Operator* op = operator_of(node);
    if (op == nullptr) return node.is_call() && !builtin_of(node);
    return !effects.of(node).known || !written_arguments(node).empty() || changes_mode(node) ||
           changes_setting(*op) || has_trait(*op, Trait::SeesMemory) ||
           kSeeMemoryOrGradients.contains(op->path());
  });
}

bool writes_depend_on_sizes(const Program& program) {
  return !program.dimensions.empty() && writes_depend_on_layout(*program.graph);
}

/// This also removes the casts, copies and dropout that do nothing, and makes autocast explicit.
std::optional<Frozen> made_functional(Frozen frozen, Host& language) {
  NoDecompositions table;
  const auto take = [&](Retraced next) {
    frozen.program = std::move(next.program);
    std::ranges::copy(next.constants, std::back_inserter(frozen.state));
  };
  try {
    if (writes_depend_on_sizes(frozen.program))
      take(with_typical_example(frozen.program, language));
    take(make_functional(frozen.program, frozen.state, table, language));
  } catch (const Refusal&) {
    return std::nullopt;
  } catch (const c10::Error&) {  // Such as a check of the model's own that typical sizes fail.
    raise_if_interrupt(std::current_exception());
    return std::nullopt;
  }
  const Stack state(frozen.state.begin(), frozen.state.end());
  if (!is_functional(*frozen.program.graph) || find_shared_update(frozen.program, state))
    return std::nullopt;
  return frozen;
}

void remove_identities(Graph& graph) {
  for (Node& node : graph.nodes()) {
    if (has_trait(node, Trait::KeepsValues)) graph.replace_uses(node, node.args()[0]);
  }
}

void remove_dead_code(Graph& graph) {
  EffectAnalysis effects;
  eliminate_dead_code(graph,
                      [&](Node& node) { return !node.is_call() || !effects.of(node).is_pure(); });
}

void optimize(GraphWithConstants& program) {
  EffectAnalysis effects;
  remove_identities(program.graph);
  fold_constants(program);
  // Two calls of a user's operator may differ.
  eliminate_common_subexpressions(program.graph, effects,
                                  [](Node& node) { return operation_of(node).empty(); });
  remove_dead_code(program.graph);
  share_repeated_heads(program.graph, [](const Node& node) -> const Value& { return node.value; });
  for (const auto pass : {canonicalize, fold_batch_norms, merge_linears}) {
    pass(program);
    remove_dead_code(program.graph);
  }
}

/// All its state is among the constants of the result, so that `unite` finds what variants share.
Retraced optimized(const Frozen& source, std::span<const at::Tensor> known) {
  std::vector<Argument> copies;
  const std::shared_ptr<Graph> graph = copy_graph(*source.program.graph, copies);
  const auto copy_of = [&](const Program::Input& input) {
    return copies[input.placeholder->id()].node();
  };
  const std::vector<Program::Input>& inputs = source.program.inputs;
  GraphWithConstants program{.graph = *graph, .known = known};
  std::unordered_map<const Node*, size_t> positions;
  for (size_t i = 0; i < inputs.size(); ++i) {
    positions.emplace(copy_of(inputs[i]), i);
    const bool is_updated =
        std::ranges::count(source.program.updates, i, &Program::Update::input) > 0;
    if (i < source.state.size() && !is_updated)
      program.tensors.emplace(copy_of(inputs[i]), source.state[i]);
  }
  optimize(program);

  Frozen frozen{{.graph = graph,
                 .updates = source.program.updates,
                 .dimensions = source.program.dimensions,
                 .modules = source.program.modules,
                 .conditions = source.program.conditions,
                 .training = source.program.training}};
  std::vector<size_t> moved(inputs.size());
  std::unordered_set<std::string> paths;
  for (const Program::Input& input : inputs) paths.insert(input.path);
  for (Node& node : graph->nodes()) {
    if (node.opcode() != Opcode::Placeholder) continue;
    const at::Tensor constant = program.find(&node);
    if (constant.defined() && node.uses().empty()) {
      graph->erase(node);
    } else if (const auto old = positions.find(&node); old != positions.end()) {
      moved[old->second] = frozen.program.inputs.size();
      frozen.program.inputs.emplace_back(inputs[old->second]).placeholder = &node;
      if (old->second < source.state.size()) frozen.state.push_back(source.state[old->second]);
    } else {
      std::string path = node.name().str();
      while (!paths.insert(path).second) path += '_';
      frozen.program.inputs.push_back({InputKind::Constant, std::move(path), false, &node});
      frozen.state.push_back(constant);
    }
  }
  for (Program::Update& update : frozen.program.updates) update.input = moved[update.input];
  return {std::move(frozen.program), std::move(frozen.state)};
}

/// Whether a caller could pass the memory of an argument that is written to once more.
bool may_be_given_aliases(const Program& functional) {
  const auto is_argument = [](const Program::Input& input) {
    return input.kind == InputKind::User && input.placeholder->value.tensor() != nullptr;
  };
  return std::ranges::count_if(functional.inputs, is_argument) > 1 &&
         std::ranges::any_of(functional.updates, [&](const Program::Update& update) {
           return functional.inputs[update.input].kind == InputKind::User;
         });
}

/// Whether the functional form of a program holds only for some of the calls that it accepts.
bool is_special_case(const Program& program, const Program& functional) {
  const auto rejects_empty = [](const Node& node) {
    const std::string_view name = operation_of(node);
    return name.starts_with("_native_batch_norm_legit") && !name.ends_with("no_training");
  };
  return functional.sensitivity.strides != program.sensitivity.strides ||
         writes_depend_on_sizes(program) ||
         (!program.dimensions.empty() && any_node(*functional.graph, rejects_empty));
}

std::set<std::string_view> updated_state(const Program& functional) {
  std::set<std::string_view> paths;
  for (const auto& [input, in_place] : functional.updates) {
    if (input < functional.state_count()) paths.insert(functional.inputs[input].path);
  }
  return paths;
}

struct FastForm {
  Frozen frozen;
  bool holds_always = true;
  bool may_get_aliases = false;
};

/// Nothing unless each variant has one. `borrowed` gains the tensors that passes have come across.
std::optional<FastForm> find_fast_form(const Frozen& source, Host& language,
                                       std::vector<at::Tensor>& borrowed) {
  FastForm form;
  std::vector<Retraced> variants;
  std::vector<at::Tensor> known;
  for (size_t v = 0; v <= source.program.alternatives.size(); ++v) {
    const Program& program = variant_of(source.program, v);
    const std::optional<Frozen> functional = made_functional({program, source.state}, language);
    if (!functional) return std::nullopt;
    borrowed.insert(borrowed.end(), functional->state.begin() + std::ssize(source.state),
                    functional->state.end());
    const c10::NoGradGuard no_grad;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    auto& [fast, constants] = variants.emplace_back(optimized(*functional, known));
    // What one variant takes for a constant, no other may change.
    if (updated_state(fast) != updated_state(variants[0].program)) return std::nullopt;
    for (size_t i = 0; i < constants.size(); ++i) {
      if (std::ranges::count(fast.updates, i, &Program::Update::input) == 0)
        known.push_back(constants[i]);
    }
    // A call conforms the layouts of its inputs, so only what the model itself can tell matters.
    fast.sensitivity.strides =
        program.sensitivity.strides || draws_depend_on_layout(*program.graph) ||
        (functional->program.sensitivity.strides && writes_depend_on_layout(*program.graph));
    form.holds_always = form.holds_always && !is_special_case(program, fast);
    form.may_get_aliases = form.may_get_aliases || may_be_given_aliases(functional->program);
  }
  auto [program, state] = unite(std::move(variants));
  form.frozen = {std::move(program), std::move(state), /*is_optimized=*/true};
  return form;
}

}  // namespace

Frozen freeze(const Program& program, std::vector<at::Tensor> state, Host& language) {
  const c10::InferenceMode lasting_tensors(false);
  check_state(program, state);
  std::vector<at::Tensor> borrowed = held_elsewhere(state);
  Frozen frozen{program, std::move(state)};
  std::optional<FastForm> fast = find_fast_form(frozen, language, borrowed);
  const c10::NoGradGuard no_grad;
  // The two forms would share their state, which only an update in place keeps shared.
  const bool rebinds = any_variant(program, rebinds_state);
  if (fast && fast->holds_always && (rebinds || !fast->may_get_aliases)) {
    make_private(fast->frozen.state, borrowed);
    return std::move(fast->frozen);
  }
  if (!fast || rebinds) {
    make_private(frozen.state, borrowed);
    return frozen;
  }
  std::vector<at::Tensor>& both = frozen.state;
  const auto count = std::ssize(both);
  both.insert(both.end(), fast->frozen.state.begin(), fast->frozen.state.end());
  make_private(both, borrowed);
  fast->frozen.state.assign(both.begin() + count, both.end());
  both.resize(count);
  frozen.special_case = std::make_shared<const Frozen>(std::move(fast->frozen));
  return frozen;
}

}  // namespace fxx
