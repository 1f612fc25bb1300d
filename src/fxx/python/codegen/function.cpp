#include <algorithm>
#include <ranges>

#include "fxx/passes/effects.h"
#include "fxx/python/codegen/codegen.h"
#include "fxx/python/cpython/assembler.h"
#include "fxx/python/objects/arguments.h"

namespace fxx {
namespace {

using Kind = Parameter::Kind;

py::str intern(std::string_view text) {
  PyObject* raw = py::str(text).release().ptr();
  PyUnicode_InternInPlace(&raw);
  return own<py::str>(raw);
}

class Lowering {
 public:
  Lowering(const Variables& variables, const py::dict& globals, const py::str& file, int first_line)
      : variables_(variables),
        graph_(variables.graph()),
        globals_(globals),
        slots_(graph_.graph.id_limit()),
        line_(first_line),
        code_(header(file)) {}

  py::object lower() {
    code_.line(line_ + 1);
    const Node* output = nullptr;
    for (const Node& node : graph_.graph.nodes()) {
      if (node.opcode() == Opcode::Placeholder) continue;
      code_.line(++line_);
      if (node.opcode() == Opcode::Output) {
        output = &node;
        break;
      }
      compute(node);
      code_.store(slots_[node.id()]);
      variables_.for_each_dying(node, [this](const Node& dying) {
        code_.load_constant(py::none());
        code_.store(slots_[dying.id()]);
      });
    }
    load(output != nullptr ? output->args().front() : Argument());
    code_.leave();
    globals_["__fxx_wrapped__"] = wrapped_;
    return with_signature(own(PyFunction_New(code_.finish().ptr(), globals_.ptr())));
  }

 private:
  /// Also gives each node its slot, and counts the lines that the source spends on parameters.
  Assembler::Header header(const py::str& file) {
    Assembler::Header header{py::str("forward"), file, line_, py::list()};
    const auto add = [&](const Node& node, const std::string& name) {
      slots_[node.id()] = static_cast<int>(header.variables.size());
      header.variables.append(name);
    };
    header.variables.append("self");
    for (const Kind kind : {Kind::Positional, Kind::KeywordOnly, Kind::Rest, Kind::Options}) {
      for (const Parameter& parameter : variables_.parameters()) {
        if (parameter.kind != kind) continue;
        add(*parameter.node, parameter.name);
        line_ += parameter.name != variables_.name_of(*parameter.node) ? 1 : 0;
      }
    }
    const auto count = [this](Kind kind) {
      return static_cast<int>(std::ranges::count(variables_.parameters(), kind, &Parameter::kind));
    };
    header.positional = 1 + count(Kind::Positional);
    header.keyword_only = count(Kind::KeywordOnly);
    header.has_rest = count(Kind::Rest) > 0;
    header.has_options = count(Kind::Options) > 0;
    for (const Node& node : graph_.graph.nodes()) {
      if (node.is_call() || node.opcode() == Opcode::GetAttr) add(node, variables_.name_of(node));
    }
    return header;
  }

  py::object with_signature(py::object function) {
    py::list defaults;
    const py::dict keyword_defaults;
    const py::dict annotations;
    for (const auto& [node, kind, name] : variables_.parameters()) {
      if (const py::object type = graph_.type(*node); !type.is_none())
        annotations[py::str(name)] = type;
      if (node->args().empty()) continue;
      if (kind == Kind::Positional) defaults.append(to_python(node->args().front(), graph_));
      if (kind == Kind::KeywordOnly)
        keyword_defaults[py::str(name)] = to_python(node->args().front(), graph_);
    }
    if (const py::object type = graph_.type(*graph_.graph.last()); !type.is_none())
      annotations["return"] = type;
    if (!defaults.empty()) function.attr("__defaults__") = py::tuple(defaults);
    if (!keyword_defaults.empty()) function.attr("__kwdefaults__") = keyword_defaults;
    function.attr("__annotations__") = annotations;
    return function;
  }

  py::str add_global(py::handle object) {
    py::str name = intern("<" + std::to_string(globals_.size()) + ">");
    globals_[name] = object;
    return name;
  }

  void load_each(std::span<const Argument> arguments) {
    for (const Argument& argument : arguments) load(argument);
  }

  void load(const Argument& argument) {
    using enum Sequence::Kind;
    using Container = Assembler::Container;
    if (const Node* node = argument.node()) return code_.load(slots_[node->id()]);
    if (const Sequence* sequence = argument.sequence()) {
      const std::span<const Argument> items = sequence->items;
      if (sequence->kind == NamedTuple)
        return call([&] { load(items.front()); }, items.subspan(1), {});
      load_each(items);
      constexpr std::array kContainers = {Container::List, Container::Tuple, Container::Dict,
                                          Container::Slice};
      return code_.build(kContainers.at(static_cast<size_t>(sequence->kind)),
                         static_cast<int>(items.size()));
    }
    const py::object value = to_python(argument, graph_);
    const c10::IValue* constant = argument.constant();
    if (constant != nullptr && (constant->isNone() || constant->isBool() || constant->isInt() ||
                                constant->isDouble() || constant->isString())) {
      return code_.load_constant(value);
    }
    code_.load_global(add_global(value));
  }

  void load_path(std::string_view path) {
    for (const auto& name : std::views::split(path, '.'))
      code_.load_attribute(intern({name.begin(), name.end()}));
  }

  void load_function(const Node& node) {
    py::object& name = functions_[node.target()];
    if (!name) {
      name = add_global(to_python(node.target()));
      // Tracing this function again must give the same node.
      if (std::holds_alternative<std::shared_ptr<const HostFunction>>(node.target()) &&
          operation_of(node).empty())
        wrapped_.add(name);
    }
    code_.load_global(name);
  }

  template <class LoadCallee>
  void call(const LoadCallee& load_callee, std::span<const Argument> args, const Keywords& kwargs) {
    code_.begin_call();
    load_callee();
    code_.begin_arguments();
    load_each(args);
    py::tuple names(kwargs.size());
    for (size_t i = 0; i < kwargs.size(); ++i) {
      names[i] = intern(kwargs[i].name);
      load(kwargs[i].value);
    }
    code_.end_call(static_cast<int>(args.size() + kwargs.size()), names);
  }

  void compute(const Node& node) {
    const std::span<const Argument> args = node.args();
    const auto load_attribute = [&] {
      if (node.opcode() == Opcode::CallMethod) {
        load(args.front());
      } else {
        code_.load(0);
      }
      load_path(node.path());
    };
    switch (node.opcode()) {
      case Opcode::GetAttr: return load_attribute();
      case Opcode::CallModule: return call(load_attribute, args, node.kwargs());
      case Opcode::CallMethod: return call(load_attribute, args.subspan(1), node.kwargs());
      default: return call([&] { load_function(node); }, args, node.kwargs());
    }
  }

  const Variables& variables_;
  GraphObject& graph_;
  const py::dict& globals_;
  std::vector<int> slots_;
  int line_;
  Assembler code_;
  std::unordered_map<Target, py::object> functions_;
  py::set wrapped_;
};

}  // namespace

py::object assemble_function(const Variables& variables, const py::dict& globals,
                             const py::str& file, int first_line) {
  return Lowering(variables, globals, file, first_line).lower();
}

}  // namespace fxx
