#include "fxx/ir/graph.h"

#include <ATen/core/function_schema.h>

#include <algorithm>
#include <array>

namespace fxx {
namespace {

void verify_call(const Node& node, const c10::FunctionSchema& schema) {
  const auto& formals = schema.arguments();
  TORCH_CHECK(node.args().size() <= formals.size(), "node '", node.name().str(),
              "' has too many arguments for ", schema);
  size_t keywords = 0;
  for (const c10::Argument& formal : std::span(formals).subspan(node.args().size())) {
    const bool given = std::ranges::count(node.kwargs(), formal.name(), &Keyword::name) > 0;
    TORCH_CHECK(given || formal.default_value(), "node '", node.name().str(),
                "' lacks the argument '", formal.name(), "' of ", schema);
    keywords += given ? 1 : 0;
  }
  TORCH_CHECK(keywords == node.kwargs().size(), "node '", node.name().str(),
              "' has a keyword that does not fit ", schema);
}

}  // namespace

std::string_view to_string(Opcode opcode) {
  constexpr std::array<std::string_view, 3> kNames = {"placeholder", "call_function", "output"};
  return kNames.at(static_cast<size_t>(opcode));
}

Node::Node(uint32_t id, Opcode opcode, Name name, Target target, Arguments args, Keywords kwargs)
    : id_(id),
      opcode_(opcode),
      name_(name),
      target_(std::move(target)),
      args_(std::move(args)),
      kwargs_(std::move(kwargs)) {
  const auto for_each_input = [this](const auto& f) {
    for (const Argument& arg : args_) arg.for_each_node(f);
    for (const Keyword& keyword : kwargs_) keyword.value.for_each_node(f);
  };
  // Uses are linked by address, so the vector must never grow.
  size_t mentions = 0;
  for_each_input([&](Node*) { ++mentions; });
  inputs_.reserve(mentions);
  for_each_input([this](Node* input) {
    if (input->last_use_ != nullptr && input->last_use_->user == this) return;
    Use* use = &inputs_.emplace_back(Use{input, this});
    (input->last_use_ != nullptr ? input->last_use_->next : input->first_use_) = use;
    input->last_use_ = use;
  });
}

size_t Node::user_count() const {
  size_t count = 0;
  for ([[maybe_unused]] const Use& use : uses()) ++count;
  return count;
}

Node* Graph::placeholder(std::string_view name, Node* after) {
  return insert(after, Opcode::Placeholder, names_.claim_parameter(Name::parse(name)));
}

Node* Graph::call(Target target, Arguments args, Keywords kwargs) {
  const Name name = names_.claim(node_name(target));
  return insert(last_, Opcode::CallFunction, name, std::move(target), std::move(args),
                std::move(kwargs));
}

Node* Graph::output(Arguments results) {
  Arguments args;
  args.emplace_back(Sequence{Sequence::Kind::Tuple, std::move(results)});
  return insert(last_, Opcode::Output, names_.claim({Stem("output")}), {}, std::move(args));
}

Node* Graph::insert(Node* after, Opcode opcode, Name name, Target target, Arguments args,
                    Keywords kwargs) {
  Node* node = &arena_.emplace_back(static_cast<uint32_t>(arena_.size()), opcode, name,
                                    std::move(target), std::move(args), std::move(kwargs));
  Node*& forward = after != nullptr ? after->next_ : first_;
  node->previous_ = after;
  node->next_ = std::exchange(forward, node);
  (node->next_ != nullptr ? node->next_->previous_ : last_) = node;
  return node;
}

void Graph::verify() const {
  TORCH_CHECK(last_ != nullptr && last_->opcode() == Opcode::Output, "the graph has no output");
  std::vector<const Node*> defined(size());
  for (const Node& node : nodes()) {
    for (const Use& use : node.inputs()) {
      TORCH_CHECK(use.value->id() < size() && defined[use.value->id()] == use.value, "node '",
                  node.name().str(), "' uses '", use.value->name().str(),
                  "', which this graph does not define before it");
    }
    TORCH_CHECK(node.opcode() != Opcode::Output || &node == last_, "the output is not last");
    TORCH_CHECK(node.opcode() != Opcode::Placeholder || node.previous() == nullptr ||
                    node.previous()->opcode() == Opcode::Placeholder,
                "the input '", node.name().str(), "' comes after a call");
    if (const auto* op = std::get_if<const Operator*>(&node.target())) {
      verify_call(node, (*op)->schema());
    }
    defined[node.id()] = &node;
  }
}

}  // namespace fxx
