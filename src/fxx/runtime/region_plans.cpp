#include "fxx/runtime/region_plans.h"

namespace fxx {

RegionPlans::RegionPlans(const Program& program)
    : journal(program), parts_(plan::partition(program)) {
  for (const plan::Part& part : parts_) {
    runners_.push_back(part.is_pure ? std::make_unique<RegionRunner>(part.region, caches_)
                                    : nullptr);
  }
}

Executor::Schedule RegionPlans::schedule() const {
  Executor::Schedule schedule;
  for (size_t i = 0; i < parts_.size(); ++i) {
    if (const RegionRunner* runner = runners_[i].get()) {
      schedule.emplace_back(Executor::Stage{runner->inputs, runner->outputs,
                                            [runner](Stack& stack) { runner->run(stack); }});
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
    if (parts_[i].obstacle.empty()) continue;
    const Node& barrier = *parts_[i].region.nodes.front();
    text += c10::str(barrier.name().str(), ": call ", qualified_name(barrier.target()), ", since ",
                     parts_[i].obstacle, '\n');
  }
  return text;
}

}  // namespace fxx
