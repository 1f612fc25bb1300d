#include "fxx/runtime/journal.h"

#include "fxx/passes/effects.h"

namespace fxx {
namespace {

thread_local Undo* open_undo = nullptr;

/// For a call that writes to `self[indices]`, those. A dimension that it takes whole has null.
std::optional<std::vector<Node*>> indices_of(const Node& node) {
  const Operator* op = operator_of(node);
  const std::string_view path = op != nullptr ? op->path() : std::string_view();
  std::vector<Node*> indices;
  if (path == "aten.index_put_.default" && node.args()[1].sequence() != nullptr) {
    for (const Argument& index : node.args()[1].sequence()->items) indices.push_back(index.node());
    return indices;
  }
  const c10::IValue* dim = path == "aten.index_copy_.default" ? node.args()[1].constant() : nullptr;
  if (dim == nullptr || dim->toInt() < 0) return std::nullopt;
  indices.resize(dim->toInt());
  indices.push_back(node.args()[2].node());
  return indices;
}

/// The calls that write to `input` by indices. None if any other call may write to it.
std::vector<const Node*> indexed_writes(const Node& input, EffectAnalysis& effects) {
  std::vector<const Node*> writes;
  std::vector<const Node*> aliases = {&input};
  for (size_t next = 0; next < aliases.size(); ++next) {
    for (const Use& use : aliases[next]->uses()) {
      if (!use.user->is_call()) continue;
      const Effects effect = effects.of(*use.user);
      if (effect.writes && std::ranges::count(written_by(*use.user), use.value) == 0) continue;
      if (!effect.known || (effect.writes && !indices_of(*use.user))) return {};
      if (effect.writes) writes.push_back(use.user);
      if (effect.result == Effects::Result::Alias && std::ranges::count(aliases, use.user) == 0)
        aliases.push_back(use.user);
    }
  }
  return writes;
}

}  // namespace

Journal::Journal(const Program& program)
    : covered_(program.inputs.size()), is_logged_(program.graph->id_limit()) {
  bool has_any = false;
  for (const Node& node : program.graph->nodes()) has_any = has_any || indices_of(node);
  if (!has_any || !program.overridden.empty()) return;
  EffectAnalysis effects;
  for (size_t i = 0; i < covered_.size(); ++i) {
    const std::vector<const Node*> writes = indexed_writes(*program.inputs[i].placeholder, effects);
    covered_[i] = !writes.empty();
    for (const Node* write : writes) is_logged_[write->id()] = true;
  }
}

std::optional<Executor::Stage> Journal::stage_before(const Node& node) const {
  const auto indices = is_logged_[node.id()] ? indices_of(node) : std::nullopt;
  if (!indices) return std::nullopt;
  Executor::Stage stage{.inputs = {node.args()[0].node()}};
  std::ranges::copy_if(*indices, std::back_inserter(stage.inputs), std::identity());
  stage.run = [indices = *indices](Stack& stack) {
    c10::List<std::optional<at::Tensor>> values;
    size_t next = 1;
    for (const Node* index : indices)
      values.push_back(index != nullptr ? std::optional(stack[next++].toTensor()) : std::nullopt);
    if (open_undo != nullptr) open_undo->save(stack[0].toTensor(), values);
    stack.clear();
  };
  return stage;
}

Journal::Scope::Scope(Undo& undo) : outer_(std::exchange(open_undo, &undo)) {}

Journal::Scope::~Scope() { open_undo = outer_; }

}  // namespace fxx
