#include "fxx/passes/unflatten.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <deque>

#include "fxx/ir/refusal.h"
#include "fxx/ir/regions.h"
#include "fxx/record/number_nodes.h"

namespace fxx {
namespace {

const Operator& sym_size() {
  static const Operator& op = Operator::named("aten::sym_size.int");
  return op;
}

/// The node whose tensor `node` wrote to and returned, or null.
const Node* written_in_place(const Node& node) {
  const Operator* op = operator_of(node);
  if (op == nullptr || op->schema().returns().size() != 1 || node.args().empty()) return nullptr;
  const c10::AliasInfo* first = op->schema().arguments().front().alias_info();
  const c10::AliasInfo* result = op->schema().returns().front().alias_info();
  return first && result && first->isWrite() && result->isWrite() ? node.args().front().node()
                                                                  : nullptr;
}

bool same_graph(const Graph& a, const Graph& b) {
  if (a.node_count() != b.node_count()) return false;
  std::vector<Node*> twins(a.id_limit());
  const auto same = [&](Argument ours, const Argument& theirs) {
    ours.substitute([&](Node* node) { return twins[node->id()]; });
    return same_argument(ours, theirs);
  };
  Node* twin = b.root();
  for (const Node& node : a.nodes()) {
    twins[node.id()] = twin = twin->next();
    if (node.opcode() != twin->opcode()) return false;
    if (node.opcode() == Opcode::Placeholder) continue;
    if (!same_target(node.target(), twin->target()) || node.value.graph() != twin->value.graph() ||
        !std::ranges::equal(node.args(), twin->args(), same) ||
        !std::ranges::equal(node.kwargs(), twin->kwargs(), [&](auto& x, auto& y) {
          return x.name == y.name && same(x.value, y.value);
        })) {
      return false;
    }
  }
  return true;
}

/// By id, the nodes whose sizes decide some that the graph may hold as constants.
std::vector<bool> feed_measured_nodes(const Program& program) {
  std::vector<bool> feeds = program.measured;
  feeds.resize(program.graph->id_limit());
  for (const Node& node : program.graph->nodes_backwards()) {
    const Operator* op = operator_of(node);
    const bool gives_list =
        op != nullptr && node.value.items() != nullptr && op->schema().returns().size() == 1;
    const bool may_be_measured = program.measured.empty() && op != nullptr;
    if (!feeds[node.id()] && !gives_list && !may_be_measured) continue;
    for (const Use& use : node.inputs()) feeds[use.value->id()] = true;
  }
  return feeds;
}

/// One call, and its graph so far.
struct Frame {
  const ModuleCall* call = nullptr;
  Frame* caller = nullptr;
  std::string path;
  size_t earlier_calls = 0;
  const Program::SubmoduleCall* record = nullptr;
  bool is_open = true;
  bool reads_root = false;

  std::shared_ptr<Graph> graph = std::make_shared<Graph>();
  ska::flat_hash_map<const Node*, Node*> local;  ///< By the node of the flat graph.
  std::vector<Node*> inputs;
  Arguments results;
  ska::flat_hash_map<Text, size_t> callees;
  std::vector<bool> measured_inputs;
  std::vector<bool> measured_results;
  std::vector<Text> inlined;

  // These are in the caller's graph.
  Node* site = nullptr;
  Arguments passed;
  std::vector<Node*> items;

  bool is_preserved() const { return record != nullptr && record->preserved; }
  bool holds(const std::string& other) const {
    return path.empty() || (other.starts_with(path) && other[path.size()] == '.');
  }
  Text path_to(const std::string& other) {
    if (other == path) return Text(kOwnerAttribute);
    if (holds(other)) return Text(other.substr(path.empty() ? 0 : path.size() + 1));
    reads_root = true;
    return Text(c10::str(kRootAttribute, other.empty() ? "" : ".", other));
  }
  Node* get_attr(const std::string& other) {
    const Text target = path_to(other);
    return graph->create(Opcode::GetAttr, node_name(target), target);
  }
};

class Unflattener {
 public:
  Unflattener(const Program& program, std::span<const void* const> tensors,
              const Target& set_attribute)
      : program_(program),
        flat_(*program.graph),
        tensors_(tensors),
        set_attribute_(set_attribute),
        measured_(feed_measured_nodes(program)),
        homes_(flat_.id_limit()),
        state_of_(flat_.id_limit()),
        current_(&frames_.emplace_back()) {
    for (const Program::SubmoduleCall& call : program.calls)
      records_.emplace(call.module.get(), &call);
    for (size_t i = 0; i < program.inputs.size(); ++i) {
      const Node& input = *program.inputs[i].placeholder;
      if (program.inputs[i].kind == InputKind::User) {
        current_->local.emplace(&input, add_input(*current_, input.name().str(), input.value));
        homes_[input.id()] = current_;
      } else {
        state_of_[input.id()] = i;
        state_values_.push_back(&input);
        ties_[tensors[i]].push_back(i);
      }
    }
    for (const Node& node : flat_.nodes()) {
      const Operator* op = operator_of(node);
      reshapes_in_place_ |=
          op && op->handle().hasTag(at::Tag::inplace_view) && op->path() != "aten.detach_.default";
    }
  }

  std::vector<ModuleGraph> run() {
    for (const Node& node : flat_.nodes()) {
      if (node.opcode() == Opcode::Placeholder || is_on_demand(node)) continue;
      catch_up(flat_.position(node));
      if (node.opcode() == Opcode::Output) break;
      // PyTorch's checks of sizes belong to no module.
      if (node.origin.module || !node.uses().empty()) move_to(node.origin.module.get());
      copy(*current_, node);
      homes_[node.id()] = current_;
    }
    move_to(nullptr);
    finish_root();
    for (Frame* frame : closed_)
      frame->caller->graph->set_arguments(*frame->site, frame->passed, {});
    for (Frame* frame : closed_) finish(*frame);
    finish(*current_);
    return std::move(modules_);
  }

 private:
  /// Sizes are worked out where they are used, so that a module needs no more than its tensors.
  bool is_on_demand(const Node& node) const {
    const std::optional<Builtin> builtin = builtin_of(node);
    return node.value.graph() != nullptr || (builtin && is_arithmetic(*builtin)) ||
           (operator_of(node) == &sym_size() && !reshapes_in_place_);
  }

  /// Begins the calls, and makes the assignments, that come before a position. They may have no
  /// node.
  void catch_up(uint32_t position) {
    const auto is_due = [&](const Node* after) {
      return after == nullptr || flat_.position(*after) < position;
    };
    for (;;) {
      const auto assignments = std::span(program_.assignments).subspan(assigned_);
      if (!assignments.empty() && assignments[0].calls_before <= called_) {
        if (!is_due(assignments[0].after)) return;
        move_to(assignments[0].module.get());
        assign(assignments[0].input, *assignments[0].value, position);
        ++assigned_;
      } else if (called_ < program_.calls.size() && is_due(program_.calls[called_].after)) {
        const Program::SubmoduleCall& call = program_.calls[called_++];
        if (call.after != nullptr) move_to(call.module.get());
      } else {
        return;
      }
    }
  }

  void move_to(const ModuleCall* call) {
    if (call == current_->call) return;
    c10::SmallVector<const ModuleCall*, 8> chain;
    for (; call != nullptr; call = call->caller.get()) {
      if (!call->path.empty()) chain.push_back(call);
    }
    while (current_->caller != nullptr && std::ranges::count(chain, current_->call) == 0) close();
    for (auto next = std::ranges::find(chain, current_->call) - chain.begin(); next-- > 0;)
      open(*chain[next]);
  }

  void open(const ModuleCall& call) {
    Frame& frame = frames_.emplace_back();
    frame.call = &call;
    frame.caller = std::exchange(current_, &frame);
    frame.path = call.path;
    frame.earlier_calls = call_counts_[call.path]++;
    const auto record = records_.find(&call);
    if (record == records_.end()) return;
    frame.record = record->second;
    records_.erase(record);
    for (const Argument& input : frame.record->inputs) {
      if (input.node() != nullptr) {
        pass(frame, *input.node());
      } else {
        frame.passed.push_back(input);
        add_input(frame, "constant", {});
      }
    }
  }

  void close() {
    Frame& frame = *current_;
    const Text target(frame.path);
    frame.site = frame.caller->graph->create(Opcode::CallModule, node_name(target), target);
    for (const Argument& output : frame.record != nullptr ? frame.record->outputs : Arguments()) {
      if (output.node() != nullptr) {
        give_back(frame, *output.node());
      } else {
        frame.results.push_back(output);
      }
    }
    frame.is_open = false;
    closed_.push_back(&frame);
    current_ = frame.caller;
  }

  static Node* add_input(Frame& frame, const std::string& name, const Value& value) {
    Node* input =
        frame.graph->placeholder(name, frame.inputs.empty() ? nullptr : frame.inputs.back());
    input->value = value;
    return frame.inputs.emplace_back(input);
  }

  Node* pass(Frame& frame, const Node& node) {
    {
      std::optional<Inserting> before_call;
      if (frame.site != nullptr)
        before_call.emplace(*frame.caller->graph, Graph::InsertionPoint{frame.site});
      frame.passed.emplace_back(value_in(*frame.caller, node));
    }
    Node* input = add_input(frame, node.name().str(), node.value);
    frame.measured_inputs.resize(frame.inputs.size());
    frame.measured_inputs.back() = measured_[node.id()];
    frame.local.emplace(&node, input);
    return input;
  }

  void give_back(Frame& frame, const Node& node) {
    frame.results.emplace_back(value_in(frame, node));
    frame.measured_results.resize(frame.results.size());
    frame.measured_results.back() = measured_[node.id()];
    const Inserting after_call(*frame.caller->graph, {frame.site, /*after=*/true});
    Node* item = frame.caller->graph->call(
        Builtin::GetItem, {frame.site, c10::IValue(std::ssize(frame.results) - 1)});
    item->value = node.value;
    frame.items.push_back(item);
    frame.caller->local[&node] = item;
    if (homes_[node.id()] == &frame) homes_[node.id()] = frame.caller;
  }

  Node* copy(Frame& frame, const Node& node) {
    if (const auto* body = node.value.graph()) {
      note_inlined(frame, **body);
      return frame.local[&node] = add_subgraph(*frame.graph, node.name().stem.text(), *body);
    }
    Node* made = frame.graph->copy(node, [&](Node* input) { return value_in(frame, *input); });
    return frame.local[&node] = made;
  }

  static void note_inlined(Frame& frame, const Graph& body) {
    any_node(body, [&](const Node& node) {
      const ModuleCall* call = node.is_call() ? node.origin.module.get() : nullptr;
      for (; call != nullptr && call->path != frame.path && !call->path.empty();
           call = call->caller.get()) {
        if (const Text path = frame.path_to(call->path);
            std::ranges::count(frame.inlined, path) == 0)
          frame.inlined.push_back(path);
      }
      return false;
    });
  }

  /// The node of `frame` for a node of the flat graph. It adds what it takes to get it there.
  Node* value_in(Frame& frame, const Node& wanted) {
    const Node* node = &wanted;
    while (frame.local.count(node) == 0 && !state_of_[node->id()] && written_in_place(*node))
      node = written_in_place(*node);
    if (const auto found = frame.local.find(node); found != frame.local.end()) return found->second;
    if (const std::optional<size_t> state = state_of_[node->id()])
      return read_state(frame, *state, *node);
    if (is_on_demand(*node)) {
      if (const auto source = find_size(*node, frame.inputs); source.first != nullptr)
        return frame.local[node] = read_size(*frame.graph, *node, source);
      const Node* tensor = operator_of(*node) != nullptr ? node->args().front().node() : nullptr;
      const Frame* home = tensor != nullptr ? homes_[tensor->id()] : nullptr;
      if (home == nullptr || home == &frame || !home->is_open || frame.local.count(tensor) > 0)
        return copy(frame, *node);
    } else {
      Frame*& home = homes_[node->id()];
      TORCH_CHECK(home != nullptr, "'", node->name().str(), "' is read before it is computed");
      while (!home->is_open) {
        if (home->is_preserved()) refuse(Reason::HiddenBySignature, "'" + home->path + "'");
        give_back(*home, *node);
      }
      if (home == &frame) return frame.local.at(node);
    }
    if (frame.is_preserved()) refuse(Reason::HiddenBySignature, "'" + frame.path + "'");
    return pass(frame, *node);
  }

  /// A tied weight is read under the module's own name for it.
  Node* read_state(Frame& frame, size_t state, const Node& node) {
    for (const size_t tied : ties_.at(tensors_[state])) {
      if (!frame.path.empty() && frame.holds(program_.inputs[tied].path) &&
          node.opcode() == Opcode::Placeholder)
        state = tied;
    }
    Node* read = frame.get_attr(program_.inputs[state].path);
    read->value = node.value;
    return frame.local[&node] = read;
  }

  void assign(size_t state, const Node& value, uint32_t position) {
    const Node& old = *std::exchange(state_values_.at(state), &value);
    bool is_read_later = std::ranges::count(std::span(program_.assignments).subspan(assigned_ + 1),
                                            &old, &Program::Assignment::value) > 0;
    for (const Node* same = &old; same != nullptr && !is_read_later;) {
      const Node* next = nullptr;
      for (const Use& use : same->uses()) {
        is_read_later |= flat_.position(*use.user) >= position;
        if (written_in_place(*use.user) == same) next = use.user;
      }
      same = next;
    }
    if (is_read_later && is_in_place(state))
      refuse(Reason::HiddenBySignature, "'" + current_->path + "'");
    if (is_read_later && state_of_[old.id()] && (homes_[old.id()] == nullptr)) {
      value_in(*current_, old);
      homes_[old.id()] = current_;
    }
    set_state(state, value_in(*current_, value));
    if (state_of_[old.id()] == state) state_of_[old.id()].reset();
    if (!state_of_[value.id()]) state_of_[value.id()] = state;
  }

  bool is_in_place(size_t input) const {
    const auto update = std::ranges::find(program_.updates, input, &Program::Update::input);
    return update != program_.updates.end() && update->in_place;
  }

  void set_state(size_t input, const Argument& value) {
    const auto& [kind, path, persistent, placeholder, fixed] = program_.inputs[input];
    if (is_in_place(input)) {
      Node* target =
          kind == InputKind::User ? value_in(*current_, *placeholder) : current_->get_attr(path);
      if (kind == InputKind::Parameter)
        target = current_->graph->call(&Operator::named("aten::detach"), {target});
      current_->graph->call(&Operator::named("aten::copy_"), {target, value});
      return;
    }
    const size_t dot = path.rfind('.');
    Node* owner = current_->get_attr(dot == std::string::npos ? "" : path.substr(0, dot));
    current_->graph->call(set_attribute_, {owner, c10::IValue(path.substr(dot + 1)), value});
  }

  /// The root makes the updates that no submodule has made.
  void finish_root() {
    Frame& root = *current_;
    const auto was_assigned = [&](size_t i) {
      return i < program_.updates.size() &&
             std::ranges::count(program_.assignments, program_.updates[i].input,
                                &Program::Assignment::input) > 0;
    };
    root.results = results_of(flat_);
    for (size_t i = 0; i < root.results.size(); ++i) {
      if (!was_assigned(i))
        root.results[i].substitute([&](Node* node) { return value_in(root, *node); });
    }
    for (size_t i = 0; i < program_.updates.size(); ++i) {
      if (!was_assigned(i)) set_state(program_.updates[i].input, root.results[i]);
    }
    root.results.erase(root.results.begin(), root.results.begin() + std::ssize(program_.updates));
  }

  void finish(Frame& frame) {
    const bool is_bare = frame.items.size() == 1 && !frame.is_preserved();
    frame.graph->output(std::move(frame.results));
    const size_t index = add_module(frame);
    const auto include = [](std::vector<bool>& all, const std::vector<bool>& more) {
      all.resize(std::max(all.size(), more.size()));
      for (size_t i = 0; i < more.size(); ++i) all[i] = all[i] || more[i];
    };
    include(modules_[index].measured_inputs, frame.measured_inputs);
    include(modules_[index].measured_results, frame.measured_results);
    modules_[index].inlined = frame.inlined;
    if (frame.caller == nullptr) return;
    Graph& outer = *frame.caller->graph;
    const std::string& name = modules_[index].name;
    const Text target = frame.caller->path_to(name);
    outer.retarget(*frame.site, Opcode::CallModule, target);
    frame.caller->callees.emplace(target, index);
    if (!is_bare) return;
    frame.site->value = frame.items[0]->value;
    outer.replace_uses(*frame.items[0], frame.site);
    for (Argument& result : frame.caller->results)
      result.substitute([&](Node* node) { return node == frame.items[0] ? frame.site : node; });
    outer.erase(*frame.items[0]);
  }

  size_t add_module(Frame& frame) {
    std::vector<size_t>& earlier = by_path_[frame.path];
    for (const size_t index : earlier) {
      if (frame.is_preserved() || frame.earlier_calls == 0 ||
          !same_graph(*modules_[index].graphs[0], *frame.graph))
        continue;
      modules_[index].graphs.push_back(frame.graph);
      return index;
    }
    const std::string suffix =
        frame.earlier_calls > 0 ? '@' + std::to_string(frame.earlier_calls) : "";
    modules_.push_back({frame.path,
                        frame.path + suffix,
                        {frame.graph},
                        {},
                        std::move(frame.callees),
                        frame.reads_root});
    if (frame.is_preserved()) modules_.back().preserved = frame.record - program_.calls.data();
    return earlier.emplace_back(modules_.size() - 1);
  }

  const Program& program_;
  const Graph& flat_;
  std::span<const void* const> tensors_;
  const Target& set_attribute_;
  std::vector<bool> measured_;
  bool reshapes_in_place_ = false;
  ska::flat_hash_map<const ModuleCall*, const Program::SubmoduleCall*> records_;
  ska::flat_hash_map<const void*, c10::SmallVector<size_t, 1>> ties_;

  // By the id of a node: the outermost frame that has its value, and the state that holds it now.
  std::vector<Frame*> homes_;
  std::vector<std::optional<size_t>> state_of_;
  std::vector<const Node*> state_values_;

  std::deque<Frame> frames_;
  Frame* current_;
  std::vector<Frame*> closed_;
  size_t called_ = 0;
  size_t assigned_ = 0;
  ska::flat_hash_map<std::string, size_t> call_counts_;

  std::vector<ModuleGraph> modules_;
  ska::flat_hash_map<std::string, std::vector<size_t>> by_path_;
};

}  // namespace

std::vector<ModuleGraph> unflatten(const Program& program, std::span<const void* const> tensors,
                                   const Target& set_attribute) {
  return Unflattener(program, tensors, set_attribute).run();
}

}  // namespace fxx
