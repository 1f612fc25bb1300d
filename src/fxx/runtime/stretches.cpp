#include "fxx/runtime/stretches.h"

#include <unordered_set>

#include "fxx/interpreter/operands.h"
#include "fxx/record/operator_facts.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

class Cutter {
 public:
  struct Stretch {
    Region region;
    const char* obstacle;
  };

  Cutter(const Program& program, const std::vector<const Operator*>& refused)
      : refused_(refused),
        gpu_calls_(program.gpu_calls.begin(), program.gpu_calls.end()),
        sized_by_data_(program.sized_by_data.begin(), program.sized_by_data.end()) {
    for (Node& node : program.graph->nodes()) {
      if (node.is_call()) add(node);
    }
    close();
  }

  std::vector<Stretch> stretches;

 private:
  void add(Node& node) {
    const char* obstacle = find_obstacle(node);
    if (obstacle == nullptr) {
      open_.nodes.push_back(&node);
      members_.insert(&node);
      return;
    }
    close();
    append({{&node}}, obstacle);
  }

  /// A replay takes about as long as launching a few kernels.
  void close() {
    constexpr int64_t kFewestCalls = 3;
    const auto launches = [&](const Node* node) {
      return gpu_calls_.contains(node) && !has_trait(*node, Trait::RestridesOnly);
    };
    const bool pays = std::ranges::count_if(open_.nodes, launches) >= kFewestCalls;
    members_.clear();
    if (!open_.nodes.empty()) append(std::exchange(open_, {}), pays ? nullptr : kTooShort);
  }

  /// What is not replayed stays together, and so can still be fused.
  void append(Region region, const char* obstacle) {
    if (obstacle == nullptr || stretches.empty() || stretches.back().obstacle == nullptr)
      return stretches.push_back({std::move(region), obstacle});
    Stretch& last = stretches.back();
    last.region.nodes.insert(last.region.nodes.end(), region.nodes.begin(), region.nodes.end());
    if (last.obstacle == kTooShort) last.obstacle = obstacle;
  }

  const char* find_obstacle(const Node& node) const {
    const auto is_member = [&](const Node* other) { return members_.contains(other); };
    if (plan::follows_from_layouts(node, is_member)) return nullptr;
    const Operator* op = operator_of(node);
    if (op == nullptr) return "it runs Python";
    const OperatorFacts& facts = OperatorFacts::of(*op);
    if (op->path().starts_with("fxx.")) return "it changes a mode, or makes a check";
    if (!facts.is_aten) return "it has a custom operator";
    if (facts.reads_data || facts.is_query) return "it gives Python a number";
    if (sized_by_data_.contains(&node)) return "the data decides its sizes";
    if (!gpu_calls_.contains(&node)) return "it does not stay on one GPU";
    if (facts.changes_shape || has_trait(node, Trait::SeesMemory))
      return "it depends on how memory is laid out";
    return std::ranges::count(refused_, op) > 0 ? "CUDA cannot capture one of its operators"
                                                : nullptr;
  }

  static constexpr const char* kTooShort = "it is too short";

  const std::vector<const Operator*>& refused_;
  const std::unordered_set<const Node*> gpu_calls_;
  const std::unordered_set<const Node*> sized_by_data_;
  Region open_;
  std::unordered_set<const Node*> members_;
};

}  // namespace

Stretches::Stretches(const Program& program, const std::vector<const Operator*>& refused)
    : graph_(*program.graph) {
  Cutter cutter(program, refused);
  for (auto& [region, obstacle] : cutter.stretches)
    runners_.push_back(std::make_unique<StretchRunner>(program, region, obstacle, refused));
}

Executor::Schedule Stretches::schedule() const {
  Executor::Schedule schedule;
  for (const auto& runner : runners_) {
    schedule.emplace_back(Executor::Stage{runner->excerpt.inputs, runner->excerpt.outputs,
                                          [&runner](Stack& stack) { runner->run(stack); }});
  }
  schedule.emplace_back(graph_.last());
  return schedule;
}

std::optional<Stack> Stretches::replay(const Stack& inputs) const {
  if (runners_.size() != 1) return std::nullopt;
  const Excerpt& excerpt = runners_[0]->excerpt;
  Stack slots(graph_.id_limit());
  const Node* placeholder = graph_.root();
  for (const c10::IValue& input : inputs) slots[(placeholder = placeholder->next())->id()] = input;
  Stack values;
  values.reserve(excerpt.inputs.size());
  for (const Node* input : excerpt.inputs) values.push_back(slots[input->id()]);
  std::optional<Stack> results = runners_[0]->replay(values);
  if (!results) return results;
  for (size_t i = 0; i < results->size(); ++i)
    slots[excerpt.outputs[i]->id()] = std::move((*results)[i]);
  return elements_of(plan_operands(*graph_.last()).at(0).load(slots)).vec();
}

std::string Stretches::describe() const {
  std::string text;
  for (const auto& runner : runners_) text += runner->describe();
  return text;
}

}  // namespace fxx
