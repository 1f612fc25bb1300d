#include "fxx/ir/graph.h"

namespace fxx {
namespace {

bool has_fitting_target(const Node& node) {
  return std::holds_alternative<Text>(node.target()) != (node.opcode() == Opcode::CallFunction);
}

}  // namespace

Node::Node(uint32_t id, Opcode opcode, Name name, Target target)
    : id_(id), opcode_(opcode), name_(name), target_(std::move(target)) {}

const std::string& Node::path() const {
  const auto* text = std::get_if<Text>(&target_);
  TORCH_CHECK_VALUE(text != nullptr, "Node ", name_.str(), " is a ", to_string(opcode_),
                    ", so its target must be a str, but it is ", qualified_name(target_));
  return text->str();
}

size_t Node::user_count() const {
  size_t count = 0;
  for ([[maybe_unused]] const Use& use : uses()) ++count;
  return count;
}

void Node::set_arguments(Arguments args, Keywords kwargs) {
  unlink_inputs();
  // The old values die last, as that may run a host's code.
  std::swap(args_, args);
  const auto old = std::exchange(
      kwargs_, kwargs.empty() ? nullptr : std::make_unique<Keywords>(std::move(kwargs)));
  link_inputs();
}

template <class F>
void Node::substitute(const F& f) {
  unlink_inputs();
  for (Argument& arg : args_) arg.substitute(f);
  for (Keyword& keyword : kwargs_ ? std::span(*kwargs_) : std::span<Keyword>())
    keyword.value.substitute(f);
  link_inputs();
}

void Node::link_inputs() {
  const auto for_each_input = [this](const auto& f) {
    for (const Argument& arg : args_) arg.for_each_node(f);
    for (const Keyword& keyword : kwargs()) keyword.value.for_each_node(f);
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

Graph::Graph() { insertion_ = {allocate(Opcode::Root, {Stem("")}, Text(""))}; }

Node* Graph::allocate(Opcode opcode, Name name, Target target) {
  const uint32_t id = id_limit_++;
  if (id % kBlockSize == 0) arena_.emplace_back(new Block);
  return &(*arena_.back())[id % kBlockSize].emplace(id, opcode, name, std::move(target));
}

void Graph::note_target(const Node& node) {
  opcodes_.set(static_cast<size_t>(node.opcode()));
  has_misfit_ = has_misfit_ || !has_fitting_target(node);
}

void Graph::require_member(const Node& node) const {
  TORCH_CHECK(node.id() < id_limit() && &at(node.id()) == &node, "Node '", node.name().str(),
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
  Node* node = allocate(opcode, name, std::move(target));
  note_target(*node);
  link(*node, point.after ? *point.anchor->next_ : *point.anchor);
  ++node_count_;
  return node;
}

Node* Graph::create(Opcode opcode, Name name, Target target, Arguments args, Keywords kwargs) {
  TORCH_CHECK(!insertion_.anchor->erased(), "cannot insert next to '",
              insertion_.anchor->name().str(), "', which has been erased");
  require_members(args, kwargs);
  Node* node = insert(insertion_, opcode, names_.claim(name), std::move(target));
  node->set_arguments(std::move(args), std::move(kwargs));
  return node;
}

Node* Graph::call(Target target, Arguments args, Keywords kwargs) {
  const Name name = node_name(target);
  return create(Opcode::CallFunction, name, std::move(target), std::move(args), std::move(kwargs));
}

Node* Graph::output(Arguments results) {
  Arguments args;
  args.emplace_back(Sequence{Sequence::Kind::Tuple, std::move(results)});
  return create(Opcode::Output, {Stem("output")}, Text("output"), std::move(args));
}

Node* Graph::placeholder(std::string_view name, Node* after) {
  const Name claimed = names_.claim_parameter(Name::parse(name));
  return insert({after != nullptr ? after : root(), true}, Opcode::Placeholder, claimed,
                Text(claimed.str()));
}

Node* Graph::copy(const Node& original, NodeMap map) {
  TORCH_CHECK(original.opcode() != Opcode::Root, "the root of a Graph cannot be copied");
  Arguments args = original.args();
  Keywords kwargs = original.kwargs();
  for (Argument& arg : args) arg.substitute(map);
  for (Keyword& keyword : kwargs) keyword.value.substitute(map);
  Node* node = create(original.opcode(), original.name(), original.target(), std::move(args),
                      std::move(kwargs));
  node->value = original.value;
  node->origin = original.origin;
  return node;
}

void Graph::set_arguments(Node& node, Arguments args, Keywords kwargs) {
  require_members(&node);
  require_members(args, kwargs);
  node.set_arguments(std::move(args), std::move(kwargs));
  ++version_;
}

void Graph::replace_input(Node& user, const Node& old, const Argument& replacement) {
  require_members(&user);
  require_members(replacement);
  user.substitute([&](Node* input) { return input == &old ? replacement : input; });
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
  note_target(node);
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
  node.substitute([](Node*) { return Argument(); });
  node.erased_ = true;
  --node_count_;
  ++version_;
}

void Graph::verify() const {
  std::vector<char> defined(id_limit());
  Namespace names;
  for (const Node& node : nodes()) {
    for (const Use& use : node.inputs()) {
      TORCH_CHECK(defined[use.value->id()], "Argument '", use.value->name().str(), "' of Node '",
                  node.name().str(), "' was used before it has been defined! Please check that ",
                  "Nodes in the graph are topologically ordered");
    }
    defined[node.id()] = 1;
    TORCH_CHECK(!renamed_ || names.take(node.name()), "Node redefined name ", node.name().str(),
                '!');
    TORCH_CHECK_VALUE(!has_misfit_ || has_fitting_target(node), "Node ", node.name().str(),
                      " is a ", to_string(node.opcode()), ", so its target must be a ",
                      node.opcode() == Opcode::CallFunction ? "Callable" : "str");
  }
}

const Operator* operator_of(const Node& node) {
  const auto* op = std::get_if<const Operator*>(&node.target());
  return op != nullptr ? *op : nullptr;
}

std::optional<Builtin> builtin_of(const Node& node) {
  const auto* builtin = std::get_if<Builtin>(&node.target());
  return builtin != nullptr ? std::optional(*builtin) : std::nullopt;
}

const Arguments& results_of(const Graph& graph) {
  const Node& output = *graph.last();
  TORCH_CHECK(output.opcode() == Opcode::Output && output.args().size() == 1 &&
                  output.args().front().sequence() != nullptr,
              "the graph must end in an output that returns a tuple");
  return output.args().front().sequence()->items;
}

std::vector<const Node*> last_readers(const Graph& graph) {
  std::vector<const Node*> readers(graph.id_limit());
  for (const Node& node : graph.nodes()) {
    for (const Use& use : node.inputs()) readers[use.value->id()] = &node;
  }
  return readers;
}

}  // namespace fxx
