#include "fxx/ir/graph.h"

namespace fxx {
namespace {

template <class F>
void substitute(Arguments& args, Keywords& kwargs, const F& f) {
  for (Argument& arg : args) arg.substitute(f);
  for (Keyword& keyword : kwargs) keyword.value.substitute(f);
}

}  // namespace

Node::Node(uint32_t id, Opcode opcode, Name name, Target target)
    : id_(id), opcode_(opcode), name_(name), target_(std::move(target)) {}

const std::string& Node::path() const {
  const auto* text = std::get_if<std::string>(&target_);
  TORCH_CHECK_VALUE(text != nullptr, "Node ", name_.str(), " is a ", to_string(opcode_),
                    ", so its target must be a str, but it is ", qualified_name(target_));
  return *text;
}

size_t Node::user_count() const {
  size_t count = 0;
  for ([[maybe_unused]] const Use& use : uses()) ++count;
  return count;
}

void Node::link_inputs() {
  const auto for_each_input = [this](const auto& f) {
    for (const Argument& arg : args_) arg.for_each_node(f);
    for (const Keyword& keyword : kwargs_) keyword.value.for_each_node(f);
  };
  // Uses are linked by address, so the vector must not grow while it fills.
  size_t mentions = 0;
  for_each_input([&](Node*) { ++mentions; });
  inputs_.reserve(mentions);
  for_each_input([this](Node* input) {
    if (input->last_use_ != nullptr && input->last_use_->user == this) return;
    Use* use = &inputs_.emplace_back(Use{input, this, input->last_use_});
    (use->previous != nullptr ? use->previous->next : input->first_use_) = use;
    input->last_use_ = use;
  });
}

void Node::unlink_inputs() {
  for (const Use& use : inputs_) {
    (use.previous != nullptr ? use.previous->next : use.value->first_use_) = use.next;
    (use.next != nullptr ? use.next->previous : use.value->last_use_) = use.previous;
  }
  inputs_.clear();
}

Graph::Graph() {
  arena_.emplace_back(new Node(0, Opcode::Root, {Stem("")}, {}));
  insertion_ = {root()};
}

void Graph::require_member(const Node& node) const {
  TORCH_CHECK(node.id() < id_limit() && arena_[node.id()].get() == &node, "Node '",
              node.name().str(),
              "' does not belong to this Graph. To copy nodes from another graph, give node_copy "
              "an arg_transform that maps their arguments");
  TORCH_CHECK(!node.erased(), "Node '", node.name().str(), "' has been erased from its Graph");
}

void Graph::require_members(const Argument& argument) const {
  argument.for_each_node([this](const Node* input) {
    require_member(*input);
    TORCH_CHECK(input != root(), "the root of a Graph has no value");
  });
}

void Graph::require_members(const Arguments& args, const Keywords& kwargs) const {
  for (const Argument& arg : args) require_members(arg);
  for (const Keyword& keyword : kwargs) require_members(keyword.value);
}

uint32_t Graph::position(const Node& node) const {
  require_member(node);
  if (positions_.empty()) {
    positions_.resize(id_limit());
    uint32_t count = 0;
    for (const Node& each : nodes()) positions_[each.id()] = ++count;
  }
  return positions_[node.id()];
}

void Graph::link(Node& node, Node& before) {
  node.next_ = &before;
  node.previous_ = std::exchange(before.previous_, &node);
  node.previous_->next_ = &node;
  positions_.clear();
  ++version_;
}

void Graph::unlink(Node& node) {
  node.previous_->next_ = node.next_;
  node.next_->previous_ = node.previous_;
}

Node* Graph::insert(InsertionPoint point, Opcode opcode, Name name, Target target) {
  const auto id = static_cast<uint32_t>(id_limit());
  Node* node = arena_.emplace_back(new Node(id, opcode, name, std::move(target))).get();
  link(*node, point.after ? *point.anchor->next_ : *point.anchor);
  ++node_count_;
  return node;
}

Node* Graph::create(Opcode opcode, Name name, Target target, Arguments args, Keywords kwargs) {
  TORCH_CHECK(!insertion_.anchor->erased(), "cannot insert next to '",
              insertion_.anchor->name().str(), "', which has been erased");
  require_members(args, kwargs);
  Node* node = insert(insertion_, opcode, names_.claim(name), std::move(target));
  node->args_ = std::move(args);
  node->kwargs_ = std::move(kwargs);
  node->link_inputs();
  return node;
}

Node* Graph::call(Target target, Arguments args, Keywords kwargs) {
  const Name name = node_name(target);
  return create(Opcode::CallFunction, name, std::move(target), std::move(args), std::move(kwargs));
}

Node* Graph::output(Arguments results) {
  Arguments args;
  args.emplace_back(Sequence{Sequence::Kind::Tuple, std::move(results)});
  return create(Opcode::Output, {Stem("output")}, "output", std::move(args));
}

Node* Graph::placeholder(std::string_view name, Node* after) {
  const Name claimed = names_.claim_parameter(Name::parse(name));
  return insert({after != nullptr ? after : root(), true}, Opcode::Placeholder, claimed,
                claimed.str());
}

Node* Graph::copy(const Node& original, NodeMap map) {
  TORCH_CHECK(original.opcode() != Opcode::Root, "the root of a Graph cannot be copied");
  Arguments args = original.args();
  Keywords kwargs = original.kwargs();
  substitute(args, kwargs, map);
  Node* node = create(original.opcode(), original.name(), original.target(), std::move(args),
                      std::move(kwargs));
  node->value = original.value;
  node->origin = original.origin;
  return node;
}

void Graph::set_arguments(Node& node, Arguments args, Keywords kwargs) {
  require_members(&node);
  require_members(args, kwargs);
  node.unlink_inputs();
  std::swap(node.args_, args);
  std::swap(node.kwargs_, kwargs);
  node.link_inputs();
  ++version_;
}

void Graph::replace_input(Node& user, const Node& old, const Argument& replacement) {
  require_members(&user);
  require_members(replacement);
  user.unlink_inputs();
  substitute(user.args_, user.kwargs_,
             [&](Node* input) { return input == &old ? replacement : input; });
  user.link_inputs();
  ++version_;
}

void Graph::replace_uses(const Node& old, const Argument& replacement) {
  c10::SmallVector<Node*, 8> users;
  for (const Use& use : old.uses()) users.push_back(use.user);
  for (Node* user : users) replace_input(*user, old, replacement);
}

void Graph::retarget(Node& node, Opcode opcode, Target target) {
  require_members(&node);
  node.opcode_ = opcode;
  std::swap(node.target_, target);
  ++version_;
}

void Graph::rename(Node& node, Name name) {
  require_members(&node);
  names_.take(name);
  node.name_ = name;
  renamed_ = true;
  ++version_;
}

void Graph::move_before(Node& node, Node& anchor) {
  require_members(&node);
  require_member(anchor);
  if (&node == &anchor) return;
  unlink(node);
  link(node, anchor);
}

void Graph::erase(Node& node) {
  require_members(&node);
  TORCH_CHECK(node.uses().empty(), "Tried to erase Node ", node.name().str(), " but it still had ",
              node.user_count(), " users in the graph, such as ",
              node.first_use_->user->name().str());
  unlink(node);
  node.unlink_inputs();
  substitute(node.args_, node.kwargs_, [](Node*) { return Argument(); });
  node.erased_ = true;
  --node_count_;
  ++version_;
}

void Graph::verify() const {
  std::vector<bool> defined(id_limit());
  Namespace names;
  for (const Node& node : nodes()) {
    for (const Use& use : node.inputs()) {
      TORCH_CHECK(defined[use.value->id()], "Argument '", use.value->name().str(), "' of Node '",
                  node.name().str(), "' was used before it has been defined! Please check that ",
                  "Nodes in the graph are topologically ordered");
    }
    defined[node.id()] = true;
    TORCH_CHECK(!renamed_ || names.take(node.name()), "Node redefined name ", node.name().str(),
                '!');
    if (node.opcode() != Opcode::CallFunction) {
      node.path();
    } else {
      TORCH_CHECK_VALUE(!std::holds_alternative<std::string>(node.target()), "Node ",
                        node.name().str(),
                        " is a call_function, so its target must be a Callable, but it is a str");
    }
  }
}

std::vector<const Node*> last_readers(const Graph& graph) {
  std::vector<const Node*> readers(graph.id_limit());
  for (const Node& node : graph.nodes()) {
    for (const Use& use : node.inputs()) readers[use.value->id()] = &node;
  }
  return readers;
}

}  // namespace fxx
