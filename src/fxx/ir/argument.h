// The arguments of a node: constants and other nodes, nested in containers.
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
  enum class Kind : uint8_t {
    List,
    Tuple,
    Dict,        ///< Keys and values take turns.
    Slice,       ///< Start, stop and step.
    NamedTuple,  ///< The class, and then the fields.
  };
  Kind kind;
  Arguments items;
};

/// A constant that only the host language understands. `toStr` spells it as code would.
class HostObject : public c10::ivalue::PyObjectHolder {
 public:
  /// As a listing shows it.
  virtual std::string display() const = 0;
  virtual bool equals(const HostObject& other) const = 0;
};

/// An IValue would store the three enumerations as bare integers, so they stand apart.
struct Argument
    : std::variant<c10::IValue, c10::ScalarType, c10::Layout, c10::MemoryFormat, Node*, Sequence> {
  using Variant =
      std::variant<c10::IValue, c10::ScalarType, c10::Layout, c10::MemoryFormat, Node*, Sequence>;

  Argument() = default;
  // NOLINTBEGIN(misc-explicit-constructor): arguments are written as plain values.
  Argument(c10::IValue value) : Variant(std::in_place_type<c10::IValue>, std::move(value)) {}
  Argument(c10::ScalarType dtype) : Variant(std::in_place_type<c10::ScalarType>, dtype) {}
  Argument(c10::Layout layout) : Variant(std::in_place_type<c10::Layout>, layout) {}
  Argument(c10::MemoryFormat format) : Variant(std::in_place_type<c10::MemoryFormat>, format) {}
  Argument(Node* node) : Variant(std::in_place_type<Node*>, node) {}
  Argument(Sequence items) : Variant(std::in_place_type<Sequence>, std::move(items)) {}
  // NOLINTEND(misc-explicit-constructor)

  /// Each of these is null if the argument is anything else.
  Node* node() const {
    Node* const* held = std::get_if<Node*>(this);
    return held != nullptr ? *held : nullptr;
  }
  const Sequence* sequence() const { return std::get_if<Sequence>(this); }
  const c10::IValue* constant() const { return std::get_if<c10::IValue>(this); }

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

  /// Puts `f(node)` in the place of each node.
  template <class F>
  void substitute(const F& f) {
    if (Node* held = node()) {
      *this = f(held);
    } else if (auto* nested = std::get_if<Sequence>(this)) {
      for (Argument& item : nested->items) item.substitute(f);
    }
  }
};

struct Keyword {
  std::string name;
  Argument value;
};
using Keywords = std::vector<Keyword>;

/// The value of a keyword, or null.
const Argument* find_keyword(const Keywords& keywords, std::string_view name);

/// Stricter than `==`: 1 is not 1.0, and a tensor or a symbolic number equals only itself.
bool same_constant(const c10::IValue& a, const c10::IValue& b);
bool same_argument(const Argument& a, const Argument& b);

}  // namespace fxx
