// The intermediate representation. A graph is a list of nodes in the order they run:
//
//   placeholder    an input named `target`, with the default `args[0]` if there is one
//   get_attr       the attribute of the owning module at the dotted path `target`
//   call_function  `target(*args, **kwargs)`
//   call_method    `args[0].target(*args[1:], **kwargs)`
//   call_module    calls the submodule at the dotted path `target`
//   output         returns `args[0]`, and is the last node
//
// The recorder spells a call of a dispatcher operator as Python would: by position up to the last
// argument that differs from its default, and keyword-only ones by name. Calls may mutate their
// arguments, so the order of nodes matters beyond the flow of values.
//
// A node's memory lasts as long as its graph, even once it is erased, and its arguments name only
// nodes of that graph. So no sequence of edits leaves a dangling pointer.
#pragma once

#include <c10/util/FunctionRef.h>

#include <bitset>
#include <memory>
#include <optional>
#include <span>

#include "fxx/ir/argument.h"
#include "fxx/ir/name.h"
#include "fxx/ir/origin.h"
#include "fxx/ir/target.h"
#include "fxx/ir/value.h"

namespace fxx {

/// `Root` is the node before the first and after the last, which closes the list into a ring.
enum class Opcode : uint8_t {
  Placeholder,
  GetAttr,
  CallFunction,
  CallMethod,
  CallModule,
  Output,
  Root
};

constexpr std::array<std::string_view, 7> kOpcodeNames = {
    "placeholder", "get_attr", "call_function", "call_method", "call_module", "output", "root"};
inline std::string_view to_string(Opcode opcode) {
  return kOpcodeNames.at(static_cast<size_t>(opcode));
}

/// One node's reading of another, however many of its arguments name it.
struct Use {
  Node* value;
  Node* user;
  Use* previous = nullptr;  ///< Among the uses of `value`.
  Use* next = nullptr;
};

/// Walks a linked list from `first` up to `last`.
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

  Chain(Item* first, Item* last) : first_(first), last_(last) {}
  Iterator begin() const { return {first_}; }
  Iterator end() const { return {last_}; }
  bool empty() const { return first_ == last_; }

 private:
  Item* first_;
  Item* last_;
};

class Node {
 public:
  Node(uint32_t id, Opcode opcode, Name name, Target target);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node() = default;

  /// Dense and unique in the graph, for tables that hold something about each node.
  uint32_t id() const { return id_; }
  Opcode opcode() const { return opcode_; }
  bool erased() const { return erased_; }
  Name name() const { return name_; }
  const Target& target() const { return target_; }
  /// The target of any node but a `call_function`.
  const std::string& path() const;
  const Arguments& args() const { return args_; }
  const Keywords& kwargs() const { return kwargs_ ? *kwargs_ : kNoKeywords; }

  bool is_call() const { return opcode_ >= Opcode::CallFunction && opcode_ <= Opcode::CallModule; }

  /// The distinct nodes among the arguments, in order of appearance.
  std::span<const Use> inputs() const { return {inputs_.data(), inputs_.size()}; }
  /// In the order in which the users last had their arguments set.
  Chain<const Use, &Use::next> uses() const { return {first_use_, nullptr}; }
  size_t user_count() const;

  /// These work on an erased node too, so a walk may erase as it goes.
  Node* next() const { return live<&Node::next_>(); }
  Node* previous() const { return live<&Node::previous_>(); }

 private:
  friend class Graph;

  template <auto kLink>
  Node* live() const {
    Node* node = this->*kLink;
    while (node->erased_) node = node->*kLink;
    return node;
  }
  static inline const Keywords kNoKeywords;

  void set_arguments(Arguments args, Keywords kwargs);
  template <class F>
  void substitute(const F& f);
  void link_inputs();
  void unlink_inputs();

  uint32_t id_;
  Opcode opcode_;
  bool erased_ = false;
  // A walk over the graph reads no further than this.
  Node* previous_ = this;
  Node* next_ = this;
  Use* first_use_ = nullptr;
  c10::SmallVector<Use, 2> inputs_;

  Use* last_use_ = nullptr;
  Name name_;
  Target target_;
  Arguments args_;
  std::unique_ptr<Keywords> kwargs_;  ///< Most nodes have none.

 public:
  Value value;
  Origin origin;
};

/// Every edit checks its request first, and throws `c10::Error` with the graph unchanged.
class Graph {
 public:
  /// New nodes go directly before or directly after `anchor`.
  struct InsertionPoint {
    Node* anchor;
    bool after = false;
  };
  using NodeMap = c10::function_ref<Argument(Node*)>;

  Graph();
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() = default;

  Chain<Node, &Node::next> nodes() const { return {root()->next(), root()}; }
  Chain<Node, &Node::previous> nodes_backwards() const { return {root()->previous(), root()}; }
  Node* root() const { return &at(0); }
  Node* last() const { return root()->previous(); }
  size_t node_count() const { return node_count_; }
  /// One more than the highest id.
  size_t id_limit() const { return id_limit_; }
  /// Grows with each edit.
  uint64_t version() const { return version_; }
  /// Throws unless `node` is in this graph and not erased.
  void require_member(const Node& node) const;
  /// Grows along the list. The first call after a change of order numbers all the nodes.
  uint32_t position(const Node& node) const;

  /// Adds a node at the insertion point, with the first free name from `name` on.
  Node* create(Opcode opcode, Name name, Target target, Arguments args = {}, Keywords kwargs = {});
  Node* call(Target target, Arguments args, Keywords kwargs = {});
  Node* output(Arguments results);
  /// Adds an input right after the node `after`, or at the very front if that is null.
  Node* placeholder(std::string_view name, Node* after);
  /// Adds an input at the end.
  Node* placeholder(std::string_view name) { return placeholder(name, last()); }
  /// Adds a node like `original`, which may be another graph's, with `map` of each of its inputs.
  Node* copy(const Node& original, NodeMap map);
  /// Sets the insertion point, which is first the end of the graph, and returns the old one.
  InsertionPoint insert_at(InsertionPoint point) { return std::exchange(insertion_, point); }

  void set_arguments(Node& node, Arguments args, Keywords kwargs);
  void replace_input(Node& user, const Node& old, const Argument& replacement);
  void replace_uses(const Node& old, const Argument& replacement);
  /// Opcode and target need not fit each other until `verify`, so either may change first.
  void retarget(Node& node, Opcode opcode, Target target);
  void rename(Node& node, Name name);
  void move_before(Node& node, Node& anchor);
  /// The node must have no users. Its own inputs become None.
  void erase(Node& node);

  /// Throws unless names are unique, targets fit opcodes, and nodes are defined before their use.
  void verify() const;
  /// Whether the graph has, or once had, nodes of this kind.
  bool has_had(Opcode opcode) const { return opcodes_.test(static_cast<size_t>(opcode)); }

 private:
  /// Nodes lie side by side in blocks, which makes a walk quick, and never move.
  static constexpr size_t kBlockSize = 16;
  using Block = std::array<std::optional<Node>, kBlockSize>;

  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): every id below the limit has its node.
  Node& at(size_t id) const { return *(*arena_[id / kBlockSize])[id % kBlockSize]; }
  Node* allocate(Opcode opcode, Name name, Target target);
  Node* insert(InsertionPoint point, Opcode opcode, Name name, Target target);
  void require_members(const Argument& argument) const;
  void require_members(const Arguments& args, const Keywords& kwargs) const;
  void note_target(const Node& node);
  void link(Node& node, Node& before);
  static void unlink(Node& node);

  std::vector<std::unique_ptr<Block>> arena_;
  uint32_t id_limit_ = 0;
  Namespace names_;
  InsertionPoint insertion_{};
  size_t node_count_ = 0;
  uint64_t version_ = 0;
  std::bitset<kOpcodeNames.size()> opcodes_;
  bool renamed_ = false;     ///< Until then, names are unique by construction.
  bool has_misfit_ = false;  ///< Whether a target has ever been wrong for its opcode.
  mutable std::vector<uint32_t> positions_;
};

/// Moves the insertion point for as long as it lives.
class Inserting {
 public:
  Inserting(Graph& graph, Graph::InsertionPoint point)
      : graph_(graph), saved_(graph.insert_at(point)) {}
  Inserting(const Inserting&) = delete;
  Inserting& operator=(const Inserting&) = delete;
  ~Inserting() { graph_.insert_at(saved_); }

 private:
  Graph& graph_;
  Graph::InsertionPoint saved_;
};

/// The operator or the builtin that a node calls, if it calls one.
const Operator* operator_of(const Node& node);
std::optional<Builtin> builtin_of(const Node& node);
/// What a finished graph returns.
const Arguments& results_of(const Graph& graph);

/// For each node, by id, the node that reads it last. Null if nothing reads it.
std::vector<const Node*> last_readers(const Graph& graph);

}  // namespace fxx
