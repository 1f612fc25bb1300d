#include "fxx/archive/graph_reader.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "fxx/ir/regions.h"
#include "fxx/ir/words.h"

namespace fxx::archive {
namespace {

/// Nothing unless `tag` is that of a symbolic number.
std::optional<NumberKind> symbolic_kind(std::string_view tag) {
  if (tag == "as_sym_int") return NumberKind::Int;
  if (tag == "as_sym_bool") return NumberKind::Bool;
  return tag == "as_sym_float" ? std::optional(NumberKind::Float) : std::nullopt;
}

/// The name in a reference to a tensor or to a symbolic number, or null for anything else.
const std::string* name_in(const Json& reference) {
  const auto& [tag, value] = Choice(reference);
  if (tag == "as_tensor") return &text(field(value, "name"));
  const Json* name = symbolic_kind(tag) ? optional_field(value, "as_name") : nullptr;
  return name != nullptr ? &text(*name) : nullptr;
}

const Operator& operator_named(std::string_view target) {
  const std::string_view path = target.substr(std::string_view("torch.ops.").size());
  const size_t first = path.find('.');
  const size_t last = path.rfind('.');
  const std::string_view overload = path.substr(last + 1);
  const auto handle =
      first == last
          ? std::nullopt
          : c10::Dispatcher::singleton().findSchema(
                {c10::str(path.substr(0, first), "::", path.substr(first + 1, last - first - 1)),
                 overload == "default" ? "" : std::string(overload)});
  if (!handle) {
    throw Error(
        "it calls ", target,
        path.starts_with("higher_order")
            ? ", which fxx does not support"
            : ", which is not defined here. If it is a custom operator, import its library first");
  }
  return Operator::of(*handle);
}

std::optional<Builtin> control_flow_named(std::string_view target) {
  if (!target.starts_with("torch.ops.higher_order")) return std::nullopt;
  for (auto i = static_cast<size_t>(Builtin::Cond); i < kBuiltinCount; ++i) {
    if (target_of(static_cast<Builtin>(i)) == target) return static_cast<Builtin>(i);
  }
  return std::nullopt;
}

/// Whether an argument can be what a schema asks for. Kernels rely on that.
bool fits(const Argument& argument, const c10::Type& type) {
  using Kind = c10::TypeKind;
  const c10::IValue* value = argument.constant();
  const Node* node = argument.node();
  const Kind kind = type.kind();
  if (kind == Kind::AnyType) return true;
  if (value != nullptr && value->isNone())
    return kind == Kind::OptionalType || kind == Kind::TensorType;
  if (kind == Kind::OptionalType) return fits(argument, *type.containedType(0));
  if (const Sequence* sequence = argument.sequence()) {
    return kind == Kind::ListType &&
           std::ranges::all_of(sequence->items, [&](const Argument& item) {
             return fits(item, *type.containedType(0));
           });
  }
  if (node != nullptr && node->value.tensor() != nullptr) return kind == Kind::TensorType;
  if (node != nullptr && node->value.number() == nullptr) return kind == Kind::TensorType;
  if (value != nullptr && value->isString()) return kind == Kind::StringType;
  if (value != nullptr && value->isDevice()) return kind == Kind::DeviceObjType;
  return kind != Kind::ListType && kind != Kind::StringType && kind != Kind::DeviceObjType;
}

/// Python's bindings take an int for a float, and one size for all dimensions.
Argument coerced(Argument argument, const c10::Argument& formal) {
  const c10::Type* type = formal.type().get();
  if (type->kind() == c10::TypeKind::OptionalType) type = type->containedType(0).get();
  const bool is_list = type->kind() == c10::TypeKind::ListType;
  const c10::TypeKind kind = is_list ? type->containedType(0)->kind() : type->kind();
  const auto coerce = [&](Argument& item) {
    const c10::IValue* value = item.constant();
    if (value == nullptr || (!value->isInt() && !value->isBool())) return;
    const c10::Scalar number = value->toScalar();
    if (kind == c10::TypeKind::FloatType) item = c10::IValue(number.toDouble());
    if (kind == c10::TypeKind::BoolType) item = c10::IValue(number.toBool());
    if (kind == c10::TypeKind::IntType) item = c10::IValue(number.toLong());
  };
  if (is_list && formal.N() && argument.constant() != nullptr && argument.constant()->isInt())
    argument = Sequence{Sequence::Kind::List, Arguments(formal.N().value_or(1), argument)};
  if (auto* sequence = std::get_if<Sequence>(&argument))
    std::ranges::for_each(sequence->items, coerce);
  coerce(argument);
  return argument;
}

}  // namespace

Argument GraphReader::named(const std::string& name) const {
  for (const auto* table : {&named_, &in_blocks_}) {
    if (const auto found = table->find(name); found != table->end()) return found->second;
  }
  throw Error("it reads '", name, "', which nothing before has defined");
}

void GraphReader::define(const std::string& name, Argument value) {
  if (!named_.emplace(name, std::move(value)).second) throw Error("it defines '", name, "' twice");
}

Value GraphReader::value_of(const Json& reference) {
  const std::string* name = name_in(reference);
  if (name == nullptr) return {};
  const std::string& tag = Choice(reference).tag;
  const std::string table = tag.substr(std::string_view("as_").size()) + "_values";
  const Json* described = optional_field(field(json_, table), *name);
  if (described == nullptr) throw Error("it does not describe '", *name, "'");
  const std::optional<NumberKind> kind = symbolic_kind(tag);
  return kind ? Value(values_.number(*described, *kind)) : Value(values_.tensor(*described));
}

Argument GraphReader::element(std::string_view tag, const Json& json) {
  if (tag == "none") return {};
  if (tag == "tensor") return named(text(field(json, "name")));
  if (tag == "name") return named(text(json));
  if (tag == "int") return c10::IValue(integer(json));
  if (tag == "float") return c10::IValue(real(json));
  if (tag == "bool") return c10::IValue(flag(json));
  if (tag == "string") return c10::IValue(text(json));
  if (tag == "device") return c10::IValue(device(json));
  if (tag == "scalar_type") return decode<c10::ScalarType>(json);
  if (tag == "layout") return decode<c10::Layout>(json);
  if (tag == "memory_format") return decode<c10::MemoryFormat>(json);
  if (tag == "complex")
    return c10::IValue(c10::complex<double>(real(field(json, "real")), real(field(json, "imag"))));
  if (tag == "graph") return subgraph(json);
  if (Words("sym_int sym_bool sym_float optional_tensor").contains(tag)) return argument(json);

  std::string item(tag.substr(0, tag.size() - 1));
  if (tag == "nested_tensors") item = "tensors";
  if (tag == "mixed") item = "optional_tensor";
  if (tag.ends_with("_lists")) item = c10::str(tag.substr(0, tag.find('_')), 's');
  if (!json.is_array() || (!tag.ends_with('s') && tag != "mixed"))
    throw Error("it has an argument of the unsupported kind '", tag, "'");
  Sequence list{Sequence::Kind::List, {}};
  for (const Json& entry : items(json)) {
    // A list of scalars goes by its widest kind, but each is spelled as what it is.
    const bool is_number = item == "int" || item == "float";
    list.items.push_back(element(is_number && entry.is_boolean()          ? "bool"
                                 : is_number && entry.is_number_integer() ? "int"
                                                                          : std::string_view(item),
                                 entry));
  }
  return list;
}

Argument GraphReader::argument(const Json& json) {
  const auto& [tag, value] = Choice(json);
  return element(std::string_view(tag).substr(tag.starts_with("as_") ? 3 : 0), value);
}

Argument GraphReader::subgraph(const Json& json) {
  const Json& described = field(json, "graph");
  auto body = std::make_shared<Graph>();
  GraphReader reader(described, *body, values_, origins_);
  for (const Json& input : items(field(described, "inputs"))) reader.add_input(input, "constant");
  body->output(reader.add_nodes());
  Node* node =
      add_subgraph(graph_, Name::parse(text(field(json, "name"))).stem.text(), std::move(body));
  node->origin = origin_;
  return node;
}

Node* GraphReader::add_input(const Json& input, const std::string& name) {
  const std::string* own = name_in(input);
  Node* node = graph_.placeholder(own != nullptr ? *own : name);
  node->value = value_of(input);
  define(own != nullptr ? *own : node->name().str(), node);
  return node;
}

Node* GraphReader::call(Target target, Arguments args) {
  Node* node = graph_.call(std::move(target), std::move(args));
  node->origin = origin_;
  return node;
}

Node* GraphReader::add_operator(const Operator& op, const Json& inputs, Name name) {
  const std::vector<c10::Argument>& formals = op.schema().arguments();
  Arguments args;
  Keywords kwargs;
  for (const Json& input : items(inputs)) {
    const std::string& key = text(field(input, "name"));
    const auto formal = std::ranges::find(formals, key, &c10::Argument::name);
    if (formal == formals.end()) throw Error(op.path(), " has no argument '", key, "'");
    Argument value = coerced(argument(field(input, "arg")), *formal);
    if (!fits(value, *formal->type()))
      throw Error("the argument '", key, "' of ", op.path(), " has the wrong type");
    if (!formal->kwarg_only() && formal - formals.begin() == std::ssize(args)) {
      args.push_back(std::move(value));
    } else {
      kwargs.push_back({key, std::move(value)});
    }
  }
  return graph_.create(Opcode::CallFunction, name, &op, std::move(args), std::move(kwargs));
}

Node* GraphReader::add_call(const std::string& target, const Json& inputs, Name name) {
  const std::optional<Builtin> flow = control_flow_named(target);
  if (!flow && target.starts_with("torch.ops."))
    return add_operator(operator_named(target), inputs, name);
  Arguments args;
  for (const Json& input : items(inputs)) args.push_back(argument(field(input, "arg")));
  if (!flow) return add_arithmetic(graph_, values_.pool(), origin_, target, args, name);

  if (args.size() != info(*flow).arity)
    throw Error("it calls ", target, " with the wrong arguments");
  for (Argument& arg : args) {
    if (auto* operands = std::get_if<Sequence>(&arg)) operands->kind = Sequence::Kind::Tuple;
  }
  return graph_.create(Opcode::CallFunction, name, *flow, std::move(args));
}

/// The nodes of a block join this graph, between the two that change the mode.
void GraphReader::add_block(const Json& json, bool is_autocast) {
  const Json::array_t& inputs = items(field(json, "inputs"));
  const size_t settings = is_autocast ? 4 : 1;
  if (inputs.size() <= settings) throw Error("a block of grad mode or autocast has no graph");
  const auto given = [&](size_t i) { return argument(field(inputs[i], "arg")); };
  const auto is = [](const Argument& a, bool (c10::IValue::*test)() const) {
    return a.constant() && (a.constant()->*test)();
  };
  if (!is(given(is_autocast ? 2 : 0), &c10::IValue::isBool) ||
      (is_autocast && !is(given(0), &c10::IValue::isString)))
    throw Error("a block of grad mode or autocast has the wrong arguments");
  Arguments setting = {given(0)};
  if (is_autocast) {
    // Without a dtype, autocast takes the device's own.
    const bool is_cpu = setting[0].constant()->toStringView() == "cpu";
    const Argument dtype = is(given(1), &c10::IValue::isNone)
                               ? Argument(is_cpu ? c10::kBFloat16 : c10::kHalf)
                               : given(1);
    setting.push_back(given(2).constant()->toBool() ? dtype : Argument());
  }
  Node* entry =
      call(&Operator::named(is_autocast ? "fxx::enter_autocast" : "fxx::enter_grad_mode"), setting);
  entry->value = Value(c10::Scalar(0));

  const Json& described = field(field(field(inputs[settings], "arg"), "as_graph"), "graph");
  const Json::array_t& parameters = items(field(described, "inputs"));
  if (parameters.size() != inputs.size() - settings - 1)
    throw Error("a block gets the wrong number of arguments");
  GraphReader inner(described, graph_, values_, origins_);
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (const std::string* name = name_in(parameters[i]))
      inner.define(*name, given(settings + 1 + i));
  }
  const Arguments results = inner.add_nodes();
  const Json::array_t& outputs = items(field(json, "outputs"));
  if (outputs.size() > results.size()) throw Error("a block has too few results");
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (const std::string* name = name_in(outputs[i])) define(*name, results[i]);
  }
  in_blocks_.merge(inner.named_);
  in_blocks_.merge(inner.in_blocks_);

  setting.back() = entry;
  if (!entry->origin.module) entry->origin = entry->next()->origin;
  origin_ = entry->origin;
  call(&Operator::named(is_autocast ? "fxx::exit_autocast" : "fxx::exit_grad_mode"),
       std::move(setting));
}

void GraphReader::bind(Node& node, const Json& output) {
  if (const auto& [tag, value] = Choice(output); tag == "as_tensors")
    return bind_items(node, items(value), true);
  node.value = value_of(output);
  if (const std::string* name = name_in(output)) define(*name, &node);
}

void GraphReader::bind_items(Node& node, const Json::array_t& outputs, bool are_tensors) {
  std::vector<Value> values;
  for (const Json& given : outputs) {
    const Json wrapped = are_tensors ? Json{{"as_tensor", given}} : Json();
    const Json& output = are_tensors ? wrapped : given;
    const std::string* name = name_in(output);
    Node* item =
        graph_.create(Opcode::CallFunction, Name::parse(name != nullptr ? *name : "getitem"),
                      Builtin::GetItem, {&node, c10::IValue(std::ssize(values))});
    item->origin = origin_;
    bind(*item, output);
    values.push_back(item->value);
  }
  node.value = Value(std::move(values));
}

void GraphReader::add_node(const Json& json) {
  origin_ = origins_.origin(field(json, "metadata"));

  const Json* exact = optional_field(json, "fxx");
  if (const Json* original = exact != nullptr ? optional_field(*exact, "same_as") : nullptr)
    return define(text(field(json, "name")), named(text(*original)));
  const Json& spelling = exact != nullptr ? *exact : json;
  const std::string& target = text(field(spelling, "target"));
  if (target == kGradBlock || target == kAutocastBlock)
    return add_block(json, target == kAutocastBlock);

  const Json::array_t& outputs = items(field(json, "outputs"));
  const Json* given = optional_field(json, "name");
  const std::string* name = given                 ? &text(*given)
                            : outputs.size() == 1 ? name_in(outputs[0])
                                                  : nullptr;
  Node& node =
      *add_call(target, field(spelling, "inputs"), Name::parse(name != nullptr ? *name : "call"));
  node.origin = origin_;
  const Operator* op = operator_of(node);
  const size_t count = op != nullptr ? op->schema().returns().size() : outputs.size();
  if (count == 0) return;
  if (count != outputs.size())
    throw Error("a call of ", target, " has ", outputs.size(), " results");
  const bool is_tuple =
      op != nullptr ? count > 1 : is_control_flow(builtin_of(node).value_or(Builtin::Add));
  if (is_tuple) return bind_items(node, outputs, false);
  bind(node, outputs[0]);
}

Arguments GraphReader::add_nodes() {
  for (const Json& node : items(field(json_, "nodes"))) add_node(node);
  Arguments results;
  for (const Json& result : items(field(json_, "outputs"))) results.push_back(argument(result));
  return results;
}

}  // namespace fxx::archive
