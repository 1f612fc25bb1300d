#include "fxx/python/export/capture/result_aliases.h"

#include <ranges>

#include "fxx/ir/refusal.h"
#include "fxx/ir/target.h"
#include "fxx/python/convert/values.h"

namespace fxx {

/// Unlike `alias`, it makes no new tensor for autograd.
void ResultAliases::pass_through(const at::Tensor& tensor) {
  call_operator("aten::resolve_neg", {tensor});
}

ResultAliases::Givens ResultAliases::given(const py::tuple& args, py::handle kwargs) const {
  Givens givens;
  const auto add = [&](py::handle value) {
    if (Node* node = is_tensor(value) ? recorder_.node_of(as_tensor(value)) : nullptr)
      givens.push_back({value, node});
  };
  std::ranges::for_each(items_of(args), add);
  if (kwargs) {
    for (const auto [name, value] : borrow<py::dict>(kwargs)) add(value);
  }
  return givens;
}

py::object ResultAliases::separate(py::object result, const Givens& givens) {
  if (PyTuple_CheckExact(result.ptr())) {
    py::list items;
    for (PyObject* item : items_of(result))
      items.append(is_tensor(item) ? separate(borrow(item), givens) : borrow(item));
    return std::ranges::equal(items_of(items), items_of(result)) ? result : py::tuple(items);
  }
  const auto* same =
      std::ranges::find_if(givens, [&](const Given& it) { return it.tensor.is(result); });
  if (same == givens.end() || as_tensor(result).is_neg()) return result;
  const at::Tensor& original = as_tensor(result);
  const bool needs_node = recorder_.node_of(original) == same->node;
  if (needs_node) pass_through(original);
  Node* node = recorder_.node_of(original);
  const at::Tensor alias = recorder_.add_handle(original);
  recorder_.bindings().bind(alias, node);
  recorder_.bindings().bind(original, same->node);
  return aliases_
      .emplace_back(Alias{python_twin(alias, result), result, same->node, node, needs_node})
      .alias;
}

py::handle ResultAliases::original_of(py::handle tensor) const {
  for (const Alias& entry : std::views::reverse(aliases_)) {
    if (entry.alias.is(tensor)) tensor = entry.original;
  }
  return tensor;
}

void ResultAliases::note_key(py::handle tensor) {
  const auto [entry, is_new] = keys_.try_emplace(original_of(tensor).ptr(), borrow(tensor));
  if (!entry->second.is(tensor))
    refuse(
        Reason::UnsupportedCall,
        "a dict or set with both a tensor and what contiguous() or a submodule made of it as keys");
}

void ResultAliases::finish(Program& program) {
  Graph& graph = recorder_.graph();
  ska::flat_hash_map<const Node*, Node*> merged;
  const auto survivor = [&](Node* node) { return merged.count(node) > 0 ? merged.at(node) : node; };
  for (const auto& [alias, original, old_argument, result, has_own_node] : aliases_) {
    Node* argument = survivor(old_argument);
    bool is_read_later = false;
    for (const Use& use : argument->uses()) is_read_later |= use.user->id() > result->id();
    if (is_read_later || !has_own_node) continue;
    program.measured[argument->id()] =
        program.measured[argument->id()] || program.measured[result->id()];
    merged.emplace(result, argument);
    graph.replace_uses(*result, argument);
    graph.erase(*result);
  }
  if (merged.empty()) return;
  for (Program::SubmoduleCall& call : program.calls) {
    for (Arguments* values : {&call.inputs, &call.outputs}) {
      for (Argument& value : *values) value.substitute(survivor);
    }
  }
  for (Program::Assignment& assignment : program.assignments)
    assignment.value = survivor(const_cast<Node*>(assignment.value));
}

}  // namespace fxx
