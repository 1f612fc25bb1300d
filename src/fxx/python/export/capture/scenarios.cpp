#include <deque>

#include "fxx/python/export/capture/recording.h"
#include "fxx/python/export/watch/comparison.h"

namespace fxx {
namespace {

constexpr size_t kMostScenarios = 16;

/// Which of a program's inputs of one kind require gradients: `{false}`, `{true}`, or both.
std::set<bool> gradient_flags(const Program& program, InputKind kind, const Condition* among) {
  std::set<bool> flags;
  for (const Program::Input& input : program.inputs) {
    const TensorSpec* spec = input.placeholder->value.tensor();
    if (input.kind == kind && spec != nullptr && !c10::isIntegralType(spec->dtype, true) &&
        (among == nullptr ||
         std::ranges::count(among->subjects, input.placeholder->name().str()) > 0))
      flags.insert(spec->requires_grad);
  }
  return flags;
}

constexpr std::array kGradientGroups = {
    std::pair(InputKind::User, &Scenario::arguments_require_grad),
    std::pair(InputKind::Parameter, &Scenario::parameters_require_grad)};

std::span<const Program::Input> arguments_of(const Program& program) {
  return std::span(program.inputs).subspan(program.state_count());
}

/// None if the answer is not the caller's to choose for one recording.
std::vector<Scenario> other_answers(Scenario scenario, const Condition& condition,
                                    const Program& program) {
  std::vector<Scenario> others;
  if (condition.kind == Condition::Kind::GradMode) {
    scenario.grad_mode = !scenario.grad_mode;
    scenario.inference_mode = false;
    others.push_back(scenario);
  } else if (condition.kind == Condition::Kind::InferenceMode) {
    scenario.inference_mode = !scenario.inference_mode;
    scenario.grad_mode = false;
    others.push_back(scenario);
  } else if (condition.kind == Condition::Kind::RequiresGrad) {
    for (const auto& [kind, wanted] : kGradientGroups) {
      for (const bool flag : gradient_flags(program, kind, &condition))
        others.emplace_back(scenario).*wanted = !flag;
    }
  } else if (condition.kind == Condition::Kind::IsLeaf) {
    others.emplace_back(scenario).arguments_are_leaves = condition.answer == 0;
  } else if (condition.kind == Condition::Kind::SameTensor) {
    const auto arguments = arguments_of(program);
    const auto leaf = [&](const std::string& name) -> size_t {
      return std::ranges::find(arguments, name,
                               [](auto& input) { return input.placeholder->name().str(); }) -
             arguments.begin();
    };
    if (const size_t earlier = leaf(condition.subjects[0]); earlier < arguments.size())
      others.emplace_back(scenario).ties[leaf(condition.subjects[1])] = earlier;
  }
  return others;
}

/// Nothing if the model cannot be exported in that way. Such a call is then turned away.
std::optional<Recording> try_scenario(ExportJob& job, const Scenario& scenario,
                                      const Recording& first) {
  try {
    return record_alternative(job, scenario, first);
  } catch (const py::error_already_set& error) {
    if (is_interrupt(error)) throw;
  }
  return std::nullopt;
}

struct Explored {
  Scenario scenario;
  std::optional<Recording> recording;
  std::string line;  ///< Of the question that led to it.
};

/// Whether the graph of `explored` is also the one for `other`.
bool covers(const Explored& explored, Scenario other) {
  const auto is_about_gradients = [](const Condition& condition) {
    return condition.kind == Condition::Kind::RequiresGrad ||
           condition.kind == Condition::Kind::IsLeaf;
  };
  if (explored.recording &&
      std::ranges::none_of(explored.recording->program.flat.conditions, is_about_gradients)) {
    for (const auto& [kind, wanted] : kGradientGroups) other.*wanted = explored.scenario.*wanted;
  }
  return other == explored.scenario;
}

/// Adds the scenarios that the questions lead to, and says whether any answer makes a difference.
bool explore(ExportJob& job, std::deque<Explored>& all) {
  bool matters = false;
  // It grows as it is walked.
  for (size_t i = 0; i < all.size(); ++i) {
    const std::optional<Recording>& from = all[i].recording;
    if (!from) continue;
    for (const Condition& condition : from->program.flat.conditions) {
      for (const Scenario& other : other_answers(all[i].scenario, condition, from->program.flat)) {
        if (std::ranges::any_of(all, [&](const Explored& it) { return covers(it, other); }))
          continue;
        const std::optional<Recording>& to =
            all.emplace_back(Explored{other,
                                      all.size() < kMostScenarios
                                          ? try_scenario(job, other, all[0].recording.value())
                                          : std::nullopt,
                                      condition.line})
                .recording;
        matters = matters || !to || !compute_same(*from, *to, other);
      }
    }
  }
  return matters;
}

}  // namespace

std::vector<Recording> record_other_answers(ExportJob& job, Scenario scenario, Recording first) {
  std::vector<Recording> recordings;
  for (const auto& [kind, wanted] : kGradientGroups) {
    const std::set<bool> flags = gradient_flags(first.program.flat, kind, nullptr);
    if (flags.size() == 1) scenario.*wanted = *flags.begin();
  }
  std::deque<Explored> all;
  all.push_back({scenario, std::move(first)});
  std::optional<Recording>& example = all.front().recording;
  if (!explore(job, all) && example) {
    Program& program = example->program.flat;
    std::erase_if(program.conditions, [&](const Condition& condition) {
      return !other_answers(scenario, condition, program).empty();
    });
    all.resize(1);
  }
  for (auto& [other, recording, line] : all) {
    if (!recording) continue;
    Program& program = recordings.emplace_back(std::move(*recording)).program.flat;
    const auto name = [&](size_t leaf) {
      return arguments_of(program)[leaf].placeholder->name().str();
    };
    for (const auto& [later, earlier] : other.ties)
      program.conditions.push_back(
          {Condition::Kind::SameTensor, 1, {name(earlier), name(later)}, line});
  }
  return recordings;
}

}  // namespace fxx
