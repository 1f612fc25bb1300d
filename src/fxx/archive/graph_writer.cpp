#include "fxx/archive/graph_writer.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/function_schema.h>
#include <c10/util/overloaded.h>

#include <set>

#include "fxx/ir/print.h"
#include "fxx/passes/effects.h"
#include "fxx/shape/symbolic.h"

namespace fxx::archive {
namespace {

constexpr std::string_view kNone = R"({"as_none":true})";
constexpr std::array<std::string_view, 3> kKindNames = {"bool", "int", "float"};

size_t kind_of(const c10::Scalar& number) {
  return number.isBoolean() ? 0 : number.isFloatingPoint() ? 2 : 1;
}

std::string plain(const c10::Scalar& number) {
  if (number.isBoolean()) return std::string(spell(number.toBool()));
  return number.isFloatingPoint() ? spell(number.toDouble()) : std::to_string(number.toLong());
}

std::string tagged_number(const c10::Scalar& number) {
  return tagged(join("as_", kKindNames.at(kind_of(number))), plain(number));
}

std::string named(const std::string& name) { return tagged("name", quote(name)); }

std::string reference(const std::string& name, const Value& value) {
  if (value.tensor() != nullptr) return tagged("as_tensor", named(name));
  if (value.number() == nullptr) return std::string(kNone);
  return tagged(join("as_sym_", kKindNames.at(kind_of(*value.number()))),
                tagged("as_name", quote(name)));
}

std::string input(std::string_view name, std::string_view argument, bool by_keyword = false) {
  return join(R"({"name":")", name, R"(","arg":)", argument, R"(,"kind":)",
              by_keyword ? "2}" : "1}");
}

std::string constant(const c10::IValue& value) {
  const bool is_default =
      value.isGenerator() && value.toGenerator() == at::detail::getDefaultCPUGenerator();
  if (value.isNone() || is_default) return std::string(kNone);
  if (value.isString()) return tagged("as_string", quote(value.toStringView()));
  if (value.isDevice()) return tagged("as_device", spell(value.toDevice()));
  if (value.isComplexDouble()) {
    const c10::complex<double> number = value.toComplexDouble();
    return tagged("as_complex", join(R"({"real":)", spell(number.real()), R"(,"imag":)",
                                     spell(number.imag()), "}"));
  }
  if (value.isScalar()) return tagged_number(value.toScalar());
  refuse(Reason::NotPortable, value.isPyObject()
                                  ? "the constant " + value.toPyObjectHolder()->toStr()
                                  : "a constant of type " + value.tagKind());
}

const c10::Type* item_type(const c10::Type* type) {
  while (type != nullptr && !type->containedTypes().empty()) type = type->containedTypes()[0].get();
  return type;
}

/// For each result of `whole`, the node that picks it, or null.
std::vector<const Node*> pickers_of(const Node* whole, size_t count) {
  std::vector<const Node*> pickers(count);
  if (whole == nullptr) return pickers;
  for (const Use& use : whole->uses()) {
    const c10::IValue* index =
        builtin_of(*use.user) == Builtin::GetItem ? use.user->args()[1].constant() : nullptr;
    if (index == nullptr || std::exchange(pickers.at(index->toInt()), use.user) != nullptr)
      refuse(Reason::NotPortable,
             "a use of all the results of '" + whole->name().str() + "' at once");
  }
  return pickers;
}

/// PyTorch lacks these operators. It gets the nearest that it has, for the leading arguments.
struct StandIn {
  std::string_view of;
  std::string_view target;
  std::array<std::string_view, 2> inputs;
  std::string_view passing_check;  ///< The name of an input that gets `True`.
};
constexpr auto kStandIns = std::to_array<StandIn>({
    {"fxx.check_layout.default", "aten._assert_tensor_metadata.default", {"a", "stride"}},
    {"fxx.lost_custom_backward.default", "aten.alias.default", {"self"}},
    {"fxx.push_setting.default", "aten._assert_scalar.default", {"assert_msg"}, "self"},
    {"fxx.pop_setting.default", "aten._assert_scalar.default", {"assert_msg"}, "self"},
});

struct ItemKinds {
  size_t tensors = 0;
  size_t nones = 0;
  size_t strings = 0;
  size_t numbers = 0;
  std::set<size_t> number_kinds;
  bool symbolic = false;
};

ItemKinds count_kinds(const Arguments& items) {
  ItemKinds found;
  for (const Argument& item : items) {
    const c10::IValue* value = item.constant();
    const Node* node = item.node();
    found.tensors += node && node->value.tensor() ? 1 : 0;
    found.nones += value && value->isNone() ? 1 : 0;
    found.strings += value && value->isString() ? 1 : 0;
    if (node ? !node->value.number() : !value || !value->isScalar() || value->isComplexDouble())
      continue;
    ++found.numbers;
    found.symbolic = found.symbolic || node != nullptr;
    found.number_kinds.insert(kind_of(node != nullptr ? *node->value.number() : value->toScalar()));
  }
  return found;
}

}  // namespace

bool is_left_out(const Node& node) {
  const Operator* op = operator_of(node);
  return op != nullptr && op->path() == "fxx.get_rng_state.default" && node.uses().empty();
}

std::string GraphWriter::number(const c10::Scalar& value) {
  const Expr* expr = value.isSymbolic() ? Symbolic::of(value).expr() : nullptr;
  if (expr == nullptr) return tagged_number(value);
  if (expr->constant) return tagged_number(*expr->constant);
  const bool has_hint = expr->example && expressions.has_only_inputs(expr);
  return join(R"({"as_expr":{"expr_str":")", expressions.print(expr), R"(","hint":)",
              has_hint ? tagged_number(expr->example.value_or(0)) : "null", "}}");
}

std::string GraphWriter::argument(const Argument& argument, const c10::Type* declared) {
  return argument.visit(c10::overloaded(
      [&](const c10::IValue& value) {
        if (!value.isList()) return constant(value);
        return list({value.toListRef().begin(), value.toListRef().end()}, declared);
      },
      [&](const Sequence& sequence) { return list(sequence.items, declared); },
      [&](Node* node) {
        const auto* body = node->value.graph();
        if (body == nullptr) return reference(node->name().str(), node->value);
        return tagged(
            "as_graph",
            join(R"({"name":)", quote(node->name().str()), R"(,"graph":)",
                 graph(**body, is_loop_condition(*node) ? Role::Bare : Role::Inner), "}"));
      },
      [](c10::ScalarType dtype) { return tagged("as_scalar_type", encode(dtype)); },
      [](c10::Layout layout) { return tagged("as_layout", encode(layout)); },
      [](c10::MemoryFormat format) { return tagged("as_memory_format", encode(format)); }));
}

/// The schema has a tag for each kind of list, and each spells its items in its own way.
std::string GraphWriter::list(const Arguments& items, const c10::Type* declared) {
  const auto [tensors, nones, strings, numbers, kinds, symbolic] = count_kinds(items);
  const auto each = [&](std::string_view tag, const auto& spell) {
    return tagged(tag, list_of(items, spell));
  };
  const auto whole = [&](const Argument& item) { return argument(item); };
  const c10::Type* type = item_type(declared);
  if (items.empty())
    return each(type && type->kind() != c10::TypeKind::TensorType ? "as_ints" : "as_tensors",
                whole);
  if (tensors == items.size())
    return each("as_tensors", [](auto& item) { return named(item.node()->name().str()); });
  if (tensors + nones == items.size()) return each("as_optional_tensors", whole);
  if (strings == items.size())
    return each("as_strings", [](auto& item) { return quote(item.constant()->toStringView()); });
  // PyTorch would make all the numbers of a list alike, so it must fail to read one where that
  // shows.
  const bool is_of_scalars = type != nullptr && type->kind() == c10::TypeKind::NumberType;
  if (numbers != items.size() || (kinds.size() > 1 && is_of_scalars && ints_stay_ints_))
    return each("as_mixed", whole);
  const size_t kind = *kinds.rbegin();
  if (!symbolic)
    return each(join("as_", kKindNames.at(kind), "s"),
                [](auto& item) { return plain(item.constant()->toScalar()); });
  return each(join("as_sym_", kKindNames.at(kind), "s"), [](const Argument& item) {
    return item.node() ? tagged("as_name", quote(item.node()->name().str()))
                       : tagged_number(item.constant()->toScalar());
  });
}

std::string GraphWriter::declare(Body& body, const std::string& name, const Value& value) {
  if (const TensorSpec* spec = value.tensor()) {
    const auto size = [&](const c10::SymInt& n) {
      return n.is_heap_allocated() ? number(n) : tagged("as_int", std::to_string(n.expect_int()));
    };
    body.values[0].add(quote(name), ":", spell(*spec, size));
  } else if (const c10::Scalar* scalar = value.number()) {
    body.values.at(1 + kind_of(*scalar)).add(quote(name), ":", number(*scalar));
  }
  return reference(name, value);
}

std::string GraphWriter::inputs(const Node& node, const Operator* op) {
  ints_stay_ints_ = std::ranges::any_of(node.inputs(), [](const Use& use) {
    const TensorSpec* spec = use.value->value.tensor();
    return spec != nullptr && c10::isIntegralType(spec->dtype, /*includeBool=*/true);
  });
  Items inputs;
  for (size_t i = 0; i < node.args().size(); ++i) {
    const c10::Argument* formal = op != nullptr ? &op->schema().arguments().at(i) : nullptr;
    inputs.add(input(formal ? formal->name() : "",
                     argument(node.args()[i], formal ? formal->type().get() : nullptr)));
  }
  for (const auto& [name, value] : node.kwargs()) inputs.add(input(name, argument(value), true));
  return inputs.list();
}

/// Each of several results has a name, which is that of the node that picks it.
std::string GraphWriter::items(Body& body, const Node* whole, const std::string& stem,
                               const std::vector<Value>& parts, bool is_list) {
  const std::vector<const Node*> pickers = pickers_of(whole, parts.size());
  Items items;
  for (size_t i = 0; i < parts.size(); ++i) {
    const std::string name =
        pickers[i] != nullptr ? pickers[i]->name().str() : c10::str(stem, "_unused_", i);
    if (const std::vector<Value>* nested = parts[i].items()) {
      items.add(this->items(body, pickers[i], name, *nested, true));
    } else {
      const std::string declared = declare(body, name, parts[i]);
      items.add(is_list ? named(name) : declared);
    }
  }
  return is_list ? tagged("as_tensors", items.list()) : items.list();
}

std::string GraphWriter::outputs(Body& body, const Node& node) {
  const std::vector<Value>* values = node.value.items();
  const Operator* op = operator_of(node);
  if (op != nullptr && op->schema().returns().empty()) return "[]";
  if (values == nullptr) return join("[", declare(body, node.name().str(), node.value), "]");
  const bool is_list = op != nullptr && op->schema().returns().size() == 1;
  const std::string text = items(body, &node, node.name().str(), *values, is_list);
  return is_list ? join("[", text, "]") : text;
}

void GraphWriter::add_node(Body& body, const Node& node) {
  const Operator* op = operator_of(node);
  const std::optional<Builtin> builtin = builtin_of(node);
  if (node.value.graph() != nullptr || builtin == Builtin::GetItem || is_left_out(node)) return;
  const RefusalLog where([&] { return node.origin; });
  if (op == nullptr && !builtin)
    refuse(Reason::NotPortable, "the call of " + qualified_name(node.target()));

  std::string call = join(R"("target":")", builtin ? target_of(*builtin) : qualified_name(op),
                          R"(","inputs":)", inputs(node, op));
  const auto* stand_in =
      std::ranges::find(kStandIns, op != nullptr ? op->path() : "", &StandIn::of);
  if (stand_in != kStandIns.end()) {
    Items leading;
    if (!stand_in->passing_check.empty())
      leading.add(input(stand_in->passing_check, argument(c10::IValue(true)), false));
    for (size_t i = 0; i < stand_in->inputs.size() && !stand_in->inputs.at(i).empty(); ++i)
      leading.add(input(stand_in->inputs.at(i),
                        argument(node.args().at(i), c10::IntType::get().get()), i > 0));
    call = join(R"("target":"torch.ops.)", stand_in->target, R"(","inputs":)", leading.list(),
                R"(,"fxx":{)", call, "}");
  }
  body.nodes.add(
      "{", call, R"(,"outputs":)", outputs(body, node), R"(,"metadata":)",
      origins.metadata(node.origin),
      builtin && is_control_flow(*builtin) ? R"(,"is_hop_single_tensor_return":false)" : "",
      R"(,"name":)", quote(node.name().str()), "}");
}

/// PyTorch has a block of grad mode or autocast as a call of a graph.
void GraphWriter::add_block(Body& body, const Node& entry, Nodes nodes) {
  if (nodes.empty()) return;
  const ska::flat_hash_set<const Node*> inside(nodes.begin(), nodes.end());
  std::vector<Node*> operands;
  Region{{nodes.begin(), nodes.end()}}.collect_inputs({}, operands);
  Arguments results;
  Items outputs;
  for (Node* node : nodes) {
    bool escapes = false;
    for (const Use& use : node->uses()) escapes = escapes || inside.count(use.user) == 0;
    if (!escapes) continue;
    if (changes_mode(*node))
      refuse(Reason::NotPortable, "a block of grad mode or autocast that overlaps another");
    results.emplace_back(node);
    outputs.add(declare(body, node->name().str(), node->value));
  }
  if (results.empty()) {
    results.emplace_back();
    outputs.add(kNone);
  }

  Items inputs;
  const bool is_autocast = entry.args().size() == 2;
  for (const Argument& setting : entry.args()) inputs.add(input("", argument(setting)));
  if (is_autocast) {
    inputs.add(input("", tagged_number(entry.args()[1].constant() == nullptr)));
    inputs.add(input("", tagged_number(false)));  // Whether it caches its casts.
  }
  const std::string name = c10::str("submod_", blocks_++);
  inputs.add(
      input("", tagged("as_graph", join(R"({"name":")", name, R"(","graph":)",
                                        graph(operands, nodes, results, Role::Inner), "}"))));
  for (Node* operand : operands) inputs.add(input("", argument(operand)));
  body.nodes.add(R"({"target":")", is_autocast ? kAutocastBlock : kGradBlock, R"(","inputs":)",
                 inputs.list(), R"(,"outputs":)", outputs.list(), R"(,"metadata":)",
                 origins.metadata(entry.origin), R"(,"is_hop_single_tensor_return":false,"name":)",
                 quote(entry.name().str()), "}");
}

std::string GraphWriter::result_name(const Node& node) const {
  return node.name().str() + (copied.count(&node) > 0 ? "__copy" : "");
}

std::string GraphWriter::result(const Argument& result) {
  const Node* node = result.node();
  return copied.count(node) > 0 ? reference(result_name(*node), node->value) : argument(result);
}

void GraphWriter::add_copies(Body& body, const Arguments& results) {
  NodeSet done;
  for (const Argument& result : results) {
    const Node* node = result.node();
    if (copied.count(node) == 0 || !done.insert(node).second) continue;
    const std::string name = result_name(*node);
    body.nodes.add(R"({"target":"torch.ops.aten.clone.default","inputs":[)",
                   input("self", argument(result)), R"(],"outputs":[)",
                   declare(body, name, node->value), R"(],"metadata":)",
                   origins.metadata(node->origin), R"(,"name":)", quote(name), R"(,"fxx":)",
                   tagged("same_as", quote(node->name().str())), "}");
  }
}

std::string GraphWriter::graph(Nodes inputs, Nodes nodes, const Arguments& results, Role role) {
  Body body;
  const std::string declared = list_of(inputs, [&](const Node* node) {
    const auto fixed = constants.find(node);
    return fixed != constants.end() ? argument(fixed->second)
                                    : declare(body, node->name().str(), node->value);
  });
  for (size_t i = 0; i < nodes.size(); ++i) {
    const Node& node = *nodes[i];
    if (!changes_mode(node)) {
      add_node(body, node);
      continue;
    }
    // A block that the program never leaves ends with the graph.
    const Nodes rest = nodes.subspan(i + 1);
    const Node* exit = node.uses().empty() ? nullptr : (*node.uses().begin()).user;
    const size_t length = std::ranges::find(rest, exit) - rest.begin();
    const bool ends_graph = rest.empty() || rest.back()->next()->opcode() == Opcode::Output;
    if (length == rest.size() && !ends_graph)
      refuse(Reason::NotPortable, "a block of grad mode or autocast that overlaps another");
    add_block(body, node, rest.first(length));
    i += length + 1;
  }
  if (role == Role::Root) add_copies(body, results);
  const auto spell_result = [&](auto& r) { return role == Role::Root ? result(r) : argument(r); };
  return join(R"({"inputs":)", declared, R"(,"outputs":)", list_of(results, spell_result),
              R"(,"nodes":)", body.nodes.list(), R"(,"tensor_values":)", body.values[0].object(),
              R"(,"sym_bool_values":)", body.values[1].object(), R"(,"sym_int_values":)",
              body.values[2].object(), R"(,"sym_float_values":)", body.values[3].object(),
              R"(,"custom_obj_values":{},"is_single_tensor_return":)", spell(role == Role::Bare),
              "}");
}

std::string GraphWriter::root(const Graph& graph) { return this->graph(graph, Role::Root); }

std::string GraphWriter::graph(const Graph& graph, Role role) {
  std::vector<Node*> inputs;
  std::vector<Node*> nodes;
  for (Node& node : graph.nodes()) {
    if (node.opcode() != Opcode::Output)
      (node.opcode() == Opcode::Placeholder ? inputs : nodes).push_back(&node);
  }
  return this->graph(inputs, nodes, results_of(graph), role);
}

}  // namespace fxx::archive
