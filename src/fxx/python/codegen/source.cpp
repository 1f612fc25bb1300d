#include <algorithm>
#include <cmath>
#include <ranges>

#include "fxx/ir/print.h"
#include "fxx/python/codegen/codegen.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/objects/arguments.h"

namespace fxx {
namespace {

/// Calls that Python has syntax for. Digits stand for the arguments, and `$` for the result.
constexpr auto kSyntax = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"operator.add", "0 + 1"},
    {"operator.sub", "0 - 1"},
    {"operator.mul", "0 * 1"},
    {"operator.truediv", "0 / 1"},
    {"operator.floordiv", "0 // 1"},
    {"operator.mod", "0 % 1"},
    {"operator.pow", "0 ** 1"},
    {"operator.matmul", "0 @ 1"},
    {"operator.lshift", "0 << 1"},
    {"operator.rshift", "0 >> 1"},
    {"operator.and_", "0 & 1"},
    {"operator.or_", "0 | 1"},
    {"operator.xor", "0 ^ 1"},
    {"operator.eq", "0 == 1"},
    {"operator.ne", "0 != 1"},
    {"operator.lt", "0 < 1"},
    {"operator.le", "0 <= 1"},
    {"operator.gt", "0 > 1"},
    {"operator.ge", "0 >= 1"},
    {"operator.is_", "0 is 1"},
    {"operator.is_not", "0 is not 1"},
    {"operator.contains", "1 in 0"},
    {"operator.pos", "+0"},
    {"operator.neg", "-0"},
    {"operator.invert", "~0"},
    {"operator.not_", "not 0"},
    {"operator.getitem", "0[1]"},
    {"operator.setitem", "None;  0[1] = 2"},
    {"operator.iadd", "0;  $ += 1"},
    {"operator.isub", "0;  $ -= 1"},
    {"operator.imul", "0;  $ *= 1"},
    {"operator.itruediv", "0;  $ /= 1"},
    {"operator.ifloordiv", "0;  $ //= 1"},
    {"operator.imod", "0;  $ %= 1"},
    {"operator.ipow", "0;  $ **= 1"},
    {"operator.imatmul", "0;  $ @= 1"},
    {"operator.ilshift", "0;  $ <<= 1"},
    {"operator.irshift", "0;  $ >>= 1"},
    {"operator.iand", "0;  $ &= 1"},
    {"operator.ior", "0;  $ |= 1"},
    {"operator.ixor", "0;  $ ^= 1"},
    {"fxx._assumptions.as_assigned", "0.to(1.dtype) if isinstance(1, torch.Tensor) else 0"},
});

bool is_operand(char c) { return c >= '0' && c <= '2'; }

size_t arity(std::string_view syntax) {
  size_t count = 0;
  for (const char c : syntax) count = std::max<size_t>(count, is_operand(c) ? c - '0' + 1 : 0);
  return count;
}

bool is_literal(const c10::IValue& value) {
  return value.isNone() || value.isBool() || value.isInt() || value.isString() ||
         (value.isDouble() && std::isfinite(value.toDouble()));
}

class Writer {
 public:
  Writer(const Variables& variables, const std::string& root, py::handle globals,
         py::handle describe)
      : variables_(variables), root_(root), globals_(globals), describe_(describe) {}

  Source write() {
    for (const Parameter& parameter : variables_.parameters()) add_parameter(parameter);
    for (const Node& node : variables_.graph().graph.nodes()) {
      if (node.opcode() == Opcode::Output) {
        source_.result = spell(node.args().front());
        if (const std::string type = type_of(node); !type.empty())
          source_.return_annotation = " -> " + type;
        break;
      }
      if (node.opcode() != Opcode::Placeholder) add_statement(node);
    }
    return std::move(source_);
  }

 private:
  struct Callee {
    std::string_view syntax;
    bool is_getattr;
    std::string name;  ///< Empty until needed, since spelling it adds an import.
  };

  std::string spell_global(py::handle object) const {
    return py::str(globals_.attr("spell")(object));
  }

  std::string builtin(const char* name) {
    std::string& spelled = builtins_[name];
    if (spelled.empty()) spelled = spell_global(import_module("builtins").attr(name));
    return spelled;
  }

  std::string type_of(const Node& node) const {
    const py::object type = variables_.graph().type(node);
    return type.is_none() ? "" : std::string(py::str(globals_.attr("spell_type")(type)));
  }

  /// Also adds the comment that goes before the node.
  std::string annotation(const Node& node) {
    if (!describe_.is_none()) {
      const py::tuple notes = describe_(variables_.graph().wrap(node));
      if (!notes[0].is_none()) source_.body.emplace_back(py::str(notes[0]));
      if (!notes[1].is_none()) return py::str(notes[1]);
    }
    const std::string type = type_of(node);
    return type.empty() ? type : " : " + type;
  }

  std::string spell(const Argument& argument) {
    if (const Node* node = argument.node()) return variables_.name_of(*node);
    if (const c10::IValue* value = argument.constant(); value != nullptr && !is_literal(*value))
      return spell_global(to_python(*value));
    const Sequence* sequence = argument.sequence();
    if (sequence == nullptr) return format_argument(argument);
    const std::vector<std::string> items = spell_each(sequence->items);
    if (sequence->kind != Sequence::Kind::Slice && sequence->kind != Sequence::Kind::NamedTuple)
      return enclose(sequence->kind, items);
    const bool is_slice = sequence->kind == Sequence::Kind::Slice;
    return call(is_slice ? builtin("slice") : items.front(),
                std::span(items).subspan(is_slice ? 0 : 1));
  }

  std::vector<std::string> spell_each(std::span<const Argument> arguments) {
    std::vector<std::string> items;
    items.reserve(arguments.size());
    for (const Argument& argument : arguments) items.push_back(spell(argument));
    return items;
  }

  static std::string call(std::string callee, std::span<const std::string> items) {
    callee += '(';
    for (const std::string& item : items)
      callee.append(&item == items.data() ? "" : ", ").append(item);
    return callee += ')';
  }

  std::string call(std::string callee, std::span<const Argument> args, const Keywords& kwargs) {
    std::vector<std::string> items = spell_each(args);
    for (const auto& [name, value] : kwargs) {
      items.push_back(is_plain_identifier(name) ? name + " = " + spell(value)
                                                : "**{" + quote(name) + ": " + spell(value) + '}');
    }
    return call(std::move(callee), items);
  }

  std::string attribute(const std::string& owner, std::string_view name) {
    if (is_plain_identifier(name)) return std::string(owner).append(".").append(name);
    const bool simple = std::ranges::all_of(name, [](char c) { return c >= '0' && c <= '9'; });
    return builtin("getattr") + '(' + owner + ", " +
           (simple ? '"' + std::string(name) + '"' : quote(name)) + ')';
  }

  std::string path(std::string owner, std::string_view dotted) {
    for (const auto& name : std::views::split(dotted, '.'))
      owner = attribute(owner, {name.begin(), name.end()});
    return owner;
  }

  /// For the left of something that binds tighter than a sign, or that a digit would run into.
  std::string primary(const Argument& argument) {
    const c10::IValue* value = argument.constant();
    return value != nullptr && value->isScalar() ? '(' + spell(argument) + ')' : spell(argument);
  }

  std::string fill(std::string_view syntax, const Node& node) {
    std::string text;
    for (const char c : syntax) {
      if (is_operand(c)) {
        const std::string operand = spell(node.args()[c - '0']);
        text += syntax.starts_with("0 **") && c == '0' && operand.starts_with('-')
                    ? '(' + operand + ')'
                    : operand;
      } else {
        text += c == '$' ? std::string_view(variables_.name_of(node)) : std::string_view(&c, 1);
      }
    }
    return text;
  }

  std::string function_call(const Node& node) {
    auto entry = callees_.find(node.target());
    if (entry == callees_.end()) {
      const std::string name = qualified_name(node.target());
      const auto* known =
          std::ranges::find(kSyntax, name, [](const auto& row) { return row.first; });
      entry = callees_
                  .emplace(node.target(), Callee{known != kSyntax.end() ? known->second : "",
                                                 name == "builtins.getattr"})
                  .first;
    }
    Callee& callee = entry->second;
    const Arguments& args = node.args();
    if (!callee.syntax.empty() && node.kwargs().empty() && args.size() == arity(callee.syntax))
      return fill(callee.syntax, node);
    if (const c10::IValue* name =
            callee.is_getattr && args.size() == 2 ? args[1].constant() : nullptr;
        name != nullptr && name->isString()) {
      return attribute(primary(args[0]), name->toStringView());
    }
    if (callee.name.empty()) callee.name = spell_global(to_python(node.target()));
    return call(callee.name, args, node.kwargs());
  }

  std::string expression(const Node& node) {
    const std::span<const Argument> args = node.args();
    switch (node.opcode()) {
      case Opcode::GetAttr: return path(root_, node.path());
      case Opcode::CallModule: return call(path(root_, node.path()), args, node.kwargs());
      case Opcode::CallMethod:
        return call(path(primary(args[0]), node.path()), args.subspan(1), node.kwargs());
      default: return function_call(node);
    }
  }

  void add_parameter(const Parameter& parameter) {
    using Kind = Parameter::Kind;
    const auto& [node, kind, name] = parameter;
    if (kind == Kind::KeywordOnly && !starred_) source_.parameters.emplace_back("*");
    starred_ = kind != Kind::Positional;
    const bool collects = kind == Kind::Rest || kind == Kind::Options;
    std::string text = (kind == Kind::Rest ? "*" : collects ? "**" : "") + name + annotation(*node);
    if (!collects && !node->args().empty()) text += " = " + spell(node->args().front());
    source_.parameters.push_back(std::move(text));
    if (name != variables_.name_of(*node))
      source_.body.push_back(variables_.name_of(*node) + " = " + name + '\n');
  }

  void add_statement(const Node& node) {
    std::string line = variables_.name_of(node) + annotation(node);
    line.append(" = ").append(expression(node));
    bool drops = false;
    variables_.for_each_dying(node, [&](const Node& dying) {
      line.append(std::exchange(drops, true) ? "" : ";  ")
          .append(variables_.name_of(dying))
          .append(" = ");
    });
    source_.body.push_back(std::move(line.append(drops ? "None\n" : "\n")));
  }

  const Variables& variables_;
  const std::string& root_;
  py::handle globals_;
  py::handle describe_;
  Source source_;
  bool starred_ = false;
  std::unordered_map<Target, Callee> callees_;
  std::unordered_map<std::string, std::string> builtins_;
};

}  // namespace

Source write_source(const Variables& variables, const std::string& root, py::handle globals,
                    py::handle describe) {
  return Writer(variables, root, globals, describe).write();
}

}  // namespace fxx
