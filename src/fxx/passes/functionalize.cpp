// A view remembers the node that it was taken from. A write goes up that chain, through the inverse
// of each view, and gives the base a new value. Views of the base are then taken anew when read.
#include "fxx/passes/functionalize.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "fxx/ir/dispatch.h"
#include "fxx/ir/refusal.h"
#include "fxx/ir/subgraphs.h"
#include "fxx/ops/traits.h"
#include "fxx/passes/effects.h"
#include "fxx/passes/layout_dependence.h"
#include "fxx/passes/view_inverses.h"
#include "fxx/runtime/calls.h"
#include "fxx/shape/strides.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

bool writes(const Node& node) {
  const Operator* op = operator_of(node);
  return !written_arguments(node).empty() && !op->path().starts_with("fxx.") &&
         op->path() != "aten.requires_grad_.default" && op->path() != "aten.retain_grad.default";
}

bool is_written(const c10::Argument& formal) {
  return formal.alias_info() != nullptr && formal.alias_info()->isWrite();
}

/// The operator that takes the same arguments, less those for results, and writes to none.
const Operator* functional_twin(const Operator& op) {
  if (!op.path().starts_with("aten.") || has_trait(op, Trait::UpdatesStatistics)) return nullptr;
  std::string name = op.schema().name().substr(std::string_view("aten::").size());
  if (name.starts_with("__i") && name.ends_with("__")) {
    name.erase(2, 1);
  } else if (name.ends_with('_')) {
    name.pop_back();
  }
  std::vector<c10::Argument> formals = op.schema().arguments();
  std::erase_if(formals, [](const c10::Argument& formal) { return formal.is_out(); });
  const auto same_type = [](auto& a, auto& b) { return *a.real_type() == *b.real_type(); };
  for (const std::string& candidate : {name + "_functional", name}) {
    for (const Operator* twin : Operator::overloads(candidate)) {
      if (!twin->schema().is_mutable() &&
          std::ranges::equal(twin->schema().arguments(), formals, same_type))
        return twin;
    }
  }
  return nullptr;
}

bool shares_memory(const c10::IValue& result, const c10::IValue& base) {
  const std::vector<at::Tensor> parts = tensors_in(result);
  return base.isTensor() && !parts.empty() &&
         parts[0].storage().unsafeGetStorageImpl() ==
             base.toTensor().storage().unsafeGetStorageImpl();
}

/// `value` with the dtype and the layout of `old`, so that views can be taken of it in the same
/// way.
at::Tensor conformed(const at::Tensor& value, const at::Tensor& old, bool may_resize) {
  const auto agree = [](const c10::SymInt& a, const c10::SymInt& b) { return known(a.sym_eq(b)); };
  if (may_resize && !std::ranges::equal(value.sym_sizes(), old.sym_sizes(), agree))
    return value.to(old.scalar_type());
  bool alike = value.dim() == old.dim();
  for (int64_t d = 0; alike && d < old.dim(); ++d)
    alike = agree(old.sym_size(d), 1) || agree(value.sym_stride(d), old.sym_stride(d));
  if (!alike) return call_operator("aten::copy", {old, value, false}).toTensor();
  return value.dtype() == old.dtype() ? value : value.to(old.scalar_type());
}

/// What the argument of a `_foreach_` operator is for one of its tensors.
c10::IValue for_turn(const c10::IValue& argument, int64_t turn) {
  if (argument.isTensor() && argument.toTensor().dim() == 1)
    return argument.toTensor().narrow(0, turn, 1);
  if (!argument.isList()) return argument;
  c10::impl::GenericList one(argument.toList().elementType());
  one.push_back(argument.toListRef()[turn]);
  return one;
}

// These two make a call without its writes. `values` ends in what it would have written.

c10::IValue call_on_clones(const Operator& op, Stack arguments, std::vector<at::Tensor>& values) {
  for (const size_t position : written_arguments(op, arguments)) {
    arguments[position] = map_tensors(
        arguments[position], [&](const at::Tensor& t) { return values.emplace_back(t.clone()); });
  }
  return call_function(&op, std::move(arguments));
}

c10::IValue call_twin(const Operator& op, const Operator& twin, const Stack& given,
                      std::vector<at::Tensor>& values) {
  Stack arguments;
  Stack outs;
  for (size_t i = 0; i < given.size(); ++i)
    (op.schema().arguments()[i].is_out() ? outs : arguments).push_back(given[i]);
  // Unless it is told another, an operator computes in the dtype of `out`.
  const std::optional<int> dtype = twin.schema().argumentIndexWithName("dtype");
  if (dtype && arguments[*dtype].isNone() && outs.size() == 1 && outs[0].isTensor() &&
      arguments[0].isTensor() && !arguments[0].toTensor().is_complex())
    arguments[*dtype] = outs[0].toTensor().scalar_type();
  c10::IValue result = call_function(&twin, std::move(arguments));
  values = tensors_in(result);
  // A pointwise one casts its result. What any other does, only the operator itself knows.
  if (outs.empty() || twin.handle().hasTag(at::Tag::pointwise) ||
      std::ranges::equal(values, tensors_in(outs), {}, &at::Tensor::dtype, &at::Tensor::dtype))
    return result;
  values.clear();
  return call_on_clones(op, given, values);
}

class Functionalizer final : public Interpreter {
 public:
  Stack operands(const Node& node) override {
    for (const Use& use : node.inputs()) refresh(*use.value);
    return Interpreter::operands(node);
  }

  void run(const Node& node) override {
    if (writes(node)) return run_write(node, *operator_of(node));
    const Node* first = node.args().empty() ? nullptr : node.args().front().node();
    const bool is_item = builtin_of(node) == Builtin::GetItem && first != nullptr;
    if (const auto found = is_item ? written_.find(first) : written_.end();
        found != written_.end()) {
      if (const Node* same = found->second.at(operands(node)[1].toInt())) return alias(node, *same);
    }
    Interpreter::run(node);
    if (is_item ? views_.contains(first) : first && shares_memory((*this)[node], (*this)[*first])) {
      add_view(node, *first, node.target());
    } else if (!is_item) {
      note_untraceable_views(node);
    }
  }

  const Node& base_of(const Node& node) const {
    return views_.contains(&node) ? *views_.at(&node).base : node;
  }

  bool has_changed(const Node& node) const { return versions_.count(&node) > 0; }

 private:
  struct View {
    const Node* parent;
    const Node* base;
    std::optional<Target> target;  ///< None if it is the parent itself.
    size_t version;
  };

  Stack run_subgraph(const Graph& graph, const Stack& inputs) override {
    Functionalizer inner;
    Stack results = inner.run_graph(graph, inputs);
    for (const Node& node : graph.nodes()) {
      if (node.opcode() == Opcode::Placeholder && inner.has_changed(node))
        refuse(Reason::NotFunctional, "a branch or a loop");
    }
    return results;
  }

  size_t version_of(const Node& base) const { return has_changed(base) ? versions_.at(&base) : 0; }

  void add_view(const Node& node, const Node& parent, std::optional<Target> target) {
    const Node& base = base_of(parent);
    views_.emplace(&node, View{&parent, &base, std::move(target), version_of(base)});
  }

  /// Results that share memory with any argument but the first have no way back to it.
  void note_untraceable_views(const Node& node) {
    for_each_tensor((*this)[node], [&](const at::Tensor& result) {
      for (const Use& use : node.inputs()) {
        if (shares_memory(result, (*this)[*use.value])) untraceable_.insert(storage_of(result));
      }
    });
  }

  /// `node` gives the very tensor that `same` does.
  void alias(const Node& node, const Node& same) {
    refresh(same);
    (*this)[node] = c10::IValue((*this)[same]);
    // A chain of writes in place stays one step long.
    const auto found = views_.find(&same);
    add_view(node, found != views_.end() && !found->second.target ? *found->second.parent : same,
             {});
  }

  void refresh(const Node& node) {
    const auto found = views_.find(&node);
    if (found == views_.end() || found->second.version == version_of(*found->second.base)) return;
    const View view = found->second;
    found->second.version = version_of(*view.base);
    refresh(*view.parent);
    c10::IValue value =
        view.target ? call_function(*view.target, operands(node)) : (*this)[*view.parent];
    (*this)[node] = std::move(value);
  }

  void write(const Node& written, at::Tensor value, bool may_resize) {
    refresh(written);
    if (untraceable_.count(storage_of((*this)[written].toTensor())) > 0)
      refuse(Reason::NotFunctional, "a write to a view that has several bases");
    value = conformed(value, (*this)[written].toTensor(), may_resize);
    const Node* node = &written;
    for (auto found = views_.find(node); found != views_.end(); found = views_.find(node)) {
      View view = found->second;
      if (view.target) {
        std::optional<int64_t> item;
        if (builtin_of(*node) == Builtin::GetItem) {
          item = operands(*node)[1].toInt();
          view = views_.at(node = view.parent);
        }
        const Stack arguments = operands(*node);
        const Operator* const* op =
            view.target ? std::get_if<const Operator*>(&*view.target) : nullptr;
        if (op == nullptr) refuse(Reason::NotFunctional, qualified_name(node->target()));
        value = conformed(write_through(**op, arguments, (*this)[*node], item, value),
                          arguments[0].toTensor(), false);
      }
      node = view.parent;
    }
    (*this)[*node] = value;
    ++versions_[node];
  }

  /// As `t_` does. Later nodes read this one, so it is a view like any other.
  void run_reshape(const Node& node, const Operator& op, const Operator* twin) {
    const Node* self = node.args().front().node();
    if (twin == nullptr || self == nullptr ||
        (self->opcode() == Opcode::Placeholder && op.path() != "aten.detach_.default"))
      refuse(Reason::NotFunctional, op.path());
    (*this)[node] = call_function(twin, operands(node));
    if (shares_memory((*this)[node], (*this)[*self])) add_view(node, *self, twin);
  }

  /// Whether a tensor that a call writes to shares its memory with another of its arguments.
  bool overlaps(const Node& node, const std::vector<const Node*>& targets) const {
    ska::flat_hash_map<const Node*, int> counts;
    const auto count = [&](const Node* argument) { ++counts[&base_of(*argument)]; };
    for (const Argument& argument : node.args()) argument.for_each_node(count);
    for (const Keyword& keyword : node.kwargs()) keyword.value.for_each_node(count);
    return std::ranges::any_of(targets,
                               [&](auto* target) { return counts[&base_of(*target)] > 1; });
  }

  /// A `_foreach_` operator works through its lists in order, and each turn sees the earlier ones.
  void run_in_turns(const Node& node, const Operator& twin,
                    const std::vector<const Node*>& targets) {
    for (size_t i = 0; i < targets.size(); ++i) {
      Stack arguments = operands(node);
      arguments.resize(twin.schema().arguments().size());
      for (c10::IValue& argument : arguments)
        argument = for_turn(argument, static_cast<int64_t>(i));
      write(*targets[i], tensors_in(call_function(&twin, std::move(arguments))).at(0), false);
    }
  }

  void run_write(const Node& node, const Operator& op) {
    const Operator* twin = functional_twin(op);
    if (op.path() == "aten.set_data.default" || op.path().starts_with("aten.set_."))
      refuse(Reason::NotFunctional, op.path());
    if (op.handle().hasTag(at::Tag::inplace_view)) return run_reshape(node, op, twin);

    const std::vector<const Node*> targets = written_by(node);
    if (overlaps(node, targets)) {
      if (twin != nullptr && op.path().starts_with("aten._foreach_"))
        return run_in_turns(node, *twin, targets);
      if (!op.path().starts_with("aten."))
        refuse(Reason::NotFunctional, op.path() + ", whose arguments share their memory,");
    }
    const Stack given = operands(node);
    std::vector<at::Tensor> values;
    const c10::IValue result =
        twin != nullptr ? call_twin(op, *twin, given, values) : call_on_clones(op, given, values);
    TORCH_INTERNAL_ASSERT(values.size() >= targets.size(), "no functional form for ", op.path());
    const bool has_out = std::ranges::any_of(op.schema().arguments(), &c10::Argument::is_out);
    for (size_t i = 0; i < targets.size(); ++i)
      write(*targets[i], values[values.size() - targets.size() + i], has_out);

    // The results that are written tensors come in the order of those.
    std::vector<const Node*> returned;
    size_t next = 0;
    for (const c10::Argument& formal : op.schema().returns())
      returned.push_back(is_written(formal) ? targets.at(next++) : nullptr);
    if (returned.size() == 1 && returned[0] != nullptr) return alias(node, *returned[0]);
    (*this)[node] = returned.size() == 1 && result.isTuple() ? elements_of(result)[0] : result;
    if (returned.size() > 1) written_.emplace(&node, std::move(returned));
  }

  std::unordered_map<const Node*, View> views_;
  ska::flat_hash_map<const Node*, size_t> versions_;  ///< How often each base was written to.
  ska::flat_hash_set<const c10::StorageImpl*> untraceable_;
  /// For a write with several results, the node that each one is, or null.
  ska::flat_hash_map<const Node*, std::vector<const Node*>> written_;
};

/// After `self.a = self.b`, a later call's write to one shows in the other. New values cannot do
/// that.
void refuse_joined_state(const FlatProgram& program, const Functionalizer& values) {
  // The memory that each input stands for after the call.
  std::vector<const Node*> bases;
  bases.reserve(program.inputs.size());
  for (const FlatProgram::Input& input : program.inputs) bases.push_back(input.placeholder);
  for (size_t i = 0; i < program.updates.size(); ++i) {
    const Node* value = results_of(*program.graph)[i].node();
    if (!program.updates[i].in_place && value != nullptr)
      bases[program.updates[i].input] = &values.base_of(*value);
  }
  // Rebinding may pass the shared memory on to any other state.
  if (std::ranges::none_of(program.inputs,
                           [&](auto& in) { return values.has_changed(*in.placeholder); }))
    return;
  for (const auto& [input, in_place] : program.updates) {
    if (!in_place && std::ranges::count(bases, bases[input]) > 1)
      refuse(Reason::NotFunctional, "the assignment to '" + program.inputs[input].path + "'");
  }
}

/// The graph must have been through `decompose`, so that schemas tell what writes.
Retraced functionalize(const FlatProgram& program, Host& language) {
  Functionalizer values;
  const auto add_updates = [&](Stack& results, std::vector<FlatProgram::Update>& updates) {
    refuse_joined_state(program, values);
    for (size_t i = 0; i < program.inputs.size(); ++i) {
      const Node& input = *program.inputs[i].placeholder;
      if (!values.has_changed(input) ||
          std::ranges::count(updates, i, &FlatProgram::Update::input) > 0)
        continue;
      results.insert(results.begin() + std::ssize(updates), values[input]);
      updates.push_back({i, /*in_place=*/true});
    }
  };
  return Retracer(program, language).run(values, add_updates);
}

}  // namespace

Retraced make_functional(const FlatProgram& program, DecompositionTable& table, Host& language) {
  Retraced result{program};
  const auto take = [&](Retraced next) {
    result.program = std::move(next.program);
    std::ranges::copy(next.constants, std::back_inserter(result.constants));
  };
  if (writes_depend_on_layout(*program.graph)) take(check_layout_choices(program, language));
  take(decompose(result.program, table, language));
  // Each of the two passes may bring in what the other takes out.
  constexpr int kRounds = 2;
  for (int round = 0; round < kRounds && any_node(*result.program.graph, writes); ++round) {
    take(functionalize(result.program, language));
    take(decompose(result.program, table, language));
  }
  return result;
}

}  // namespace fxx
