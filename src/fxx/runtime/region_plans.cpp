#include "fxx/runtime/region_plans.h"

#include "fxx/runtime/training_plan.h"

namespace fxx {

RegionPlans::RegionPlans(const Program& program, bool freezes)
    : journal(program), parts_(plan::partition(program)), caches_{freezes} {
  for (const plan::Part& part : parts_) {
    runners_.push_back(part.is_pure ? std::make_unique<RegionRunner>(part.region, caches_)
                                    : nullptr);
    updaters_.push_back(part.is_update ? std::make_unique<UpdateRunner>(part.region) : nullptr);
  }
}

Executor::Schedule RegionPlans::schedule() const {
  Executor::Schedule schedule;
  const auto add = [&](const auto* runner) {
    schedule.emplace_back(Executor::Stage{runner->inputs, runner->outputs,
                                          [runner](Stack& stack) { runner->run(stack); }});
  };
  for (size_t i = 0; i < parts_.size(); ++i) {
    if (runners_[i]) {
      add(runners_[i].get());
    } else if (updaters_[i]) {
      add(updaters_[i].get());
    } else {
      for (const Node* node : parts_[i].region.nodes) {
        if (std::optional<Executor::Stage> stage = journal.stage_before(*node))
          schedule.emplace_back(std::move(*stage));
        schedule.emplace_back(node);
      }
    }
  }
  return schedule;
}

std::string RegionPlans::describe() const {
  std::string text;
  for (size_t i = 0; i < parts_.size(); ++i) {
    if (runners_[i]) text += runners_[i]->describe() + '\n';
    if (updaters_[i]) text += updaters_[i]->describe() + '\n';
    if (parts_[i].obstacle.empty()) continue;
    const Node& barrier = *parts_[i].region.nodes.front();
    text += c10::str(barrier.name().str(), ": call ", qualified_name(barrier.target()), ", since ",
                     parts_[i].obstacle, '\n');
  }
  return text;
}

std::vector<std::shared_ptr<Graph>> RegionPlans::joint_graphs() const {
  std::vector<std::shared_ptr<Graph>> graphs;
  for (const auto& runner : runners_) {
    const auto entry = runner ? runner->latest() : nullptr;
    if (entry && entry->training) entry->training->collect_joint_graphs(graphs);
  }
  return graphs;
}

}  // namespace fxx
