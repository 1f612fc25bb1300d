#include "fxx/passes/constants.h"

#include <ATen/core/function_schema.h>

#include <algorithm>
#include <cstring>

#include "fxx/interpreter/interpreter.h"
#include "fxx/ops/traits.h"
#include "fxx/passes/dequantization.h"
#include "fxx/passes/effects.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

/// A loop that fills a table would otherwise copy all of it for each row. No later node may read
/// the first argument. Says whether it has run the node.
bool scatter_in_place(Interpreter& values, const Node& node) {
  const std::string_view name = operation_of(node);
  if (name != "select_scatter" && name != "slice_scatter") return false;
  const at::Tensor& whole = values[*node.args()[0].node()].toTensor();
  if (whole.use_count() > 1 || !whole.storage().unique() || !whole.is_non_overlapping_and_dense())
    return false;
  Stack args = values.operands(node);
  const at::Tensor source = args[1].toTensor();
  args.erase(args.begin() + 1);
  const c10::IValue table = args[0];
  const Operator& view =
      Operator::named(name == "select_scatter" ? "aten::select.int" : "aten::slice.Tensor");
  const at::Tensor part = call_function(&view, std::move(args)).toTensor();
  if (!part.sizes().equals(source.sizes()) || part.is_alias_of(source)) return false;
  part.copy_(source);
  values[node] = table;
  return true;
}

/// It frees what nothing else reads. `readers` counts, by id, the users that have not run.
void fold(Interpreter& values, const Node& node, std::vector<size_t>& readers) {
  const Node* first = node.args().empty() ? nullptr : node.args()[0].node();
  if (first == nullptr || readers[first->id()] > 1 || !scatter_in_place(values, node))
    values.run(node);
  for (const Use& use : node.inputs()) {
    if (--readers[use.value->id()] == 0) values[*use.value] = {};
  }
}

bool is_copy(const at::Tensor& a, const at::Tensor& b) {
  return is_plain(a) && is_plain(b) && a.is_cpu() && a.key_set() == b.key_set() &&
         a.dtype() == b.dtype() && a.sizes() == b.sizes() && a.strides() == b.strides() &&
         a.storage_offset() == b.storage_offset() && a.numel() > 0 &&
         std::memcmp(a.const_data_ptr(), b.const_data_ptr(), spanned_bytes(a)) == 0;
}

}  // namespace

at::Tensor GraphWithConstants::find(const Argument& argument) const {
  const auto found = tensors.find(argument.node());
  return found != tensors.end() ? found->second : at::Tensor();
}

Node* GraphWithConstants::add(std::string_view name, const at::Tensor& tensor) {
  Node* input = graph.placeholder(c10::str("c_", name), nullptr);
  input->value = Value(TensorSpec::of(tensor));
  const auto twin =
      std::ranges::find_if(known, [&](auto& other) { return is_copy(other, tensor); });
  tensors.emplace(input, twin != known.end() ? *twin : tensor);
  return input;
}

Node* GraphWithConstants::call_before(Node& place, std::string_view op, Arguments args,
                                      const Value* value) {
  const Inserting before(graph, {&place});
  Node* call = graph.call(&Operator::named(op), std::move(args));
  call->origin = place.origin;
  call->value = value != nullptr ? *value : place.value;
  return call;
}

Argument argument_at(const Node& node, size_t position) {
  if (const Argument* given = given_argument(node, position)) return *given;
  const c10::Argument& formal = operator_of(node)->schema().arguments().at(position);
  return formal.default_value().value_or(c10::IValue());
}

bool is_none(const Argument& argument) {
  const c10::IValue* value = argument.constant();
  return value != nullptr &&
         (value->isNone() || (value->isTensor() && !value->toTensor().defined()));
}

std::vector<bool> find_constants(const Graph& graph, EffectAnalysis& effects,
                                 c10::function_ref<bool(const Node&)> is_constant) {
  const std::vector<bool> written = effects.written_nodes(graph, /*unknown_calls_write=*/true);
  // An attribute may be read through several nodes, and a module may change its own.
  std::vector<std::string> changing;
  for (const Node& node : graph.nodes()) {
    if (node.opcode() == Opcode::GetAttr
            ? written[node.id()]
            : node.opcode() == Opcode::CallModule && !effects.of(node).is_pure())
      changing.push_back(node.path() + '.');
  }
  const auto may_change = [&](const Node& attribute) {
    return std::ranges::any_of(changing, [path = attribute.path() + '.'](auto& prefix) {
      return path.starts_with(prefix);
    });
  };
  std::vector<bool> known(graph.id_limit());
  int depth = 0;  // Of blocks of grad mode and autocast.
  for (const Node& node : graph.nodes()) {
    if (changes_mode(node)) depth += node.uses().empty() ? -1 : 1;
    const bool is_steady = node.is_call() ? depth == 0 && effects.of(node).is_pure()
                           : node.opcode() == Opcode::GetAttr
                               ? !may_change(node)
                               : node.opcode() == Opcode::Placeholder;
    known[node.id()] =
        is_steady && !written[node.id()] &&
        std::ranges::all_of(node.inputs(), [&](auto& use) { return known[use.value->id()]; }) &&
        is_constant(node);
  }
  return known;
}

void fold_constants(GraphWithConstants& program) {
  EffectAnalysis effects;
  Interpreter values;
  std::vector<size_t> readers(program.graph.id_limit());
  for (const Node& node : program.graph.nodes()) readers[node.id()] = node.user_count();
  const std::vector<bool> code_casts = find_code_casts(program.graph);
  const std::vector<bool> known = find_constants(program.graph, effects, [&](const Node& node) {
    if (!node.is_call()) {
      const auto constant = program.tensors.find(&node);
      if (constant != program.tensors.end()) values[node] = constant->second;
      return constant != program.tensors.end();
    }
    // The name is empty for a user's operator, which may keep state of its own.
    if (operation_of(node).empty() || code_casts[node.id()]) return false;
    try {
      fold(values, node, readers);
      return true;
    } catch (const c10::Error&) {
      return false;  // Each call will raise it, as the model's does.
    }
  });
  std::vector<Node*> computed;
  for (Node& node : program.graph.nodes()) {
    if (node.is_call() && known[node.id()]) computed.push_back(&node);
  }
  const auto is_unknown = [&](const Use& use) { return !known[use.user->id()]; };
  for (Node* node : computed) {
    const c10::IValue& value = values[*node];
    if (!value.isTensor() || !value.toTensor().defined() || !is_plain(value.toTensor())) continue;
    for (const Use& use : node->uses()) {
      if (!is_unknown(use)) continue;
      program.graph.replace_uses(*node, program.add(node->name().str(), value.toTensor()));
      break;
    }
  }
}

}  // namespace fxx
