#include "fxx/passes/decompose.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

#include "fxx/ir/refusal.h"
#include "fxx/ir/regions.h"
#include "fxx/ir/target.h"
#include "fxx/ir/words.h"
#include "fxx/ops/traits.h"
#include "fxx/passes/layout_dependence.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/infer.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

using Entry = DecompositionTable::Entry;
constexpr auto kComposite = c10::DispatchKey::CompositeImplicitAutograd;

/// Their kernels work on the tensor itself, and call nothing.
constexpr Words kPrimitive(
    "aten.set_data.default aten.requires_grad_.default aten.retain_grad.default");

constexpr Words kSeesConjugates("aten.real.default aten.imag.default aten.resolve_conj.default");

bool hides_effects(const Operator& op, const Stack& arguments, bool graph_writes) {
  if (op.schema().hasAnyAliasInfo() || op.handle().hasTag(at::Tag::maybe_aliasing_or_mutating) ||
      !written_arguments(op, arguments).empty())
    return true;
  const bool contracts = op.path() == "aten.einsum.default" && elements_of(arguments[1]).size() > 1;
  return graph_writes && has_trait(op, Trait::HidesView) && !contracts;
}

/// Whether the tensors of two calls lie in memory alike.
bool same_layouts(const Stack& ours, const Stack& theirs) {
  return std::ranges::equal(tensors_in(ours), tensors_in(theirs), [](auto& a, auto& b) {
    return a.dim() == b.dim() && known(a.sym_storage_offset().sym_eq(b.sym_storage_offset())) &&
           std::ranges::all_of(std::views::iota(int64_t{0}, a.dim()), [&](int64_t d) {
             return known(a.sym_size(d).sym_eq(1)) ||
                    known(a.sym_stride(d).sym_eq(b.sym_stride(d)));
           });
  });
}

/// For each result, whether it has the storage of an argument.
std::vector<bool> views_among(const Stack& results, const Stack& arguments) {
  const std::vector<at::Tensor> given = tensors_in(arguments);
  std::vector<bool> views;
  for_each_tensor(results, [&](const at::Tensor& result) {
    views.push_back(std::ranges::count(given, storage_of(result), storage_of) > 0);
  });
  return views;
}

/// Whether `out` has another dtype than the input. PyTorch's decompositions then compute in the
/// input's and cast, which its kernels may not.
bool converts_into_out(const Operator& op, const Stack& arguments) {
  const std::vector<at::Tensor> tensors = tensors_in(arguments);
  return !tensors.empty() && op.schema().arguments().back().is_out() &&
         std::ranges::all_of(tensors_in(arguments.back()), [&](const at::Tensor& out) {
           return out.is_floating_point() && out.dtype() != tensors[0].dtype();
         });
}

/// Eager's attention returns early for an empty query. Its decomposition for dynamic sizes would
/// broadcast that query, or divide by its head size.
bool may_mishandle_empty_query(const Stack& arguments) {
  const at::Tensor& query = arguments[0].toTensor();
  const auto widens = [&](const c10::IValue& value) {
    const at::Tensor& other = value.toTensor();
    bool is_wider = other.dim() > query.dim();
    for (int64_t d = -3; !is_wider && d >= -other.dim(); --d)
      is_wider = query.sym_size(d).maybe_as_int() == 1 && !known(other.sym_size(d).sym_eq(1));
    return is_wider;
  };
  if (!known(query.sym_size(-1).sym_ne(0))) return true;
  return !known(query.sym_numel().sym_ne(0)) && (widens(arguments[1]) || widens(arguments[2]));
}

/// These say in their schemas whether they update the running statistics.
Stack honest_batch_norm(Stack arguments) {
  constexpr size_t kMean = 3;
  constexpr size_t kTraining = 5;
  arguments.resize(8);
  std::string_view name = "aten::_native_batch_norm_legit";
  if (!arguments[kMean].isTensor() || !arguments[kMean].toTensor().defined()) {
    name = "aten::_native_batch_norm_legit.no_stats";
    arguments.erase(arguments.begin() + kMean, arguments.begin() + kTraining);
  } else if (!arguments[kTraining].toBool()) {
    name = "aten::_native_batch_norm_legit_no_training";
    arguments.erase(arguments.begin() + kTraining);
  }
  return elements_of(call_operator(name, std::move(arguments))).vec();
}

/// Cuts off the gradient of what a `no_grad` block reads, so that the block itself can go.
class Detaching final : public Interpreter {
 public:
  void run(const Node& node) override {
    if (c10::GradMode::is_enabled()) return Interpreter::run(node);
    std::vector<std::pair<const Node*, c10::IValue>> originals;
    for (const Use& use : node.inputs()) {
      const c10::IValue value = (*this)[*use.value];
      if (!value.isTensor() || without_grad_.count(use.value) > 0) continue;
      if (!value.toTensor().is_floating_point() && !value.toTensor().is_complex()) continue;
      originals.emplace_back(use.value, value);
      (*this)[*use.value] = call_operator("aten::detach", {value});
    }
    Interpreter::run(node);
    without_grad_.insert(&node);
    for (const auto& [input, value] : originals) {
      // What was written to in place is still the tensor that it was.
      const Operator* op = operator_of(node);
      if (op && op->schema().is_mutable() && (*this)[node].isSameIdentity((*this)[*input])) {
        (*this)[node] = value;
        without_grad_.erase(&node);
      }
      (*this)[*input] = value;
    }
  }

 private:
  Stack run_subgraph(const Graph& graph, const Stack& inputs) override {
    return Detaching().run_graph(graph, inputs);
  }

  ska::flat_hash_set<const Node*> without_grad_;
};

bool may_write(const Node& node) {
  return !written_arguments(node).empty() ||
         (node.is_call() && operator_of(node) == nullptr && !builtin_of(node));
}

bool sees_memory(const Node& node) { return has_trait(node, Trait::SeesMemory); }

class Decomposer final : public Retracer {
 public:
  Decomposer(const Program& program, DecompositionTable& table, Host& language)
      : Retracer(program, language),
        table_(table),
        graph_writes_(any_node(*program.graph, may_write)),
        keeps_layouts_(writes_depend_on_layout(*program.graph) ||
                       any_node(*program.graph, sees_memory)) {}

  Retraced run(bool keeps_modes) {
    recorder().modes().muted = !keeps_modes;
    Interpreter plain;
    Detaching detaching;
    return Retracer::run(keeps_modes ? plain : detaching);
  }

 private:
  std::optional<Stack> expand(const Operator& op, c10::DispatchKeySet keys,
                              const Stack& arguments) override {
    const std::string& path = op.path();
    if (path == "fxx.check_layout.default" && !underway_.empty()) return Stack();
    if (path.starts_with("fxx.") || kPrimitive.contains(path)) return std::nullopt;
    if (path.starts_with("aten.as_strided")) recorder().sensitivity().strides = true;
    if (const c10::DispatchKeySet casts = keys & c10::autocast_dispatch_keyset; !casts.empty()) {
      Stack stack = arguments;
      op.handle().redispatchBoxed(casts, &stack);
      return stack;
    }
    if (path == "aten.data.default") return Stack{call_operator("aten::detach", arguments)};
    // Its strides would be those of the example.
    if (path == "aten._reshape_alias.default")
      return Stack{call_operator("aten::view", {arguments[0], arguments[1]})};
    if (!graph_writes_ && kSeesConjugates.contains(path) &&
        is_input_or_view(arguments[0].toTensor()))
      return std::nullopt;
    if (path == "aten.scaled_dot_product_attention.default" && may_mishandle_empty_query(arguments))
      return std::nullopt;
    const Entry entry =
        std::ranges::count(underway_, &op) > 0 ? Entry::None : entry_for(op, arguments);
    if (entry != Entry::Function &&
        (path == "aten.batch_norm.default" || path == "aten.native_batch_norm.default")) {
      // The honest ones take no empty input, and for that no statistics change.
      const c10::SymInt count = arguments[0].toTensor().sym_numel();
      const bool trains = arguments[5].toBool();
      if (trains ? !expect(count.sym_ne(0)) : count.maybe_as_int() == 0) return std::nullopt;
      Stack results = honest_batch_norm(arguments);
      results.resize(op.schema().returns().size());
      return results;
    }
    return entry != Entry::None ? attempt(op, keys, entry, arguments) : std::nullopt;
  }

  /// Only a call tells whether such a tensor is a lazy conjugate.
  bool is_input_or_view(const at::Tensor& tensor) {
    const Node* node = tensor.is_complex() ? recorder().node_of(tensor) : nullptr;
    while (node != nullptr && operator_of(*node) != nullptr && may_alias(*operator_of(*node)))
      node = node->args()[0].node();
    return node != nullptr && node->opcode() == Opcode::Placeholder;
  }

  Entry entry_for(const Operator& op, const Stack& arguments) {
    if (entries_.count(&op) == 0) entries_[&op] = table_.find(op);
    Entry entry = converts_into_out(op, arguments) ? Entry::None : entries_[&op];
    if (entry == Entry::None && hides_effects(op, arguments, graph_writes_))
      entry = Entry::CompositeKernel;
    const bool lacks_kernel =
        entry == Entry::CompositeKernel && !op.handle().hasKernelForDispatchKey(kComposite);
    return lacks_kernel ? Entry::None : entry;
  }

  std::optional<Stack> attempt(const Operator& op, c10::DispatchKeySet keys, Entry entry,
                               const Stack& arguments) {
    underway_.push_back(&op);
    const auto done = c10::make_scope_exit([this] { underway_.pop_back(); });
    const size_t lost = lost_freedom();
    // The operator itself has taken either outcome.
    bool has_decided = false;
    auto& on_decision = recorder().pool()->on_decision;
    const auto unhook =
        c10::make_scope_exit([&, outer = std::exchange(on_decision, [&](const Expr&) {
                                   has_decided |= Inference::current() == nullptr;
                                 })] { on_decision = outer; });
    const Sensitivity sensitivity = recorder().sensitivity();
    Region abandoned;
    {
      const RefusalLog unheard([] { return Origin(); });
      Recorder::Subgraph subgraph(recorder());
      const std::optional<Stack> results =
          entry == Entry::Function ? table_.call(op, arguments) : run_composite(op, arguments);
      if (results && !unheard.first() && !has_decided && lost_freedom() == lost &&
          are_recorded(*results) && keeps_aliases(op, keys, entry, arguments, *results) &&
          (entry != Entry::Function || keeps_layouts(op, keys, arguments, *results))) {
        subgraph.keep();
        return results;
      }
      abandoned = subgraph.region();
    }
    abandoned.erase(recorder().graph());
    recorder().sensitivity() = sensitivity;
    return std::nullopt;
  }

  /// It fails if it needs data, or the value of a size.
  std::optional<Stack> run_composite(const Operator& op, Stack stack) {
    try {
      op.handle().callBoxedForDispatchKey(kComposite, stack);
      return stack;
    } catch (const std::exception&) {
      table_.raise_if_fatal(std::current_exception());
      return std::nullopt;
    }
  }

  /// A write can tell a decomposition that gives a view for a copy, or the reverse.
  bool keeps_aliases(const Operator& op, c10::DispatchKeySet keys, Entry entry,
                     const Stack& arguments, const Stack& results) {
    if (!graph_writes_ || op.schema().is_mutable()) return true;
    const std::vector<bool> views = views_among(results, arguments);
    if (!may_alias(op)) return std::ranges::count(views, true) == 0;
    if (entry != Entry::Function) return true;
    const ExprPool::Trial forgetful(*recorder().pool());
    return views == views_among(infer(op, keys, arguments, recorder().pool()).results, arguments);
  }

  /// PyTorch's decompositions keep values, but not always strides.
  bool keeps_layouts(const Operator& op, c10::DispatchKeySet keys, const Stack& arguments,
                     const Stack& results) {
    if (!keeps_layouts_ || op.schema().is_mutable()) return true;
    const ExprPool::Trial forgetful(*recorder().pool());
    return same_layouts(results, infer(op, keys, arguments, recorder().pool()).results);
  }

  bool are_recorded(const Stack& results) {
    bool recorded = true;
    for_each_tensor(results, [&](const at::Tensor& tensor) {
      recorded = recorded && is_fake(tensor) && recorder().node_of(tensor) != nullptr;
    });
    return recorded;
  }

  DecompositionTable& table_;
  const bool graph_writes_;
  const bool keeps_layouts_;  ///< Since the graph can tell them.
  ska::flat_hash_map<const Operator*, Entry> entries_;
  std::vector<const Operator*> underway_;
};

}  // namespace

Retraced decompose(const Program& program, DecompositionTable& table, Host& language) {
  // A graph that differentiates needs grad mode as the model set it.
  const Operator* gradient = &Operator::named("fxx::autograd_grad");
  const bool differentiates =
      any_node(*program.graph, [&](const Node& node) { return operator_of(node) == gradient; });
  return Decomposer(program, table, language).run(differentiates);
}

}  // namespace fxx
