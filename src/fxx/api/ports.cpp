#include "fxx/api/ports.h"

#include <algorithm>
#include <set>

#include "fxx/archive/json.h"
#include "fxx/ir/print.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

using archive::children_of;
using archive::Json;
using Names = std::vector<std::string>;

/// The keys of a dict or the fields of a class if the file has them, and otherwise indices.
Names keys_of(const Json& tree) {
  const Json* own = archive::optional_field(tree, "fxx");
  const Json* context = own != nullptr ? archive::optional_field(*own, "fields") : nullptr;
  if (context == nullptr) context = archive::optional_field(tree, "context");
  Json parsed;
  if (context != nullptr && context->is_string() && archive::text(*context).starts_with('[')) {
    parsed = archive::parse_json(archive::text(*context));
    context = !parsed.empty() && parsed[0].is_array() ? &parsed[0] : &parsed;
  }
  const size_t count = children_of(tree).size();
  const bool has_keys = context != nullptr && context->is_array() && context->size() == count;
  Names keys;
  for (size_t i = 0; i < count; ++i) {
    const Json key = has_keys ? (*context)[i] : Json(i);
    keys.push_back(key.is_string() ? archive::text(key) : key.dump());
  }
  return keys;
}

void add_leaf_names(const Json& tree, const std::string& path, Names& names) {
  if (archive::is_leaf(tree)) return names.push_back(path);
  const Names keys = keys_of(tree);
  for (size_t i = 0; i < keys.size(); ++i)
    add_leaf_names(children_of(tree)[i], path + '.' + keys[i], names);
}

/// A file has the tree after the number of its version.
Json tree_in(const std::string& format) {
  Json pair = archive::parse_json(format);
  if (archive::items(pair).size() != 2) throw archive::Error("its containers are malformed");
  return std::move(pair[1]);
}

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
  std::set<std::string> taken;
  for (size_t i = 0; i < values.size(); ++i) {
    while (!taken.insert(names[i]).second) names[i] += '_';
    ports.emplace_back(port_of(values[i])).name = names[i];
  }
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

std::vector<Port> input_ports(const archive::Package& package) {
  const Json tree = tree_in(package.format.arguments);
  if (children_of(tree).size() != 2) throw archive::Error("its containers are malformed");
  Names names;
  const Json::array_t& positional = children_of(children_of(tree)[0]);
  const bool are_named = package.argument_names.size() >= positional.size();
  for (size_t i = 0; i < positional.size(); ++i)
    add_leaf_names(positional[i], are_named ? package.argument_names[i] : c10::str("args.", i),
                   names);
  const Json& named = children_of(tree)[1];
  const Names keywords = keys_of(named);
  for (size_t i = 0; i < keywords.size(); ++i)
    add_leaf_names(children_of(named)[i], keywords[i], names);

  Arguments values;
  const Program& program = package.program;
  for (const Program::Input& input : std::span(program.inputs).subspan(program.state_count()))
    values.push_back(input.fixed.value_or(const_cast<Node*>(input.placeholder)));
  return ports_of(values, std::move(names));
}

std::vector<Port> output_ports(const archive::Package& package) {
  Names names;
  add_leaf_names(tree_in(package.format.result), "output", names);
  const Program& program = package.program;
  return ports_of(std::span(results_of(*program.graph)).subspan(program.updates.size()),
                  std::move(names));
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
  Names parts;
  std::ranges::transform(ports, std::back_inserter(parts), &Port::str);
  return parts.empty() ? "no inputs" : c10::Join(", ", parts);
}

std::string flatten(const c10::IValue& value, Stack& leaves) {
  return Json::array({1, tree_of(value, leaves)}).dump();
}

}  // namespace fxx
