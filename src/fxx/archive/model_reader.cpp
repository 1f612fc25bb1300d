// `model.json`: the graph, and what its inputs and results stand for.
#include <ATen/core/function_schema.h>

#include "fxx/archive/graph_reader.h"
#include "fxx/interpreter/executor.h"
#include "fxx/interpreter/size_formula.h"
#include "fxx/ir/refusal.h"
#include "fxx/record/settings.h"

namespace fxx::archive {
namespace {

void check_versions(const Json& model) {
  const Json& version = field(model, "schema_version");
  const int64_t major = integer(field(version, "major"));
  if (major != kSchemaMajor) {
    throw Error("its schema version ", major, '.', integer(field(version, "minor")), " is too ",
                major > kSchemaMajor ? "new" : "old", "; fxx reads version ", kSchemaMajor);
  }
  const Json* opset = optional_field(field(model, "opset_version"), "aten");
  if (opset != nullptr && integer(*opset) > kOpsetVersion)
    throw Error("its ATen operator set version ", integer(*opset), " is too new");
  const Json* extension = optional_field(model, "fxx");
  if (extension != nullptr && integer(field(*extension, "version")) > kExtensionVersion)
    throw Error("a newer version of fxx wrote it, and its format is too new for this one");
}

std::set<std::string, std::less<>> module_paths(const Json& module) {
  std::set<std::string, std::less<>> paths;
  for (const Json& entry : items(field(module, "module_call_graph")))
    paths.insert(text(field(entry, "fqn")));
  return paths;
}

CallFormat format_of(const Json& signature) {
  CallFormat format{text(field(signature, "in_spec")), text(field(signature, "out_spec"))};
  parse_json(format.arguments);
  parse_json(format.result);
  return format;
}

/// PyTorch does not save the mode, but the graph may show it.
std::optional<bool> mode_in(const Graph& graph) {
  std::optional<bool> training;
  for (const Node& node : graph.nodes()) {
    const Operator* op = operator_of(node);
    for (size_t i = 0; op != nullptr && i < node.args().size(); ++i) {
      const std::string& name = op->schema().arguments()[i].name();
      const c10::IValue* value = node.args()[i].constant();
      if ((name != "train" && name != "training") || value == nullptr || !value->isBool()) continue;
      if (training.value_or(value->toBool()) != value->toBool()) return std::nullopt;
      training = value->toBool();
    }
  }
  return training;
}

Condition condition_in(const Json& json) {
  const auto* kind = std::ranges::find(kConditionKinds, text(field(json, "kind")));
  if (kind == kConditionKinds.end()) throw Error("it has a condition that fxx does not know");
  Condition condition{static_cast<Condition::Kind>(kind - kConditionKinds.begin()),
                      integer(field(json, "answer")),
                      {},
                      text(field(json, "line"))};
  for (const Json& subject : items(field(json, "subjects")))
    condition.subjects.push_back(text(subject));
  if (condition.kind == Condition::Kind::Setting) Setting::named(condition.subjects.at(0));
  if (condition.kind == Condition::Kind::SameTensor && condition.subjects.size() != 2)
    throw Error("it compares other than two tensors");
  if (condition.kind == Condition::Kind::IsLeaf && condition.subjects.size() != 1)
    throw Error("it asks whether other than one tensor is a leaf");
  if (condition.kind == Condition::Kind::Attribute && condition.subjects.size() != 3)
    throw Error("it asks for an attribute without a tensor, a name and a value");
  if (condition.kind == Condition::Kind::Size && !is_well_formed(condition.subjects))
    throw Error("it has a malformed question about sizes");
  return condition;
}

bool is_same_input(const Program::Input& a, const Program::Input& b) {
  return a.path == b.path && (a.kind == InputKind::User) == (b.kind == InputKind::User) &&
         a.fixed.has_value() == b.fixed.has_value() &&
         (a.placeholder->value.tensor() == nullptr) == (b.placeholder->value.tensor() == nullptr);
}

class ModelReader {
 public:
  explicit ModelReader(const Json& model)
      : model_(model),
        module_(field(model, "graph_module")),
        values_(model),
        origins_(module_paths(module_)),
        reader_(field(module_, "graph"), *graph_, values_, origins_) {}

  Package read() {
    program_.graph = graph_;
    read_format();
    read_inputs();
    if (const Json* guards = optional_field(model_, "guards_code"))
      add_guards(items(*guards), package_, *graph_, values_);
    graph_->output(reader_.add_nodes());
    read_updates();
    if (const Json* extension = optional_field(model_, "fxx")) {
      read_extension(*extension);
    } else {
      program_.training = mode_in(*graph_);
    }
    read_modules();
    const Executor checked(graph_);
    return std::move(package_);
  }

 private:
  void read_format() {
    const Json::array_t& entries = items(field(module_, "module_call_graph"));
    if (entries.empty() || !text(field(entries[0], "fqn")).empty())
      throw Error("it has no entry for the root module");
    const Json& signature = field(entries[0], "signature");
    package_.format = format_of(signature);
    if (const Json* names = optional_field(signature, "forward_arg_names")) {
      for (const Json& name : items(*names)) package_.argument_names.push_back(text(name));
    }
  }

  void read_inputs() {
    const Json::array_t& specs = items(field(field(module_, "signature"), "input_specs"));
    const Json::array_t& inputs = items(field(field(module_, "graph"), "inputs"));
    if (specs.size() != inputs.size())
      throw Error("its signature has ", specs.size(), " inputs, and its graph ", inputs.size());
    for (size_t i = 0; i < specs.size(); ++i) {
      program_.inputs.push_back(read_input(Choice(specs[i]), inputs[i]));
      if (i > 0 && program_.inputs[i].kind != InputKind::User &&
          program_.inputs[i - 1].kind == InputKind::User)
        throw Error("its state does not come before its other inputs");
    }
    program_.dimensions = values_.end_inputs();
  }

  Program::Input read_input(const Choice& spec, const Json& input) {
    if (spec.tag == "constant_input") {
      const std::string& name = text(field(spec.value, "name"));
      const Argument fixed = reader_.argument(field(spec.value, "value"));
      if (fixed.constant() == nullptr || Choice(input).value.is_structured())
        throw Error("the input '", name, "' is no constant");
      Node* node = reader_.add_input(input, name);
      if (fixed.constant()->isScalar()) node->value = Value(fixed.constant()->toScalar());
      return {InputKind::User, name, false, node, fixed};
    }
    const auto* found = std::ranges::find(kInputKinds, spec.tag);
    if (found == kInputKinds.end())
      throw Error("it has an input of the kind '", spec.tag, "', which fxx does not support");
    const auto kind = static_cast<InputKind>(found - kInputKinds.begin());
    const Node* node = reader_.add_input(input, "input");
    const bool is_user = kind == InputKind::User;
    const Json& arg = field(spec.value, "arg");
    const Argument meant =
        is_user ? reader_.argument(arg) : reader_.named(text(field(arg, "name")));
    const bool is_int =
        is_user && node->value.number() != nullptr && node->value.number()->isIntegral(false);
    if (meant.node() != node || (node->value.tensor() == nullptr && !is_int))
      throw Error("its signature and its graph disagree on the input '", node->name().str(), "'");
    if (is_user) return {kind, node->name().str(), false, node};
    const bool persistent = kind == InputKind::Buffer ? flag(field(spec.value, "persistent"))
                                                      : kind == InputKind::Parameter;
    return {kind, text(field(spec.value, spec.tag + "_name")), persistent, node};
  }

  void read_updates() {
    const Json::array_t& specs = items(field(field(module_, "signature"), "output_specs"));
    const Arguments& results = results_of(*graph_);
    if (specs.size() != results.size())
      throw Error("its signature has ", specs.size(), " results, and its graph ", results.size());
    constexpr std::string_view kSuffix = "_mutation";
    for (size_t i = 0; i < specs.size(); ++i) {
      const auto& [tag, spec] = Choice(specs[i]);
      if (tag == "user_output") continue;
      if (!tag.ends_with(kSuffix) || i != program_.updates.size())
        throw Error("it has a result of the kind '", tag, "', which fxx does not support there");
      const std::string& name =
          text(field(spec, tag.substr(0, tag.size() - kSuffix.size()) + "_name"));
      const bool is_user = tag.starts_with("user");
      const auto input =
          std::ranges::find_if(program_.inputs, [&](const Program::Input& candidate) {
            return candidate.path == name && (candidate.kind == InputKind::User) == is_user;
          });
      if (input == program_.inputs.end() || !input->placeholder->value.tensor() ||
          !results[i].node() || !results[i].node()->value.tensor())
        throw Error("it updates '", name, "', which is not among its tensors");
      const Json* extension = optional_field(spec, "fxx");
      program_.updates.push_back(
          {static_cast<size_t>(input - program_.inputs.begin()),
           is_user || extension == nullptr || flag(field(*extension, "in_place"))});
    }
  }

  Arguments arguments(const Json& object, std::string_view key) {
    Arguments values;
    for (const Json& value : items(field(object, key))) {
      // A graph would be added to ours, after its output.
      if (Choice(value).tag == "as_graph" || Choice(value).value.is_array())
        throw Error("a call of a submodule has a leaf that is none");
      values.push_back(reader_.argument(value));
    }
    return values;
  }

  const Node* node_in(const Json& object, std::string_view key) {
    const Json* name = optional_field(object, key);
    return name != nullptr ? reader_.named(text(*name)).node() : nullptr;
  }

  void read_extension(const Json& extension) {
    if (const Json* training = optional_field(extension, "training"))
      program_.training = flag(*training);
    program_.sensitivity = {flag(field(extension, "strides_matter")),
                            flag(field(extension, "autocast_matters"))};
    ska::flat_hash_set<const ModuleCall*> begun = {nullptr, origins_.find("").get()};
    for (const Json& json : items(field(extension, "calls"))) {
      const std::shared_ptr<const ModuleCall> module = origins_.call(text(field(json, "stack")));
      const Node* after = module ? node_in(json, "after") : nullptr;
      while (after != nullptr && after->next()->is_call() &&
             after->next()->value.tensor() == nullptr && after->next()->value.items() == nullptr &&
             begun.count(after->next()->origin.module.get()) > 0) {
        after = after->next();
      }
      program_.calls.push_back(
          {module, after, arguments(json, "inputs"), arguments(json, "outputs")});
      begun.insert(module.get());
    }
    for (const Json& json : items(field(extension, "assignments"))) {
      const Program::Assignment assignment{
          static_cast<size_t>(integer(field(json, "input"))), node_in(json, "value"),
          node_in(json, "after"), origins_.call(text(field(json, "stack"))),
          static_cast<size_t>(integer(field(json, "calls_before")))};
      if (assignment.input >= program_.state_count() || assignment.value == nullptr ||
          assignment.calls_before > program_.calls.size())
        throw Error("it assigns to state that it does not have");
      program_.assignments.push_back(assignment);
    }
    if (optional_field(extension, "conditions") == nullptr) return;
    for (const Json& json : items(field(extension, "conditions")))
      program_.conditions.push_back(condition_in(json));
    for (const Json& json : items(field(extension, "alternatives"))) {
      const Program& other = program_.alternatives.emplace_back(ModelReader(json).read().program);
      const auto user_results = [](const Program& program) {
        return results_of(*program.graph).size() - program.updates.size();
      };
      if (!std::ranges::equal(program_.inputs, other.inputs, is_same_input) ||
          user_results(program_) != user_results(other))
        throw Error("its graphs have different inputs or results");
    }
  }

  void read_modules() {
    for (const Json& entry : std::span(items(field(module_, "module_call_graph"))).subspan(1)) {
      const std::string& key = text(field(entry, "fqn"));
      const std::shared_ptr<const ModuleCall> module = origins_.find(key);
      if (key.find('@') == std::string::npos || (module && module->path == key))
        program_.modules.push_back(key);
      const Json* signature = optional_field(entry, "signature");
      if (signature == nullptr || !module) continue;
      auto call = std::ranges::find(program_.calls, module, &Program::SubmoduleCall::module);
      if (call == program_.calls.end())
        call = program_.calls.insert(call, {module, nullptr, arguments(*signature, "inputs"),
                                            arguments(*signature, "outputs")});
      call->preserved = true;
      package_.preserved.emplace(call - program_.calls.begin(), format_of(*signature));
    }
  }

  const Json& model_;
  const Json& module_;
  Package package_;
  Program& program_ = package_.program;
  std::shared_ptr<Graph> graph_ = std::make_shared<Graph>();
  ValueReader values_;
  OriginParser origins_;
  GraphReader reader_;
};

}  // namespace

Package read_model(std::string_view text) {
  const Json model = parse_json(text);
  check_versions(model);
  try {
    const RefusalLog unheard([] { return Origin(); });
    return ModelReader(model).read();
  } catch (const c10::Error& error) {
    throw Error("its graph is inconsistent: ", error.msg());
  } catch (const Refusal&) {
    throw Error("a condition on its inputs has a number that no input decides");
  } catch (const std::out_of_range&) {
    throw Error("the description of its arguments is incomplete");
  }
}

}  // namespace fxx::archive
