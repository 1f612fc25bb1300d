// The intermediate representation. A graph is a list of nodes in the order they run:
//
//   placeholder    an input of the graph
//   call_function  `target(*args, **kwargs)`
//   output         returns `args[0]`, and is the last node
//
// A call of a dispatcher operator spells its arguments as Python would: by position up to the last
// one that differs from its default, and keyword-only ones by name. Operators may mutate their
// arguments, so the order of nodes matters beyond the flow of values.
#pragma once

#include <deque>
#include <memory>
#include <span>

#include "fxx/ir/argument.h"
#include "fxx/ir/name.h"
#include "fxx/ir/origin.h"
#include "fxx/ir/target.h"
#include "fxx/ir/value.h"

namespace fxx {

enum class Opcode : uint8_t { Placeholder, CallFunction, Output };

std::string_view to_string(Opcode opcode);

/// One node's reading of another, however many of its arguments name it.
struct Use {
  Node* value;
  Node* user;
  Use* next = nullptr;  ///< The next use of `value`.
};

/// Walks a list that is linked through `Item::next`.
template <class Item, auto kNext>
class Chain {
 public:
  struct Iterator {
    Item* item;
    Item& operator*() const { return *item; }
    Iterator& operator++() {
      item = std::invoke(kNext, item);
      return *this;
    }
    bool operator==(const Iterator&) const = default;
  };

  explicit Chain(Item* first) : first_(first) {}
  Iterator begin() const { return {first_}; }
  Iterator end() const { return {nullptr}; }
  bool empty() const { return first_ == nullptr; }

 private:
  Item* first_;
};

class Node {
 public:
  Node(uint32_t id, Opcode opcode, Name name, Target target, Arguments args, Keywords kwargs);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  /// Dense and unique in the graph, for tables that hold something about each node.
  uint32_t id() const { return id_; }
  Opcode opcode() const { return opcode_; }
  Name name() const { return name_; }
  const Target& target() const { return target_; }
  const Arguments& args() const { return args_; }
  const Keywords& kwargs() const { return kwargs_; }

  /// The distinct nodes among the arguments, in order of appearance.
  std::span<const Use> inputs() const { return inputs_; }
  /// In order of creation.
  Chain<const Use, &Use::next> uses() const { return Chain<const Use, &Use::next>(first_use_); }
  size_t user_count() const;

  Node* next() const { return next_; }
  Node* previous() const { return previous_; }

  Value value;
  Origin origin;

 private:
  friend class Graph;

  uint32_t id_;
  Opcode opcode_;
  Name name_;
  Target target_;
  Arguments args_;
  Keywords kwargs_;
  std::vector<Use> inputs_;
  Use* first_use_ = nullptr;
  Use* last_use_ = nullptr;
  Node* previous_ = nullptr;
  Node* next_ = nullptr;
};

class Graph {
 public:
  Graph() = default;
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  /// Adds an input right after the node `after`, or at the very front if that is null.
  Node* placeholder(std::string_view name, Node* after);
  /// Adds an input at the end.
  Node* placeholder(std::string_view name) { return placeholder(name, last_); }
  Node* call(Target target, Arguments args, Keywords kwargs = {});
  Node* output(Arguments results);

  Chain<Node, &Node::next> nodes() const { return Chain<Node, &Node::next>(first_); }
  Node* last() const { return last_; }
  size_t size() const { return arena_.size(); }

  /// Throws unless inputs come first, every node is defined in this graph before it is used,
  /// calls of operators fit their schemas, and the one output comes last.
  void verify() const;

 private:
  Node* insert(Node* after, Opcode opcode, Name name, Target target = {}, Arguments args = {},
               Keywords kwargs = {});

  std::deque<Node> arena_;
  Namespace names_;
  Node* first_ = nullptr;
  Node* last_ = nullptr;
};

}  // namespace fxx
