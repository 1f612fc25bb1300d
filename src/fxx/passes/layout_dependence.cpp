#include "fxx/passes/layout_dependence.h"

#include <ATen/core/function_schema.h>

#include "fxx/ir/refusal.h"
#include "fxx/ir/regions.h"
#include "fxx/ir/words.h"
#include "fxx/ops/traits.h"
#include "fxx/passes/effects.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/strides.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

using NodeSet = ska::flat_hash_set<const Node*>;

/// The first argument, or the only item of that.
const Node* source_of(const Node& node) {
  if (node.args().empty()) return nullptr;
  const Sequence* list = node.args()[0].sequence();
  return (list != nullptr && list->items.size() == 1 ? list->items[0] : node.args()[0]).node();
}

/// Whether a node gives its source's memory or a copy, as the layout allows.
bool chooses_by_layout(const Node& node) {
  const Operator* op = operator_of(node);
  if (op == nullptr || source_of(node) == nullptr) return false;
  if (has_trait(*op, Trait::ViewsOrCopies)) return true;
  if (!may_alias(*op) || find_keyword(node.kwargs(), "memory_format") == nullptr) return false;
  // `to` tells layouts apart only in images.
  const TensorSpec* from = source_of(node)->value.tensor();
  const TensorSpec* to = node.value.tensor();
  return from == nullptr || to == nullptr ||
         (from->dtype == to->dtype && from->device == to->device &&
          (to->sizes.size() == 4 || to->sizes.size() == 5));
}

/// How the memory on one side of a choice is used after it, by position in the graph.
struct Side {
  uint32_t first_write = std::numeric_limits<uint32_t>::max();
  uint32_t last_read = 0;
};

Side side_of(const Graph& graph, EffectAnalysis& effects, const Node& start, const Node& other,
             const Node& choice) {
  Side side;
  const auto visit = [&](const Node& alias) {
    if (is_outer(alias)) side.last_read = graph.position(*graph.last());
    for (const Use& use : alias.uses()) {
      const uint32_t position = graph.position(*use.user);
      if (position <= graph.position(choice) || has_trait(*use.user, Trait::ReadsShapeOnly))
        continue;
      side.last_read = std::max(side.last_read, position);
      // A function with a backward of its own may write too.
      const bool writes = operator_of(*use.user) != nullptr
                              ? std::ranges::count(written_by(*use.user), &alias) > 0
                              : use.user->is_call() && !builtin_of(*use.user);
      if (writes) side.first_write = std::min(side.first_write, position);
    }
    return false;
  };
  effects.any_alias({&start}, visit, &other);
  return side;
}

void find_visible_choices(const Graph& graph, NodeSet& found) {
  EffectAnalysis effects;
  const std::vector<bool> written = effects.written_nodes(graph, /*unknown_calls_write=*/true);
  for (const Node& node : graph.nodes()) {
    if (const auto* body = node.value.graph()) find_visible_choices(**body, found);
    if (!written[node.id()] || !chooses_by_layout(node)) continue;
    const Node& source = *source_of(node);
    const Side before = side_of(graph, effects, source, node, node);
    const Side after = side_of(graph, effects, node, source, node);
    if (before.first_write < after.last_read || after.first_write < before.last_read)
      found.insert(&node);
  }
}

NodeSet visible_choices(const Graph& graph) {
  NodeSet found;
  find_visible_choices(graph, found);
  return found;
}

/// Whether other strides of the graph's inputs could give this tensor other strides.
bool follows_input_layout(const Node& tensor, NodeSet& cleared) {
  for (std::vector<const Node*> pending = {&tensor}; !pending.empty();) {
    const Node& node = *pending.back();
    pending.pop_back();
    const TensorSpec* spec = node.value.tensor();
    const bool has_layout = spec != nullptr ? !spec->sizes.empty() : !node.value.number();
    if (!has_layout || !cleared.insert(&node).second || has_trait(node, Trait::GivesContiguous))
      continue;
    if (node.opcode() == Opcode::Placeholder) return true;
    for (const Use& use : node.inputs()) pending.push_back(use.value);
  }
  return false;
}

bool rejects_example(const Node& node) {
  const Node* condition = operation_of(node) == "_assert_scalar" ? source_of(node) : nullptr;
  if (condition == nullptr || !condition->value.number()) return false;
  const c10::Scalar truth = *condition->value.number();
  if (!truth.isSymbolic()) return false;
  const std::optional<c10::Scalar>& example = Symbolic::of(truth).expr()->example;
  return example && !example->toBool();
}

class ChoiceChecker final : public Interpreter {
 public:
  explicit ChoiceChecker(const NodeSet& choices) : choices_(choices) {}

  void run(const Node& node) override {
    Interpreter::run(node);
    if (choices_.count(&node) == 0) return;
    const Node& source = *source_of(node);
    Recorder& recorder = *Recorder::listening();
    NodeSet cleared;
    recorder.sensitivity().strides |= follows_input_layout(source, cleared);
    const at::Tensor given = (*this)[source].toTensor();
    const at::Tensor result = (*this)[node].toTensor();
    constexpr Words kFlattenContiguous("ravel flatten_dense_tensors");
    if (!kFlattenContiguous.contains(operation_of(node)))
      return recorder.keep_view_or_copy(*operator_of(node), given, result);
    recorder.keep_view_or_copy(
        Operator::named("aten::contiguous"), given,
        fake_view(result, given.sym_sizes(), dense_strides(given.sym_sizes()), 0));
  }

 private:
  Stack run_subgraph(const Graph& graph, const Stack& inputs) override {
    return ChoiceChecker(choices_).run_graph(graph, inputs);
  }

  const NodeSet& choices_;
};

}  // namespace

bool writes_depend_on_layout(const Graph& graph) { return !visible_choices(graph).empty(); }

bool draws_depend_on_layout(const Graph& graph) {
  NodeSet cleared;
  return any_node(
      graph, [&](const Node& node) { return draws(node) && follows_input_layout(node, cleared); });
}

Retraced check_layout_choices(const Program& program, Host& language) {
  const NodeSet choices = visible_choices(*program.graph);
  ChoiceChecker checker(choices);
  Retraced checked = Retracer(program, language).run(checker);
  any_node(*checked.program.graph, [](const Node& node) {
    if (rejects_example(node))
      throw Refusal(Reason::NotFunctional,
                    "a write to this result, which is a view only at sizes like the example's,",
                    node.origin);
    return false;
  });
  return checked;
}

Retraced with_typical_example(const Program& program, Host& language) {
  Retraced twin = retrace(program, language);
  for (const Program::Dimension& dimension : twin.program.dimensions) {
    if (const Expr* symbol = original_expr_of(dimension.symbol)) symbol->example = symbol->typical;
  }
  return twin;
}

}  // namespace fxx
