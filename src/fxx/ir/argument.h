// The arguments of a node: constants and other nodes, nested in lists and tuples.
#pragma once

#include <ATen/core/ivalue.h>

#include <string>
#include <variant>
#include <vector>

namespace fxx {

class Node;
struct Argument;
using Arguments = std::vector<Argument>;

struct Sequence {
  enum class Kind : uint8_t { List, Tuple };
  Kind kind;
  Arguments items;
};

/// An IValue would store the three enumerations as bare integers, so they stand apart.
struct Argument
    : std::variant<c10::IValue, c10::ScalarType, c10::Layout, c10::MemoryFormat, Node*, Sequence> {
  using Variant =
      std::variant<c10::IValue, c10::ScalarType, c10::Layout, c10::MemoryFormat, Node*, Sequence>;

  Argument() = default;
  // NOLINTBEGIN(google-explicit-constructor): arguments are written as plain values.
  Argument(c10::IValue value) : Variant(std::in_place_type<c10::IValue>, std::move(value)) {}
  Argument(c10::ScalarType dtype) : Variant(std::in_place_type<c10::ScalarType>, dtype) {}
  Argument(c10::Layout layout) : Variant(std::in_place_type<c10::Layout>, layout) {}
  Argument(c10::MemoryFormat format) : Variant(std::in_place_type<c10::MemoryFormat>, format) {}
  Argument(Node* node) : Variant(std::in_place_type<Node*>, node) {}
  Argument(Sequence items) : Variant(std::in_place_type<Sequence>, std::move(items)) {}
  // NOLINTEND(google-explicit-constructor)

  /// The node, or null if this is anything else.
  Node* node() const {
    Node* const* held = std::get_if<Node*>(this);
    return held != nullptr ? *held : nullptr;
  }
  const Sequence* sequence() const { return std::get_if<Sequence>(this); }

  template <class Visitor>
  decltype(auto) visit(Visitor&& visitor) const {
    return std::visit(std::forward<Visitor>(visitor), static_cast<const Variant&>(*this));
  }

  template <class F>
  void for_each_node(const F& f) const {
    if (Node* held = node()) {
      f(held);
    } else if (const Sequence* nested = sequence()) {
      for (const Argument& item : nested->items) item.for_each_node(f);
    }
  }
};

struct Keyword {
  std::string name;
  Argument value;
};
using Keywords = std::vector<Keyword>;

}  // namespace fxx
