#include "fxx/archive/aliases.h"

#include <ATen/MemoryOverlap.h>

#include <algorithm>

#include "fxx/ir/refusal.h"
#include "fxx/ir/regions.h"
#include "fxx/ir/words.h"
#include "fxx/passes/effects.h"

namespace fxx::archive {
namespace {

bool addresses_storage(const Node& node) {
  constexpr Words kAddressing(
      "as_strided as_strided_ as_strided_copy as_strided_scatter set_ resize_ resize_as_ "
      "_reshape_alias sym_storage_offset");
  const Operator* op = operator_of(node);
  if (op != nullptr && op->path() == "fxx.check_layout.default") {
    const c10::IValue* offset = node.args().size() > 2 ? node.args()[2].constant() : nullptr;
    return node.args().size() > 2 && (offset == nullptr || !offset->isNone());
  }
  if (op != nullptr) return kAddressing.contains(operation_of(node));
  return std::ranges::any_of(node.inputs(), [](const Use& use) {
    const auto* body = use.value->value.graph();
    return body != nullptr && any_node(**body, addresses_storage);
  });
}

bool overlaps_another(std::span<const at::Tensor> tensors, size_t index) {
  return std::ranges::any_of(tensors, [&](const at::Tensor& other) {
    return &other != &tensors[index] && other.is_alias_of(tensors[index]) &&
           at::get_overlap_status(other, tensors[index]) != at::MemOverlapStatus::No;
  });
}

NodeSet aliases_of(std::vector<const Node*> seeds) {
  NodeSet aliases;
  EffectAnalysis().any_alias(std::move(seeds), [&](const Node& node) {
    if (node.value.tensor() != nullptr) aliases.insert(&node);
    return false;
  });
  return aliases;
}

}  // namespace

NodeSet addressed_inputs(const Graph& graph) {
  std::vector<const Node*> seeds;
  for (const Node& node : graph.nodes()) {
    if (!addresses_storage(node)) continue;
    for (const Use& use : node.inputs()) seeds.push_back(use.value);
  }
  return aliases_of(std::move(seeds));
}

bool depends_on_strides(const Program& program) {
  return program.sensitivity.strides || any_node(*program.graph, [](const Node& node) {
           const Operator* op = operator_of(node);
           return op != nullptr &&
                  (op->path().starts_with("fxx.check_") || addresses_storage(node));
         });
}

NodeSet overwritten_results(const Program& program) {
  std::vector<const Node*> rebound;
  for (const auto& [input, in_place] : program.updates) {
    if (!in_place) rebound.push_back(program.inputs[input].placeholder);
  }
  return aliases_of(std::move(rebound));
}

void require_copies_suffice(const Program& program, std::span<const at::Tensor> state) {
  std::vector<const Node*> next(program.state_count());  // Each tensor of the state, after a call.
  for (size_t i = 0; i < next.size(); ++i) next[i] = program.inputs[i].placeholder;
  std::vector<bool> written = EffectAnalysis().written_nodes(*program.graph, false);
  std::vector<size_t> rebound;
  for (size_t i = 0; i < program.updates.size(); ++i) {
    const auto [input, in_place] = program.updates[i];
    if (in_place) {
      written[program.inputs[input].placeholder->id()] = true;
    } else {
      next[input] = results_of(*program.graph)[i].node();
      rebound.push_back(input);
    }
  }
  const auto is_written = [&](size_t i) -> bool {
    return written[program.inputs[i].placeholder->id()];
  };
  for (const size_t i : rebound) {
    const std::string name = "'" + program.inputs[i].path + "'";
    const TensorSpec& before = *program.inputs[i].placeholder->value.tensor();
    const TensorSpec& after = *next[i]->value.tensor();
    if (before.dtype != after.dtype || before.sizes.size() != after.sizes.size())
      refuse(Reason::UnlikeResults, "for PyTorch, " + name + " and what the model assigns to it");
    if (overlaps_another(state, i)) refuse(Reason::SharedState, name);
    const NodeSet aliases = aliases_of({next[i]});
    for (size_t other = 0; other < next.size(); ++other) {
      if (other != i && aliases.count(next[other]) > 0 && (is_written(i) || is_written(other)))
        refuse(Reason::SharedState, name);
    }
  }
}

}  // namespace fxx::archive
