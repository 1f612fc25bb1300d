#include "fxx/ir/print.h"

#include <c10/util/overloaded.h>

#include <array>
#include <charconv>
#include <cmath>
#include <sstream>

namespace fxx {
namespace {

/// A node listing marks nodes with `%` and shows strings bare; code is Python.
enum class Style : uint8_t { Listing, Code };

std::string format_float(double value) {
  if (std::isnan(value)) return "nan";
  // Python's choice between the two notations.
  const double size = std::abs(value);
  const bool fixed = value == 0 || (size >= 1e-4 && size < 1e16);
  std::array<char, 32> buffer{};
  char* end = std::to_chars(buffer.data(), buffer.data() + buffer.size(), value,
                            fixed ? std::chars_format::fixed : std::chars_format::scientific)
                  .ptr;
  const std::string text(buffer.data(), end);
  return fixed && text.find('.') == std::string::npos ? text + ".0" : text;
}

std::string quote(std::string_view text) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string result = "'";
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (c == '\'' || c == '\\') {
      result += {'\\', c};
    } else if (byte < 0x20 || byte == 0x7f) {
      result += {'\\', 'x', kHex[byte / 16], kHex[byte % 16]};
    } else {
      result += c;
    }
  }
  return result + '\'';
}

std::string format_device(c10::Device device) {
  return c10::str("device(type='", c10::DeviceTypeName(device.type(), /*lower_case=*/true), '\'',
                  device.has_index() ? c10::str(", index=", int{device.index()}) : "", ')');
}

std::string format_constant(const c10::IValue& value, Style style) {
  if (value.isDouble()) return format_float(value.toDouble());
  if (value.isComplexDouble()) {
    const c10::complex<double> z = value.toComplexDouble();
    return c10::str("complex(", format_float(z.real()), ", ", format_float(z.imag()), ')');
  }
  if (value.isString() && style == Style::Code) return quote(value.toStringView());
  if (value.isDevice() && style == Style::Code) return format_device(value.toDevice());
  if (value.isPyObject()) return value.toPyObjectHolder()->toStr();
  return c10::str(value);
}

std::string format_layout(c10::Layout layout) {
  constexpr std::array kNames = {"strided",    "sparse_coo", "sparse_csr", "_mkldnn",
                                 "sparse_csc", "sparse_bsr", "sparse_bsc", "jagged"};
  return c10::str("torch.", kNames.at(static_cast<size_t>(layout)));
}

std::string format_memory_format(c10::MemoryFormat format) {
  constexpr std::array kNames = {"contiguous_format", "preserve_format", "channels_last",
                                 "channels_last_3d"};
  return c10::str("torch.", kNames.at(static_cast<size_t>(format)));
}

std::string format(const Argument& argument, Style style);

std::vector<std::string> format_each(const Arguments& arguments, Style style) {
  std::vector<std::string> items;
  items.reserve(arguments.size());
  for (const Argument& argument : arguments) items.push_back(format(argument, style));
  return items;
}

std::string format_tuple(const Arguments& items, Style style) {
  return '(' + c10::Join(", ", format_each(items, style)) + (items.size() == 1 ? ",)" : ")");
}

std::string format(const Argument& argument, Style style) {
  return argument.visit(c10::overloaded(
      [&](const c10::IValue& value) { return format_constant(value, style); },
      [](c10::ScalarType dtype) { return dtype_name(dtype); },
      [](c10::Layout layout) { return format_layout(layout); },
      [](c10::MemoryFormat memory_format) { return format_memory_format(memory_format); },
      [&](Node* node) { return (style == Style::Listing ? "%" : "") + node->name().str(); },
      [&](const Sequence& sequence) {
        if (sequence.kind == Sequence::Kind::Tuple) return format_tuple(sequence.items, style);
        return '[' + c10::Join(", ", format_each(sequence.items, style)) + ']';
      }));
}

std::string short_dtype_name(c10::ScalarType dtype) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 6> kPrefixes = {{
      {"torch.bfloat", "bf"},
      {"torch.float", "f"},
      {"torch.int", "i"},
      {"torch.uint", "u"},
      {"torch.complex", "c"},
      {"torch.bool", "b8"},
  }};
  std::string name = dtype_name(dtype);
  for (const auto& [prefix, brief] : kPrefixes) {
    if (name.starts_with(prefix)) return name.replace(0, prefix.size(), brief);
  }
  return name;
}

std::string annotation(const Node& node, Detail detail) {
  if (detail == Detail::CodeOnly) return {};
  if (const TensorSpec* spec = node.value.tensor()) {
    return c10::str(": \"", short_dtype_name(spec->dtype), c10::SymIntArrayRef(spec->sizes), '"');
  }
  const c10::Scalar* number = node.value.number();
  if (number == nullptr || !number->isSymbolic()) return {};
  return c10::str(": \"Sym(", c10::IValue(*number), ")\"");
}

std::string call_expression(const Node& node) {
  std::vector<std::string> items = format_each(node.args(), Style::Code);
  if (node.target() == Target(Builtin::GetItem)) return items.at(0) + '[' + items.at(1) + ']';
  for (const auto& [name, value] : node.kwargs()) {
    items.push_back(name + " = " + format(value, Style::Code));
  }
  return qualified_name(node.target()) + '(' + c10::Join(", ", items) + ')';
}

std::string source_comment(const CallSite* site) {
  if (site == nullptr) return {};
  const SourceLine line = site->code->line_at(site->offset);
  std::string comment =
      c10::str("# File: ", line.file, ':', line.number, " in ",
               line.function.substr(line.function.rfind('.') + 1), ", code: ", line.text);
  std::erase_if(comment, [](char c) { return c == '\n' || c == '\r'; });
  return comment;
}

/// For each node, by id, the statement that drops the values that die there.
std::vector<std::string> releases(const Graph& graph) {
  std::vector<std::string> dying(graph.size());
  std::vector<bool> needed_later(graph.size());
  for (const Node* node = graph.last(); node != nullptr; node = node->previous()) {
    std::string names;
    for (const Use& use : node->inputs()) {
      if (!needed_later[use.value->id()]) names += use.value->name().str() + " = ";
      needed_later[use.value->id()] = true;
    }
    if (node->uses().empty()) names += node->name().str() + " = ";
    if (!names.empty()) dying[node->id()] = ";  " + names + "None";
  }
  return dying;
}

}  // namespace

std::string dtype_name(c10::ScalarType dtype) {
  return c10::str("torch.", c10::getDtypeNames(dtype).first);
}

std::string format_node(const Node& node) {
  if (node.opcode() == Opcode::Output) return "return " + format(node.args().at(0), Style::Code);
  const std::string name = node.name().str();
  const std::string head = c10::str('%', name, " : [num_users=", node.user_count(),
                                    "] = ", to_string(node.opcode()), "[target=");
  if (node.opcode() == Opcode::Placeholder) return head + name + ']';
  std::vector<std::string> keywords;
  for (const auto& [key, value] : node.kwargs()) {
    keywords.push_back(key + ": " + format(value, Style::Listing));
  }
  return c10::str(head, qualified_name(node.target()),
                  "](args = ", format_tuple(node.args(), Style::Listing), ", kwargs = {",
                  c10::Join(", ", keywords), "})");
}

std::string format_graph(const Graph& graph) {
  std::string text = "graph():";
  for (const Node& node : graph.nodes()) text += "\n    " + format_node(node);
  return text;
}

std::string python_code(const Graph& graph, Detail detail) {
  const std::vector<std::string> dying = releases(graph);
  std::ostringstream parameters;
  std::ostringstream body;
  std::string last_comment;
  for (const Node& node : graph.nodes()) {
    if (node.opcode() == Opcode::Placeholder) {
      parameters << ", " << node.name().str() << annotation(node, detail);
    } else if (node.opcode() == Opcode::Output) {
      body << "    " << format_node(node) << '\n';
    } else {
      if (detail == Detail::ShapesAndSources) {
        std::string comment = source_comment(node.origin.site.get());
        if (!comment.empty() && comment != last_comment) {
          body << (last_comment.empty() ? "" : "\n") << "    " << comment << '\n';
          last_comment = std::move(comment);
        }
      }
      body << "    " << node.name().str() << annotation(node, detail) << " = "
           << call_expression(node) << dying[node.id()] << '\n';
    }
  }
  return "def forward(self" + parameters.str() + "):\n" + body.str();
}

}  // namespace fxx
