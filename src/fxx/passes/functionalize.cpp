// A view remembers the node that it was taken from. A write goes up that chain, through the inverse
// of each view, and gives the base a new value. Views of the base are then taken anew when read.
#include "fxx/passes/functionalize.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "fxx/ir/dispatch.h"
#include "fxx/ir/refusal.h"
#include "fxx/ir/subgraphs.h"
#include "fxx/passes/view_inverses.h"
#include "fxx/runtime/calls.h"
#include "fxx/shape/strides.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

bool writes(const Node& node) {
  const Operator* op = operator_of(node);
  return op != nullptr && op->schema().is_mutable() && !op->path().starts_with("fxx.") &&
         op->path() != "aten.requires_grad_.default" && op->path() != "aten.retain_grad.default";
}

bool is_written(const c10::Argument& formal) {
  return formal.alias_info() != nullptr && formal.alias_info()->isWrite();
}

/// The operator that takes the same arguments, less those for results, and writes to none.
const Operator* functional_twin(const Operator& op) {
  if (!op.path().starts_with("aten.")) return nullptr;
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
    if (is_item ? views_.contains(first) : first && shares_memory((*this)[node], (*this)[*first]))
      add_view(node, *first, node.target());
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
    const Node* base = views_.contains(&parent) ? views_.at(&parent).base : &parent;
    views_.emplace(&node, View{&parent, base, std::move(target), version_of(*base)});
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

  void run_write(const Node& node, const Operator& op) {
    const Operator* twin = functional_twin(op);
    if (op.path() == "aten.set_data.default" || op.path().starts_with("aten.set_."))
      refuse(Reason::NotFunctional, op.path());
    if (op.handle().hasTag(at::Tag::inplace_view)) return run_reshape(node, op, twin);

    const std::vector<c10::Argument>& formals = op.schema().arguments();
    const Stack given = operands(node);
    Stack arguments;
    std::vector<const Node*> targets;
    std::vector<at::Tensor> values;
    for (size_t i = 0; i < formals.size(); ++i) {
      if (twin == nullptr || !formals[i].is_out()) arguments.push_back(given[i]);
      const Argument* argument =
          i < node.args().size() ? &node.args()[i] : find_keyword(node.kwargs(), formals[i].name());
      if (!is_written(formals[i]) || argument == nullptr) continue;
      argument->for_each_node([&](const Node* target) { targets.push_back(target); });
      if (twin != nullptr) continue;
      arguments.back() = map_tensors(
          given[i], [&](const at::Tensor& t) { return values.emplace_back(t.clone()); });
    }
    const c10::IValue result = call_function(twin != nullptr ? twin : &op, std::move(arguments));
    // A twin gives the new values after any results of the operator's own.
    if (twin != nullptr) values = tensors_in(result);
    TORCH_INTERNAL_ASSERT(values.size() >= targets.size(), "no functional form for ", op.path());
    const bool has_out = std::ranges::any_of(formals, &c10::Argument::is_out);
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
  /// For a write with several results, the node that each one is, or null.
  ska::flat_hash_map<const Node*, std::vector<const Node*>> written_;
};

/// The graph must have been through `decompose`, so that schemas tell what writes.
Retraced functionalize(const FlatProgram& program, Host& language) {
  Functionalizer values;
  const auto add_updates = [&](Stack& results, std::vector<FlatProgram::Update>& updates) {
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
  Retraced result = decompose(program, table, language);
  const auto take = [&](Retraced next) {
    result.program = std::move(next.program);
    std::ranges::copy(next.constants, std::back_inserter(result.constants));
  };
  // Each of the two passes may bring in what the other takes out.
  constexpr int kRounds = 2;
  for (int round = 0; round < kRounds && any_node(*result.program.graph, writes); ++round) {
    take(functionalize(result.program, language));
    take(decompose(result.program, table, language));
  }
  return result;
}

}  // namespace fxx
