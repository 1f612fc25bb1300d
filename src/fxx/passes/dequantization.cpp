#include "fxx/passes/dequantization.h"

#include <algorithm>

#include "fxx/ir/words.h"
#include "fxx/passes/effects.h"

namespace fxx {
namespace {

bool is_cast(const Node& node) { return Words("to _to_copy").contains(operation_of(node)); }

Node* weight_of(const Node& layer) {
  const std::string_view name = operator_of(layer) != nullptr ? operation_of(layer) : "";
  const size_t position = name == "addmm" ? 2 : 1;
  const bool is_layer = Words("linear mm matmul addmm").contains(name);
  return is_layer && layer.args().size() > position ? layer.args()[position].node() : nullptr;
}

}  // namespace

bool is_whole_dequantization(const Node& node) {
  const Operator* op = operator_of(node);
  return op != nullptr && op->path() == "torchao.dequantize_affine.default";
}

std::vector<Node*> weight_conversion(const Node& layer) {
  constexpr Words kOthers("t transpose permute view reshape sub mul");
  const auto converts = [](const Node* node) {
    return is_cast(*node) || is_whole_dequantization(*node);
  };
  std::vector<Node*> calls;
  Node* node = weight_of(layer);
  while (node != nullptr && operator_of(*node) != nullptr && !node->args().empty() &&
         (converts(node) || kOthers.contains(operation_of(*node)))) {
    calls.push_back(node);
    node = node->args()[0].node();
  }
  if (node == nullptr || node->is_call() || std::ranges::none_of(calls, converts)) return {};
  std::ranges::reverse(calls);
  return calls;
}

std::vector<bool> find_code_casts(const Graph& graph) {
  std::vector<bool> found(graph.id_limit());
  for (const Node& layer : graph.nodes()) {
    for (const Node* call : weight_conversion(layer)) {
      const TensorSpec* source = call->args()[0].node()->value.tensor();
      if (is_cast(*call) && source != nullptr && is_code(source->dtype)) found[call->id()] = true;
    }
  }
  return found;
}

}  // namespace fxx
