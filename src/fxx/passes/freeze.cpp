#include "fxx/passes/freeze.h"

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include <unordered_set>

#include "fxx/ir/interrupts.h"
#include "fxx/ir/refusal.h"
#include "fxx/ir/subgraphs.h"
#include "fxx/ir/words.h"
#include "fxx/passes/common_subexpressions.h"
#include "fxx/passes/constants.h"
#include "fxx/passes/dead_code.h"
#include "fxx/passes/functionalize.h"
#include "fxx/runtime/input_check.h"
#include "fxx/runtime/pages.h"
#include "fxx/shape/fake_tensor.h"

namespace fxx {
namespace {

constexpr Words kSeeMemory(
    "as_strided as_strided_scatter as_strided_copy sym_stride sym_storage_offset is_set_to");
constexpr Words kSeeMemoryOrGradients(
    "fxx.check_layout.default fxx.grad.default fxx.autograd_grad.default");
constexpr Words kIdentities("alias detach lift_fresh_copy");

class NoDecompositions final : public DecompositionTable {
  Entry find(const Operator& /*op*/) override { return Entry::None; }
  std::optional<Stack> call(const Operator& /*op*/, const Stack& /*arguments*/) override {
    return std::nullopt;
  }
  void raise_if_fatal(const std::exception_ptr& error) override { raise_if_interrupt(error); }
};

/// The tensors of a program may have been replaced since it was exported.
void check_state(const FlatProgram& program, std::span<const at::Tensor> state) {
  const InputCheck check(program.dimensions, program.sensitivity.strides);
  for (size_t i = 0; i < state.size(); ++i) {
    const FlatProgram::Input& input = program.inputs[i];
    const InputCheck::Mismatch reason =
        check.mismatch(state[i], *input.placeholder->value.tensor());
    TORCH_CHECK_VALUE(!reason, "the program's '", input.path, "' ", reason.value_or(""));
  }
}

/// This also removes the casts, copies and dropout that do nothing, and makes autocast explicit.
std::optional<Frozen> made_functional(Frozen frozen, Host& language) {
  NoDecompositions table;
  try {
    Retraced functional = make_functional(frozen.program, table, language);
    frozen.program = std::move(functional.program);
    std::ranges::copy(functional.constants, std::back_inserter(frozen.state));
  } catch (const Refusal&) {
    return std::nullopt;
  }
  const Stack state(frozen.state.begin(), frozen.state.end());
  if (!is_functional(*frozen.program.graph) || find_shared_update(frozen.program, state))
    return std::nullopt;
  return frozen;
}

void remove_identities(Graph& graph) {
  for (Node& node : graph.nodes()) {
    if (operator_of(node) != nullptr && kIdentities.contains(operation_of(node)))
      graph.replace_uses(node, node.args()[0]);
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
  for (const auto pass : {canonicalize, fold_batch_norms, merge_linears}) {
    pass(program);
    remove_dead_code(program.graph);
  }
}

Frozen optimized(const Frozen& source) {
  std::vector<Argument> copies;
  const std::shared_ptr<Graph> graph = copy_graph(*source.program.graph, copies);
  const auto copy_of = [&](const FlatProgram::Input& input) {
    return copies[input.placeholder->id()].node();
  };
  const std::vector<FlatProgram::Input>& inputs = source.program.inputs;
  GraphWithConstants program{*graph};
  std::unordered_map<const Node*, size_t> positions;
  for (size_t i = 0; i < inputs.size(); ++i) {
    positions.emplace(copy_of(inputs[i]), i);
    const bool is_updated =
        std::ranges::count(source.program.updates, i, &FlatProgram::Update::input) > 0;
    if (i < source.state.size() && !is_updated)
      program.tensors.emplace(copy_of(inputs[i]), source.state[i]);
  }
  optimize(program);

  Frozen frozen{{.graph = graph,
                 .updates = source.program.updates,
                 .dimensions = source.program.dimensions,
                 .modules = source.program.modules,
                 .training = source.program.training}};
  std::vector<size_t> moved(inputs.size());
  std::unordered_set<std::string> paths;
  for (const FlatProgram::Input& input : inputs) paths.insert(input.path);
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
  for (FlatProgram::Update& update : frozen.program.updates) update.input = moved[update.input];
  return frozen;
}

/// Copies what shares memory with the `originals`. Tensors that share it among them still do.
void make_private(std::vector<at::Tensor>& state, std::span<const at::Tensor> originals) {
  std::unordered_map<const c10::StorageImpl*, c10::Storage> copies;
  for (const at::Tensor& original : originals) {
    if (original.has_storage()) copies[original.storage().unsafeGetStorageImpl()];
  }
  for (at::Tensor& tensor : state) {
    tensor = is_plain(tensor) ? tensor.detach().resolve_conj().resolve_neg() : tensor.clone();
    if (!is_plain(tensor)) continue;
    const auto found = copies.find(tensor.storage().unsafeGetStorageImpl());
    if (found == copies.end()) continue;
    c10::Storage& copy = found->second;
    const at::TensorOptions options = tensor.options();
    if (!copy) {
      const at::Tensor bytes = at::empty({0}, options.dtype(at::kByte)).set_(tensor.storage());
      copy = empty_on_pages(bytes.sizes(), bytes.options()).copy_(bytes).storage();
    }
    tensor = at::empty({0}, options)
                 .set_(copy, tensor.storage_offset(), tensor.sizes(), tensor.strides());
  }
}

}  // namespace

bool is_functional(const Graph& graph) {
  EffectAnalysis effects;
  return !any_node(graph, [&](const Node& node) {
    const Operator* op = operator_of(node);
    if (op == nullptr) return node.is_call() && !builtin_of(node);
    return !effects.of(node).known || effects.of(node).writes || changes_mode(node) ||
           kSeeMemory.contains(operation_of(node)) || kSeeMemoryOrGradients.contains(op->path());
  });
}

Frozen freeze(const FlatProgram& program, std::span<const at::Tensor> state, Host& language) {
  const c10::InferenceMode lasting_tensors(false);
  Frozen frozen{program, {state.begin(), state.end()}};
  check_state(program, state);
  const std::optional<Frozen> functional = made_functional(frozen, language);
  const c10::NoGradGuard no_grad;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (functional) {
    frozen = optimized(*functional);
    // A call conforms the layouts of its inputs, so only what the model itself looked at matters.
    frozen.program.sensitivity.strides = program.sensitivity.strides;
  }
  make_private(frozen.state, functional ? functional->state : state);
  return frozen;
}

}  // namespace fxx
