// PyTorch's conditions on the inputs, as checks in the graph.
#include "fxx/archive/graph_reader.h"
#include "fxx/passes/elimination.h"
#include "fxx/record/number_nodes.h"
#include "fxx/shape/symbolic.h"

namespace fxx::archive {
namespace {

using Path = std::span<const Scope::Step>;

size_t leaf_count(const Json& tree) {
  size_t count = is_leaf(tree) ? 1 : 0;
  for (const Json& child : children_of(tree)) count += leaf_count(child);
  return count;
}

/// Where a key stands among the children. A context is their keys, or starts with a list of them.
size_t index_of(const Json& tree, const Scope::Step& step) {
  const Json* context = optional_field(tree, "context");
  Json keys = context != nullptr && text(*context).starts_with('[') ? parse_json(text(*context))
                                                                    : Json::array();
  if (!keys.empty() && keys[0].is_array()) keys = Json(keys[0]);
  const Json key = std::visit([](const auto& value) { return Json(value); }, step);
  const auto found = std::ranges::find(items(keys), key);
  if (found != items(keys).end()) return found - items(keys).begin();
  return key.is_number() ? key.get<size_t>() : std::string::npos;
}

class Inputs final : public Scope {
 public:
  Inputs(const Package& package, ExprPool& pool)
      : package_(package), pool_(pool), format_(parse_json(package.format.arguments)) {
    for (const Json& group : children_of(items(format_).at(1))) {
      for (const Json& argument : children_of(group)) arguments_.push_back(&argument);
    }
  }

  const Expr* symbol(const std::string& name, NumberKind /*kind*/) override {
    throw Error("a condition on its inputs names the unknown '", name, "'");
  }

  const Expr* input(Path path) override {
    const auto* name = path.empty() ? nullptr : std::get_if<std::string>(path.data());
    if (name == nullptr) return nullptr;
    const std::vector<std::string>& names = package_.argument_names;
    auto found = std::ranges::find(names, *name);
    path = path.subspan(1);
    if (found == names.end() && !path.empty()) {
      // One of `*args` or of `**kwargs`.
      const auto* index = std::get_if<int64_t>(path.data());
      found = std::ranges::find(
          names, index ? c10::str(*name, '_', *index) : std::get<std::string>(path[0]));
      path = path.subspan(1);
    }
    const size_t position = found - names.begin();
    if (found == names.end() || position >= arguments_.size()) return nullptr;
    size_t leaf = package_.program.state_count();
    for (size_t i = 0; i < position; ++i) leaf += leaf_count(*arguments_[i]);
    for (const Json* tree = arguments_[position]; !is_leaf(*tree); path = path.subspan(1)) {
      const size_t child = path.empty() ? std::string::npos : index_of(*tree, path[0]);
      if (child >= children_of(*tree).size()) return nullptr;
      for (size_t i = 0; i < child; ++i) leaf += leaf_count(children_of(*tree)[i]);
      tree = &children_of(*tree)[child];
    }
    return leaf < package_.program.inputs.size()
               ? property(package_.program.inputs[leaf].placeholder->value, path)
               : nullptr;
  }

 private:
  const Expr* property(const Value& value, Path path) {
    const auto expr = [&](const c10::Scalar& number) {
      return number.isSymbolic() ? Symbolic::of(number).original() : pool_.constant(number);
    };
    if (value.number() != nullptr && path.empty()) return expr(*value.number());
    const TensorSpec* spec = value.tensor();
    const auto is = [&](const char* method) { return path[0] == Step(method); };
    if (spec != nullptr && path.size() == 1 && is("storage_offset()"))
      return expr(spec->storage_offset);
    const auto* dim =
        spec != nullptr && path.size() == 2 ? std::get_if<int64_t>(&path[1]) : nullptr;
    if (dim == nullptr || *dim >= std::ssize(spec->sizes)) return nullptr;
    return is("size()")     ? expr(spec->sizes[*dim])
           : is("stride()") ? expr(spec->strides[*dim])
                            : nullptr;
  }

  const Package& package_;
  ExprPool& pool_;
  Json format_;
  std::vector<const Json*> arguments_;
};

}  // namespace

void add_guards(const Json::array_t& guards, const Package& package, Graph& graph,
                ValueReader& values) {
  if (guards.empty()) return;
  NumberNodes numbers(values.pool(), [&](Target target, Arguments args) {
    return graph.call(std::move(target), std::move(args));
  });
  for (const Program::Input& input : package.program.inputs) {
    Node* node = const_cast<Node*>(input.placeholder);
    if (node->value.tensor() != nullptr)
      numbers.bind_input_sizes(node->value.tensor()->sizes, node);
    if (node->value.number() && node->value.number()->isSymbolic())
      numbers.bind(*node->value.number(), node);
  }
  Inputs inputs(package, *values.pool());
  for (const Json& guard : guards) {
    const Expr* condition = parse_expression(text(guard), *values.pool(), inputs);
    if (condition->kind != NumberKind::Bool) throw Error("a condition on its inputs is a number");
    if (condition->decide() == true) continue;
    const c10::Scalar truth = Symbolic::scalar(values.pool(), condition);
    graph.call(&Operator::named("aten::_assert_scalar"),
               {truth.isSymbolic() ? numbers.argument(truth) : c10::IValue(false),
                c10::IValue("Guard failed: " + text(guard))});
  }
  eliminate_dead_code(graph,
                      [](Node& node) { return !node.is_call() || node.value.number() == nullptr; });
}

}  // namespace fxx::archive
