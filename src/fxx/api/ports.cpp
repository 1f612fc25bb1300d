#include "fxx/api/ports.h"

#include <algorithm>
#include <ranges>

#include "fxx/archive/json.h"
#include "fxx/archive/leaf_names.h"
#include "fxx/interpreter/conditions.h"
#include "fxx/ir/print.h"
#include "fxx/passes/alternatives.h"
#include "fxx/passes/effects.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

using archive::Json;
using Names = std::vector<std::string>;

Port::Size size_of(const c10::SymInt& size) {
  const Expr* expr = original_expr_of(size);
  if (expr == nullptr) return {size.expect_int()};
  return {expr->example.value_or(expr->typical).toLong(), expr->str()};
}

Port port_of(const Argument& value) {
  const Node* node = value.node();
  if (node == nullptr) return {.constant = value.constant() ? *value.constant() : c10::IValue()};
  if (const c10::Scalar* number = node->value.number())
    return {.kind = Port::Kind::Number, .dtype = number->type()};
  const TensorSpec* spec = node->value.tensor();
  if (spec == nullptr) return {};
  Port port{.kind = Port::Kind::Tensor, .dtype = spec->dtype};
  std::ranges::transform(spec->sizes, std::back_inserter(port.sizes), size_of);
  return port;
}

std::vector<Port> ports_of(std::span<const Argument> values, Names names) {
  if (names.size() != values.size())
    throw archive::Error("its containers have ", names.size(), " leaves for ", values.size(),
                         " values");
  std::vector<Port> ports;
  for (size_t i = 0; i < values.size(); ++i)
    ports.emplace_back(port_of(values[i])).name = std::move(names[i]);
  return ports;
}

Json tree_of(const c10::IValue& value, Stack& leaves) {
  Json tree = {{"type", nullptr}, {"context", nullptr}, {"children_spec", Json::array()}};
  Json& children = tree["children_spec"];
  if (value.isTuple() || value.isList()) {
    for (const c10::IValue& item : elements_of(value)) children.push_back(tree_of(item, leaves));
    tree["type"] = value.isTuple() ? "builtins.tuple" : "builtins.list";
    tree["context"] = "null";
  } else if (value.isGenericDict()) {
    Json keys = Json::array();
    for (const auto& entry : value.toGenericDict()) {
      const c10::IValue& key = entry.key();
      if (!key.isString() && !key.isInt())
        throw Error(Error::Kind::Capture, "the keys of a result must be strings or integers");
      keys.push_back(key.isInt() ? Json(key.toInt()) : Json(key.toStringRef()));
      children.push_back(tree_of(entry.value(), leaves));
    }
    tree["type"] = "builtins.dict";
    tree["context"] = keys.dump();
  } else {
    leaves.push_back(value);
  }
  return tree;
}

}  // namespace

std::vector<bool> written_inputs(const Program& program) {
  std::vector<bool> is_written(program.inputs.size());
  EffectAnalysis effects;
  for (size_t v = 0; v <= program.alternatives.size(); ++v) {
    const Program& variant = variant_of(program, v);
    const std::vector<bool> nodes =
        effects.written_nodes(*variant.graph, /*unknown_calls_write=*/false);
    for (size_t i = 0; i < is_written.size(); ++i)
      is_written[i] = is_written[i] || nodes[variant.inputs[i].placeholder->id()];
    for (const Program::Update& update : variant.updates) is_written[update.input] = true;
  }
  return is_written;
}

std::vector<Port> input_ports(const archive::Package& package) {
  Arguments values;
  const Program& program = most_general(package.program);
  for (const Program::Input& input : std::span(program.inputs).subspan(program.state_count()))
    values.push_back(input.fixed.value_or(const_cast<Node*>(input.placeholder)));
  return ports_of(values, archive::input_names(package.format, package.argument_names));
}

std::vector<Port> output_ports(const archive::Package& package) {
  const Program& program = most_general(package.program);
  return ports_of(std::span(results_of(*program.graph)).subspan(program.updates.size()),
                  archive::output_names(package.format));
}

std::string Port::str() const {
  if (kind == Kind::Constant) return name + " = " + format_argument(constant);
  const std::string type = dtype_name(dtype);
  std::string head = name + ": " + type.substr(type.find('.') + 1);
  if (kind == Kind::Number) return head;
  Names parts;
  for (const Size& size : sizes)
    parts.push_back(size.expression.empty() ? std::to_string(size.value) : size.expression);
  return head + enclose(Sequence::Kind::List, parts);
}

std::string list_ports(const std::vector<Port>& ports) {
  constexpr size_t kMostShown = 6;
  Names parts;
  for (const Port& port : ports | std::views::take(kMostShown)) parts.push_back(port.str());
  if (ports.size() > kMostShown)
    parts.push_back(c10::str("and ", ports.size() - kMostShown, " more"));
  return parts.empty() ? "no inputs" : c10::Join(", ", parts);
}

std::string flatten(const c10::IValue& value, Stack& leaves) {
  return Json::array({1, tree_of(value, leaves)}).dump();
}

}  // namespace fxx
