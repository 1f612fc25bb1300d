// `model.json`: the graph, and what its inputs and results stand for.
#include <torch/headeronly/version.h>

#include "fxx/archive/aliases.h"
#include "fxx/archive/graph_writer.h"
#include "fxx/archive/json.h"
#include "fxx/shape/symbolic.h"

namespace fxx::archive {
namespace {

std::string name_of(const Node* node) {
  return node != nullptr ? quote(node->name().str()) : "null";
}

std::string within_limits(std::string json) {
  if (const std::optional<std::string> excess = exceeded_limit(json))
    refuse(Reason::NotPortable, "a program whose description " + *excess);
  return json;
}

class ModelWriter {
 public:
  explicit ModelWriter(const Package& package) : package_(package), program_(package.program) {
    for (const Program::Dimension& dimension : program_.dimensions)
      writer_.expressions.declare_input(original_expr_of(dimension.symbol));
    for (const Program::Input& input : program_.inputs) {
      if (input.fixed) writer_.constants.emplace(input.placeholder, *input.fixed);
    }
    writer_.copied = overwritten_results(program_);
    for (const Node& node : program_.graph->nodes()) {
      const ModuleCall* call = writer_.origins.root == nullptr ? node.origin.module.get() : nullptr;
      for (; call != nullptr; call = call->caller.get()) writer_.origins.root = call;
    }
  }

  std::string write() {
    const std::string graph = writer_.root(*program_.graph);  // It names the symbols.
    return join(
        R"({"graph_module":{"graph":)", graph, R"(,"signature":{"input_specs":)", input_specs(),
        R"(,"output_specs":)", output_specs(), R"(},"module_call_graph":)", module_calls(),
        R"(,"metadata":{},"treespec_namedtuple_fields":{}},"range_constraints":)", ranges(),
        c10::str(R"(,"opset_version":{"aten":)", kOpsetVersion, R"(},"schema_version":{"major":)",
                 kSchemaMajor, R"(,"minor":)", kSchemaMinor),
        R"(},"verifiers":["TRAINING"],"torch_version":")", TORCH_VERSION,
        R"(","guards_code":[],"fxx":)", extension(), "}");
  }

 private:
  /// PyTorch lets a graph update no constant, so such a one is saved as a buffer.
  InputKind kind_of(size_t input) const {
    const bool is_updated =
        std::ranges::count(program_.updates, input, &Program::Update::input) > 0;
    const InputKind kind = program_.inputs[input].kind;
    return kind == InputKind::Constant && is_updated ? InputKind::Buffer : kind;
  }

  std::string input_spec(const Program::Input& input, InputKind kind) {
    const std::string name = name_of(input.placeholder);
    const std::string_view tag = kInputKinds.at(static_cast<size_t>(kind));
    if (kind != InputKind::User) {
      const std::string more =
          kind == InputKind::Buffer ? join(R"(,"persistent":)", spell(input.persistent)) : "";
      return tagged(tag, join(R"({"arg":{"name":)", name, "},\"", tag,
                              "_name\":", quote(input.path), more, "}"));
    }
    if (!input.fixed)
      return tagged(tag, tagged("arg", writer_.argument(const_cast<Node*>(input.placeholder))));
    const c10::IValue* value = input.fixed->constant();
    if (value == nullptr || value->isDevice() || value->isComplexDouble())
      refuse(Reason::NotPortable, "the argument '" + input.path + "'");
    return tagged("constant_input",
                  join(R"({"name":)", name, R"(,"value":)", writer_.argument(*input.fixed), "}"));
  }

  std::string input_specs() {
    Items specs;
    for (size_t i = 0; i < program_.inputs.size(); ++i)
      specs.add(input_spec(program_.inputs[i], kind_of(i)));
    return specs.list();
  }

  std::string output_specs() {
    Items specs;
    const Arguments& results = results_of(*program_.graph);
    for (size_t i = 0; i < program_.updates.size(); ++i) {
      const Program::Input& input = program_.inputs[program_.updates[i].input];
      const bool is_user = input.kind == InputKind::User;
      const std::string_view what =
          kInputKinds.at(static_cast<size_t>(kind_of(program_.updates[i].input)));
      specs.add(
          tagged(join(what, "_mutation"),
                 join(R"({"arg":{"name":)", quote(writer_.result_name(*results[i].node())), "},\"",
                      what, "_name\":", is_user ? name_of(input.placeholder) : quote(input.path),
                      R"(,"fxx":)", tagged("in_place", spell(program_.updates[i].in_place)), "}")));
    }
    for (const Argument& result : std::span(results).subspan(program_.updates.size()))
      specs.add(tagged("user_output", tagged("arg", writer_.result(result))));
    return specs.list();
  }

  std::string arguments(const Arguments& values) {
    return list_of(values, [&](const Argument& value) { return writer_.argument(value); });
  }

  std::string signature(const Arguments& inputs, const Arguments& outputs, const CallFormat& format,
                        std::string_view names) {
    return join(R"({"inputs":)", arguments(inputs), R"(,"outputs":)", arguments(outputs),
                R"(,"in_spec":)", quote(within_limits(format.arguments)), R"(,"out_spec":)",
                quote(within_limits(format.result)), R"(,"forward_arg_names":)", names, "}");
  }

  std::string module_calls() {
    std::vector<std::pair<std::string, std::string>> entries = {
        {"", signature({}, {}, package_.format, list_of(package_.argument_names, quote))}};
    for (const std::string& path : program_.modules) entries.emplace_back(path, "null");
    for (const auto& [index, format] : package_.preserved) {
      const Program::SubmoduleCall& call = program_.calls.at(index);
      auto entry = std::ranges::find(entries, call.module->key(),
                                     &std::pair<std::string, std::string>::first);
      if (entry == entries.end()) entry = entries.insert(entry, {call.module->key(), ""});
      entry->second = signature(call.inputs, call.outputs, format, "null");
    }
    return list_of(entries, [](const auto& entry) {
      return join(R"({"fqn":)", quote(entry.first), R"(,"signature":)", entry.second, "}");
    });
  }

  /// PyTorch checks only those sizes of an input that have an entry, under sympy's text for them.
  std::string ranges() {
    std::map<std::string, Range> ranges;
    for (const auto& [symbol, name] : writer_.expressions.names()) {
      if (name.starts_with('u')) ranges[name] = symbol->range;
    }
    const auto add = [&](const c10::SymInt& size) {
      const std::optional<Affine> form =
          expr_of(size) != nullptr ? Affine::of(*expr_of(size)) : std::nullopt;
      if (!form) return;
      const std::string symbol = writer_.expressions.name_of(form->symbol);
      ranges[symbol] = form->symbol->range;
      ranges[c10::str(form->scale != 1 ? c10::str(form->scale, '*') : "", symbol,
                      form->offset != 0
                          ? c10::str(form->offset > 0 ? " + " : " - ", std::abs(form->offset))
                          : "")] = expr_of(size)->range;
    };
    for (const Program::Input& input : program_.inputs) {
      const Value& value = input.placeholder->value;
      if (value.tensor() != nullptr) std::ranges::for_each(value.tensor()->sizes, add);
      if (value.number() != nullptr && value.number()->isSymInt()) add(value.number()->toSymInt());
    }
    const auto bound = [](double value) {
      return std::isinf(value) ? "null" : std::to_string(static_cast<int64_t>(value));
    };
    Items members;
    for (const auto& [text, range] : ranges)
      members.add(quote(text), R"(:{"min_val":)", bound(range.low), R"(,"max_val":)",
                  bound(range.high), "}");
    return members.object();
  }

  std::string extension() {
    Items names;
    for (const Program::Dimension& dimension : program_.dimensions) {
      const Expr* symbol = original_expr_of(dimension.symbol);
      names.add(quote(writer_.expressions.name_of(symbol)), ":", quote(symbol->symbol));
    }
    // Only tensors and numbers have names in the file. The reader passes over the rest again.
    const auto position = [](const Node* after) {
      while (after && after->is_call() &&
             (is_left_out(*after) || (!after->value.tensor() && !after->value.number())))
        after = after->previous();
      return after != nullptr && after->opcode() != Opcode::Root ? name_of(after) : "null";
    };
    const std::string calls = list_of(program_.calls, [&](const Program::SubmoduleCall& call) {
      return join(R"({"stack":)", writer_.origins.module_stack(call.module.get()), R"(,"after":)",
                  position(call.after), R"(,"inputs":)", arguments(call.inputs), R"(,"outputs":)",
                  arguments(call.outputs), "}");
    });
    const std::string assignments =
        list_of(program_.assignments, [&](const Program::Assignment& a) {
          return join(R"({"stack":)", writer_.origins.module_stack(a.module.get()), R"(,"after":)",
                      position(a.after), R"(,"value":)", name_of(a.value),
                      c10::str(R"(,"input":)", a.input, R"(,"calls_before":)", a.calls_before),
                      "}");
        });
    return join(R"({"version":)", std::to_string(kExtensionVersion), R"(,"training":)",
                program_.training ? spell(*program_.training) : "null", R"(,"strides_matter":)",
                spell(program_.sensitivity.strides), R"(,"autocast_matters":)",
                spell(program_.sensitivity.autocast), R"(,"symbol_names":)", names.object(),
                R"(,"calls":)", calls, R"(,"assignments":)", assignments, conditions(), "}");
  }

  /// An alternative is written as a whole model, on the same tensors.
  std::string conditions() const {
    if (program_.conditions.empty()) return "";
    const auto condition = [](const Condition& c) {
      return join(R"({"kind":)", quote(kConditionKinds.at(static_cast<size_t>(c.kind))),
                  R"(,"answer":)", std::to_string(c.answer), R"(,"subjects":)",
                  list_of(c.subjects, quote), R"(,"line":)", quote(c.line), "}");
    };
    const auto model = [&](const Program& alternative) {
      const Package package{.program = alternative, .format = package_.format};
      return ModelWriter(package).write();
    };
    return join(R"(,"conditions":)", list_of(program_.conditions, condition), R"(,"alternatives":)",
                list_of(program_.alternatives, model));
  }

  const Package& package_;
  const Program& program_;
  GraphWriter writer_;
};

}  // namespace

std::string write_model(const Package& package) {
  return within_limits(ModelWriter(package).write());
}

}  // namespace fxx::archive
