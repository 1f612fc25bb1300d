#include "fxx/ir/print.h"

#include <c10/util/overloaded.h>

#include <array>
#include <charconv>
#include <cmath>

namespace fxx {
namespace {

/// A listing marks nodes with `%` and shows strings bare. The other style is Python's `repr`.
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
  if (value.isPyObject()) {
    const auto* object = dynamic_cast<const HostObject*>(value.toPyObjectHolder().get());
    return object != nullptr && style == Style::Listing ? object->display()
                                                        : value.toPyObjectHolder()->toStr();
  }
  return c10::str(value);
}

std::string format_memory_format(c10::MemoryFormat format) {
  constexpr std::array kNames = {"contiguous_format", "preserve_format", "channels_last",
                                 "channels_last_3d"};
  return c10::str("torch.", kNames.at(static_cast<size_t>(format)));
}

std::string format(const Argument& argument, Style style);

std::string format_sequence(const Sequence& sequence, Style style) {
  using enum Sequence::Kind;
  std::vector<std::string> items;
  for (const Argument& item : sequence.items)
    items.push_back(format(item, sequence.kind == Slice ? Style::Code : style));
  if (sequence.kind == NamedTuple) items.erase(items.begin());
  return enclose(sequence.kind == NamedTuple ? Tuple : sequence.kind, items);
}

std::string format(const Argument& argument, Style style) {
  return argument.visit(c10::overloaded(
      [&](const c10::IValue& value) { return format_constant(value, style); },
      [](c10::ScalarType dtype) { return dtype_name(dtype); },
      [](c10::Layout layout) { return layout_name(layout); },
      [](c10::MemoryFormat memory_format) { return format_memory_format(memory_format); },
      [&](Node* node) { return (style == Style::Listing ? "%" : "") + node->name().str(); },
      [&](const Sequence& sequence) { return format_sequence(sequence, style); }));
}

/// As Python's `str`.
std::string display(const Argument& argument) {
  return format(argument, argument.constant() != nullptr ? Style::Listing : Style::Code);
}

}  // namespace

std::string layout_name(c10::Layout layout) {
  constexpr std::array kNames = {"strided",    "sparse_coo", "sparse_csr", "_mkldnn",
                                 "sparse_csc", "sparse_bsr", "sparse_bsc", "jagged"};
  return c10::str("torch.", kNames.at(static_cast<size_t>(layout)));
}

std::string dtype_name(c10::ScalarType dtype) {
  return c10::str("torch.", c10::getDtypeNames(dtype).first);
}

std::string quote(std::string_view text) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string result = "'";
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (c == '\'' || c == '\\') {
      result += {'\\', c};
    } else if (c == '\n') {
      result += "\\n";
    } else if (byte < 0x20 || byte == 0x7f) {
      result += {'\\', 'x', kHex[byte / 16], kHex[byte % 16]};
    } else {
      result += c;
    }
  }
  return result + '\'';
}

std::string enclose(Sequence::Kind kind, std::span<const std::string> items) {
  using enum Sequence::Kind;
  if (kind == NamedTuple) return items.front() + enclose(Tuple, items.subspan(1));
  std::string text;
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) text += kind == Dict && i % 2 == 1 ? ": " : ", ";
    text += items[i];
  }
  switch (kind) {
    case List: return '[' + text + ']';
    case Dict: return '{' + text + '}';
    case Slice: return "slice(" + text + ')';
    default: return '(' + text + (items.size() == 1 ? ",)" : ")");
  }
}

std::string format_argument(const Argument& argument) { return format(argument, Style::Code); }

std::string format_node(const Node& node, const std::string& type) {
  const std::string first = node.is_call() || node.args().empty() ? "" : display(node.args()[0]);
  if (node.opcode() == Opcode::Output) return "return " + first;
  std::string text = c10::str('%', node.name().str(), " : ", type, type.empty() ? "" : " ",
                              "[num_users=", node.user_count(), "] = ", to_string(node.opcode()),
                              "[target=", qualified_name(node.target()), ']');
  if (!node.is_call()) return node.args().empty() ? text : text + "(default=" + first + ')';
  std::vector<std::string> keywords;
  for (const auto& [key, value] : node.kwargs())
    keywords.insert(keywords.end(), {key, format(value, Style::Listing)});
  return c10::str(text,
                  "(args = ", format_sequence({Sequence::Kind::Tuple, node.args()}, Style::Listing),
                  ", kwargs = ", enclose(Sequence::Kind::Dict, keywords), ')');
}

std::string format_graph(const Graph& graph) {
  std::string text = "graph():";
  for (const Node& node : graph.nodes()) text += "\n    " + format_node(node);
  return text;
}

}  // namespace fxx
