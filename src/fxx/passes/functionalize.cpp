// A view remembers the node that it was taken from. A write goes up that chain, through the inverse
// of each view, and gives the base a new value. Views of the base are then taken anew when read.
#include "fxx/passes/functionalize.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "fxx/interpreter/interpreter.h"
#include "fxx/ir/refusal.h"
#include "fxx/ir/regions.h"
#include "fxx/ir/target.h"
#include "fxx/ops/traits.h"
#include "fxx/passes/constants.h"
#include "fxx/passes/effects.h"
#include "fxx/passes/layout_dependence.h"
#include "fxx/passes/view_inverses.h"
#include "fxx/shape/fake_tensor.h"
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

bool is_dense(const at::Tensor& tensor) { return typical(tensor).is_non_overlapping_and_dense(); }

/// Unlike a clone it keeps any gaps, by which some kernels choose how to draw random numbers.
at::Tensor copy_with_strides(const at::Tensor& tensor) {
  return is_dense(tensor) ? tensor.clone()
                          : call_operator("aten::copy", {tensor, tensor, false}).toTensor();
}

// These three make a call without its writes. `values` ends in what it would have written.

c10::IValue call_on_clones(const Operator& op, Stack arguments, std::vector<at::Tensor>& values) {
  for (const size_t position : written_arguments(op, arguments)) {
    arguments[position] = map_tensors(arguments[position], [&](const at::Tensor& t) {
      return values.emplace_back(draws(op, arguments) ? copy_with_strides(t) : t.clone());
    });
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

/// Which number falls on which element depends on the layout and dtype of what is written to.
c10::IValue call_random(const Operator& op, const Operator* twin, Stack given,
                        std::vector<at::Tensor>& values) {
  if (twin == nullptr || op.schema().arguments().back().is_out() || !given[0].isTensor() ||
      !is_dense(given[0].toTensor()))
    return call_on_clones(op, given, values);
  const at::Tensor self = given[0].toTensor();
  if (twin->path() != "aten.bernoulli.p" || typical(self).is_contiguous())
    return call_twin(op, *twin, given, values);
  // This twin fills a contiguous tensor.
  const c10::DimVector order = memory_order(self);
  c10::DimVector back(order.size());
  for (size_t d = 0; d < order.size(); ++d) back[order[d]] = static_cast<int64_t>(d);
  given[0] = self.permute(order);
  return values.emplace_back(call_function(twin, std::move(given)).toTensor().permute(back));
}

class Functionalizer final : public Interpreter {
 public:
  /// The new value of an input, in the new graph.
  struct InputWrite {
    const Node* input;
    Program::Assignment assignment;
  };
  std::vector<InputWrite> input_writes;

  Stack operands(const Node& node) override {
    for (const Use& use : node.inputs()) refresh(*use.value);
    Stack arguments = Interpreter::operands(node);
    const Operator* op = operator_of(node);
    if (op != nullptr && op->path() == "aten.view.dtype")
      arguments[0] = fit_for_view_as(arguments[0].toTensor(), arguments[1].toScalarType());
    return arguments;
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
    if (const auto found = is_item ? untraceable_.find(first) : untraceable_.end();
        found != untraceable_.end())
      untraceable_.emplace(&node, std::string_view(found->second));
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

  const Node* first_write_to(const Node& base) const {
    return has_changed(base) ? first_writes_.at(&base) : nullptr;
  }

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
    const bool is_strided = target && has_trait(node, Trait::SeesMemory);
    if (target) viewed_.insert(&base);
    views_.emplace(&node, View{&parent, &base, std::move(target), version_of(base)});
    if (is_strided) note_strided_view(node);
  }

  /// Results that share memory with any argument but the first have no way back to it.
  void note_untraceable_views(const Node& node) {
    for_each_tensor((*this)[node], [&](const at::Tensor& result) {
      for (const Use& use : node.inputs()) {
        if (!shares_memory(result, (*this)[*use.value])) continue;
        for (const Node* base : {&node, &base_of(*use.value)})
          untraceable_.emplace(base, "a write to a view that has several bases");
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

  /// `as_strided` addresses its base's memory, of which new values keep only the base's elements.
  void note_strided_view(const Node& node) {
    const Node& base = base_of(node);
    const at::Tensor& whole = (*this)[base].toTensor();
    const at::Tensor& view = (*this)[node].toTensor();
    const bool is_relative = is_none(argument_at(node, 3));
    const bool stays_inside = base.opcode() == Opcode::Placeholder
                                  ? is_relative && lies_within(view, whole)
                                  : known(whole.sym_storage_offset().sym_eq(0));
    if (stays_inside && is_dense(whole) && view.dtype() == whole.dtype()) return;
    if (has_changed(base)) refuse(Reason::NotFunctional, "a write before this as_strided");
    untraceable_.emplace(&base, "a write to memory that as_strided reads");
  }

  /// The new value of the base, for a write to a result of `as_strided`.
  at::Tensor scatter_into_base(const Node& node, const at::Tensor& value) {
    const at::Tensor whole = (*this)[base_of(node)].toTensor();
    const at::Tensor view = (*this)[node].toTensor();
    // The clone starts its storage, wherever an input lies in the caller's.
    const at::Tensor result = whole.clone().as_strided_scatter_symint(
        value, view.sym_sizes(), view.sym_strides(),
        view.sym_storage_offset() - whole.sym_storage_offset());
    return conformed(result, whole, false);
  }

  /// Whether a change of this tensor's shape in place could show elsewhere.
  bool has_other_names(const Node& node) const {
    const Node& base = base_of(node);
    return base.opcode() == Opcode::Placeholder || viewed_.count(&base) > 0;
  }

  void refuse_if_untraceable(const Node& node) {
    if (const auto found = untraceable_.find(&base_of(node)); found != untraceable_.end())
      refuse(Reason::NotFunctional, found->second);
    if ((*this)[node].isTensor() && may_repeat_elements((*this)[node].toTensor()))
      refuse(Reason::NotFunctional, "a write to a tensor whose elements overlap");
  }

  void write(const Node& call, const Node& written, at::Tensor value, bool may_resize) {
    refresh(written);
    refuse_if_untraceable(written);
    const at::Tensor old = (*this)[written].toTensor();
    if (may_resize && has_other_names(written)) {
      const auto agree = [](auto& a, auto& b) { return expect(a.sym_eq(b)); };
      if (!std::ranges::equal(value.sym_sizes(), old.sym_sizes(), agree))
        refuse(Reason::NotFunctional, "resizing `out`, which is an input or has a view,");
      may_resize = false;
    }
    value = conformed(value, old, may_resize);
    const Node* node = &written;
    for (auto found = views_.find(node); found != views_.end(); found = views_.find(node)) {
      View view = found->second;
      if (view.target && has_trait(*node, Trait::SeesMemory)) {
        value = scatter_into_base(*node, value);
        node = view.base;
        break;
      }
      if (view.target) {
        std::optional<int64_t> item;
        if (builtin_of(*node) == Builtin::GetItem) {
          item = operands(*node)[1].toInt();
          view = views_.at(node = view.parent);
        }
        refuse_if_untraceable(*view.parent);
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
    first_writes_.emplace(node, &call);
    if (Recorder* recorder = Recorder::listening(); node->opcode() == Opcode::Placeholder) {
      input_writes.push_back({node,
                              {.value = recorder->node_of(value),
                               .after = recorder->graph().last(),
                               .module = call.origin.module}});
    }
  }

  /// As `t_` does. Later nodes read this one, so it is a view like any other.
  void run_reshape(const Node& node, const Operator& op, const Operator* twin) {
    const Node* self = node.args().front().node();
    if (twin == nullptr || self == nullptr ||
        (self->opcode() == Opcode::Placeholder && op.path() != "aten.detach_.default"))
      refuse(Reason::NotFunctional, op.path());
    (*this)[node] = call_function(twin, operands(node));
    if (shares_memory((*this)[node], (*this)[*self])) {
      add_view(node, *self, twin);
    } else if (has_other_names(*self)) {
      refuse(Reason::NotFunctional, op.path() + " of a tensor that has a view");
    }
  }

  /// Whether a tensor that a call writes to may share elements with another of its arguments.
  bool overlaps(const Node& node, const std::vector<const Node*>& targets) {
    std::unordered_multimap<const Node*, const Node*> by_base;
    const auto add = [&](const Node* argument) {
      refresh(*argument);
      if ((*this)[*argument].isTensor()) by_base.emplace(&base_of(*argument), argument);
    };
    for (const Argument& argument : node.args()) argument.for_each_node(add);
    for (const Keyword& keyword : node.kwargs()) keyword.value.for_each_node(add);
    return std::ranges::any_of(targets, [&](const Node* target) {
      const auto [first, last] = by_base.equal_range(&base_of(*target));
      return std::count_if(first, last, [&](const auto& other) {
               return spans_may_meet((*this)[*target].toTensor(),
                                     (*this)[*other.second].toTensor());
             }) > 1;
    });
  }

  /// A `_foreach_` operator works through its lists in order, and each turn sees the earlier ones.
  void run_in_turns(const Node& node, const Operator& twin,
                    const std::vector<const Node*>& targets) {
    for (size_t i = 0; i < targets.size(); ++i) {
      Stack arguments = operands(node);
      arguments.resize(twin.schema().arguments().size());
      for (c10::IValue& argument : arguments)
        argument = for_turn(argument, static_cast<int64_t>(i));
      write(node, *targets[i], tensors_in(call_function(&twin, std::move(arguments))).at(0), false);
    }
  }

  void run_write(const Node& node, const Operator& op) {
    const Operator* twin = functional_twin(op);
    if (op.path() == "aten.set_data.default" || op.path().starts_with("aten.set_."))
      refuse(Reason::NotFunctional, op.path());
    if (op.handle().hasTag(at::Tag::inplace_view)) return run_reshape(node, op, twin);

    const std::vector<const Node*> targets = written_by(node);
    const bool has_out = std::ranges::any_of(op.schema().arguments(), &c10::Argument::is_out);
    if (overlaps(node, targets)) {
      if (twin != nullptr && op.path().starts_with("aten._foreach_"))
        return run_in_turns(node, *twin, targets);
      if (!op.path().starts_with("aten.") || (targets.size() > 1 && !has_out))
        refuse(Reason::NotFunctional, op.path() + ", whose arguments share their memory,");
    }
    const Stack given = operands(node);
    std::vector<at::Tensor> values;
    const c10::IValue result = draws(node)       ? call_random(op, twin, given, values)
                               : twin != nullptr ? call_twin(op, *twin, given, values)
                                                 : call_on_clones(op, given, values);
    TORCH_INTERNAL_ASSERT(values.size() >= targets.size(), "no functional form for ", op.path());
    for (size_t i = 0; i < targets.size(); ++i)
      write(node, *targets[i], values[values.size() - targets.size() + i], has_out);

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
  ska::flat_hash_map<const Node*, const Node*> first_writes_;
  ska::flat_hash_set<const Node*> viewed_;
  /// Bases that may not be written to, each with the subject of the refusal.
  ska::flat_hash_map<const Node*, std::string_view> untraceable_;
  /// For a write with several results, the node that each one is, or null.
  ska::flat_hash_map<const Node*, std::vector<const Node*>> written_;
};

/// The other state that shares memory with an input. Tied weights are one tensor, and do not count.
std::vector<size_t> sharers_of(size_t input, std::span<const at::Tensor> state) {
  std::vector<size_t> found;
  for (size_t i = 0; input < state.size() && i < state.size(); ++i) {
    if (is_plain(state[i]) && is_plain(state[input]) && !state[i].is_same(state[input]) &&
        spans_may_meet(state[i], state[input]))
      found.push_back(i);
  }
  return found;
}

/// A write to one input shows in another that shares its memory, as after `self.a = self.b`. New
/// values cannot do that.
void refuse_shared_writes(const Program& program, std::span<const at::Tensor> state,
                          const Functionalizer& values) {
  const auto refuse_at = [](const Node* write, const std::string& subject) {
    if (write != nullptr) throw Refusal(Reason::NotFunctional, subject, write->origin);
  };
  const Node* write_to_state = nullptr;
  std::vector<const Node*> bases;  // The memory that each input stands for after the call.
  ska::flat_hash_set<const Node*> shared;
  for (size_t i = 0; i < program.inputs.size(); ++i) {
    const Program::Input& input = program.inputs[i];
    const Node* write = values.first_write_to(*input.placeholder);
    bases.push_back(input.placeholder);
    if (write != nullptr && input.kind != InputKind::User) write_to_state = write;
    if (write == nullptr && program.updates.empty()) continue;
    for (const size_t other : sharers_of(i, state)) {
      shared.insert(input.placeholder);
      if (program.inputs[other].placeholder->uses().empty()) continue;
      refuse_at(write, c10::str("the write to '", input.path, "', which shares its memory with '",
                                program.inputs[other].path, "',"));
    }
  }
  for (size_t i = 0; i < program.updates.size(); ++i) {
    const Node* value = results_of(*program.graph)[i].node();
    if (!program.updates[i].in_place && value != nullptr)
      bases[program.updates[i].input] = &values.base_of(*value);
  }
  for (const auto& [input, in_place] : program.updates) {
    const Node* base = bases[input];
    const bool joins = std::ranges::count(bases, base) > 1 || shared.count(base) > 0 ||
                       shared.count(program.inputs[input].placeholder) > 0;
    if (in_place || !joins) continue;
    const std::string subject = c10::str("this write, after '", program.inputs[input].path,
                                         "' is assigned memory that is shared,");
    // Rebinding may pass the shared memory on to any other state.
    refuse_at(write_to_state, subject);
    if (base->opcode() == Opcode::Placeholder) refuse_at(values.first_write_to(*base), subject);
  }
}

/// A preserved submodule cannot hand the new value of its state to the root. So the writes to such
/// state become assignments, which `unflatten` makes where they were.
void add_assignments(const Program& source, const Functionalizer& values, Program& program) {
  if (std::ranges::count(program.calls, nullptr, &Program::SubmoduleCall::after) > 0) return;
  ska::flat_hash_set<const ModuleCall*> preserved;
  for (const Program::SubmoduleCall& call : program.calls) {
    if (call.preserved) preserved.insert(call.module.get());
  }
  ska::flat_hash_set<const Node*> hidden;
  for (const auto& [input, write] : values.input_writes) {
    for (const ModuleCall* call = write.module.get(); call != nullptr; call = call->caller.get()) {
      if (preserved.count(call) > 0) hidden.insert(input);
    }
  }
  const auto is_rebound = [&](size_t input) {
    return std::ranges::count(source.updates, input, &Program::Update::input) > 0;
  };
  const auto position = [&](const Node* node) { return program.graph->position(*node); };
  for (auto [input, write] : values.input_writes) {
    write.input = std::ranges::find(source.inputs, input, &Program::Input::placeholder) -
                  source.inputs.begin();
    if (hidden.count(input) == 0 || write.input >= source.state_count() || write.value == nullptr ||
        write.value->erased() || is_rebound(write.input))
      continue;
    if (write.after->erased()) write.after = write.after->previous();
    write.calls_before = std::ranges::count_if(program.calls, [&](const auto& call) {
      return position(call.after) < position(write.after);
    });
    const auto later = std::ranges::find_if(program.assignments, [&](const auto& other) {
      return position(other.after) > position(write.after);
    });
    program.assignments.insert(later, write);
  }
}

/// The graph must have been through `decompose`, so that schemas tell what writes.
Retraced functionalize(const Program& program, std::span<const at::Tensor> state, Host& language) {
  Functionalizer values;
  const auto add_updates = [&](Stack& results, std::vector<Program::Update>& updates) {
    refuse_shared_writes(program, state, values);
    for (size_t i = 0; i < program.inputs.size(); ++i) {
      const Node& input = *program.inputs[i].placeholder;
      if (!values.has_changed(input) || std::ranges::count(updates, i, &Program::Update::input) > 0)
        continue;
      results.insert(results.begin() + std::ssize(updates), values[input]);
      updates.push_back({i, /*in_place=*/true});
    }
  };
  Retraced result = Retracer(program, language).run(values, add_updates);
  add_assignments(program, values, result.program);
  return result;
}

}  // namespace

Retraced make_functional(const Program& program, std::span<const at::Tensor> state,
                         DecompositionTable& table, Host& language) {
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
    const Graph& graph = *result.program.graph;
    result.program.sensitivity.strides |=
        any_node(graph, [](const Node& node) { return writes(node) && draws(node); }) &&
        draws_depend_on_layout(graph);
    take(functionalize(result.program, state, language));
    take(decompose(result.program, table, language));
  }
  return result;
}

}  // namespace fxx
