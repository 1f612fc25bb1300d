// A call that autograd records always stays. Merging two would add their gradients in another
// order, and checkpointing counts the tensors that even an unread one saves.
#include "fxx/passes/redundancy.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "fxx/ops/traits.h"
#include "fxx/passes/elimination.h"

namespace fxx {
namespace {

/// From the most harmless to the least.
enum class Conduct : uint8_t { Pure, Draws, Checks, SetsMode, Writes, Unknown };

struct Callee {
  Conduct conduct = Conduct::Unknown;
  bool is_view = true;
  bool may_alias = true;  ///< A composite operator may, whatever its schema says.
};

Conduct conduct_of(const Node& node, const Operator& op, const Effects& effects) {
  const std::string& path = op.path();
  if (changes_mode(node)) return Conduct::SetsMode;
  if (path.starts_with("fxx.expect") || path.starts_with("aten._assert")) return Conduct::Checks;
  if (!path.starts_with("aten.") || path.starts_with("aten.requires_grad_"))
    return Conduct::Unknown;
  if (effects.writes || effects.ordered || has_trait(op, Trait::UpdatesStatistics))
    return Conduct::Writes;
  return effects.random ? Conduct::Draws : Conduct::Pure;
}

Callee callee_of(const Node& node) {
  if (builtin_of(node) == Builtin::GetItem || (builtin_of(node) && node.value.number()))
    return {Conduct::Pure};
  const Operator* op = operator_of(node);
  if (op == nullptr) return {};
  thread_local ska::flat_hash_map<const Operator*, Callee> known;
  if (const auto found = known.find(op); found != known.end()) return found->second;
  const Effects effects = EffectAnalysis().of(node);
  const bool is_view = effects.result == Effects::Result::Alias;
  const bool is_composite =
      op->handle().hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
  return known[op] = {conduct_of(node, *op, effects), is_view, is_view || is_composite};
}

/// The flags err on the side of true.
struct Facts {
  Callee callee;
  bool requires_grad = false;
  bool in_history = false;
  bool varies = false;   ///< It is a number, or comes from one or from a size that varies.
  bool exposed = false;  ///< Its memory is written to, or is seen outside the graph.

  bool is_silent() const { return callee.conduct == Conduct::Pure && !in_history; }
};

bool grad_mode_after(const Node& node, bool before) {
  static const Operator& enter = Operator::named("fxx::enter_grad_mode");
  static const Operator& exit = Operator::named("fxx::exit_grad_mode");
  const Operator* op = operator_of(node);
  return op == &enter ? node.args()[0].constant()->toBool() : op == &exit || before;
}

void follow_values(const Graph& graph, const Guarded& guarded, std::vector<Facts>& facts) {
  const ska::flat_hash_set<const Node*> overridden(guarded.overridden.begin(),
                                                   guarded.overridden.end());
  auto input = guarded.inputs.begin();
  bool grad_mode = guarded.grad_mode;
  // A write can make an old tensor require gradients, and its views with it.
  bool all_require_grad = false;
  for (const Node& node : graph.nodes()) {
    Facts& own = facts[node.id()];
    if (node.opcode() == Opcode::Placeholder) {
      own = {.requires_grad = input->requires_grad, .varies = input->varies};
      ++input;
      continue;
    }
    if (overridden.count(&node) == 0) own.callee = callee_of(node);
    const bool is_number = node.value.number() != nullptr;
    bool reads_grad = all_require_grad;
    own.varies = is_number || own.callee.conduct == Conduct::Unknown;
    for (const Use& use : node.inputs()) {
      reads_grad |= facts[use.value->id()].requires_grad;
      own.varies |= facts[use.value->id()].varies;
    }
    own.in_history = reads_grad && grad_mode && !is_number;
    own.requires_grad = own.in_history || (reads_grad && own.callee.is_view && !is_number);
    if (own.callee.conduct == Conduct::SetsMode) grad_mode = grad_mode_after(node, grad_mode);
    if (own.callee.conduct == Conduct::Writes) all_require_grad |= own.in_history;
    if (own.callee.conduct == Conduct::Unknown) all_require_grad = grad_mode = true;
  }
}

/// The output counts as an unknown call.
void follow_exposure(const Graph& graph, std::vector<Facts>& facts) {
  for (const Node& node : graph.nodes_backwards()) {
    const Facts& own = facts[node.id()];
    if (own.callee.conduct < Conduct::Writes && !(own.exposed && own.callee.may_alias)) continue;
    for (const Use& use : node.inputs()) facts[use.value->id()].exposed = true;
  }
}

}  // namespace

void remove_redundant_calls(Graph& graph, const Guarded& guarded) {
  std::vector<Facts> facts(graph.id_limit());
  follow_values(graph, guarded, facts);
  eliminate_dead_code(graph, [&](Node& node) {
    const Facts& own = facts[node.id()];
    return !own.is_silent() || own.varies || node.id() <= guarded.last_fallible;
  });
  follow_exposure(graph, facts);
  // Of two equal calls the first stays, so an error arises where it did.
  const auto merging = [&](const Node& node) {
    const Facts& own = facts[node.id()];
    if (own.callee.conduct >= Conduct::SetsMode) return Merging::Barrier;
    return own.is_silent() && !own.exposed ? Merging::Allowed : Merging::Apart;
  };
  merge_equal_calls(graph, merging, [](Node&) { return false; });
}

}  // namespace fxx
