#include "fxx/python/convert/hooks.h"
#include "fxx/python/export/capture/recording.h"
#include "fxx/python/export/watch/comparison.h"

namespace fxx {
namespace {

/// The first may differ from all the others, and two more show a trend.
constexpr size_t kCalls = 3;
/// A toss of a coin then goes unnoticed once in 100,000 times.
constexpr size_t kCallsWithDraws = 17;

/// Export refuses what it could only settle with more calls than this.
size_t most_calls(const Recording& recording) {
  constexpr size_t kMostNodes = 1 << 21;
  constexpr size_t kMostCalls = 10'000;
  return std::min(kMostCalls, kMostNodes / recording.program.flat.graph->node_count());
}

}  // namespace

void audit_later_calls(ExportJob& job, const Scenario& scenario, const Recording& recording) {
  if (!recording.change && !job.outer_state.has_source()) return;
  TrialCalls trials;
  trials.changes_state = recording.change.has_value();
  const auto require_same = [&](const CallSequence& sequence) {
    const std::optional<Difference> difference = find_difference(recording, sequence, scenario);
    if (!difference) return;
    const bool is_drawn = !recording.change || (difference->call == 0 && trials.has_drawn());
    raise_refusal(is_drawn ? Refusal(Reason::ChangingNumber, {}, difference->origin)
                           : Refusal(Reason::ChangingState, "'" + *recording.change + "'",
                                     difference->origin));
  };
  // Each item of a list that is used up or rotated may get its turn.
  const size_t items = recording.longest_sequence;
  const size_t turns = items < most_calls(recording) ? items + 1 : 0;
  const CallSequence natural = replay_calls(job, scenario, trials, [&](size_t calls) {
    trials.observe();
    const size_t usual = trials.has_drawn() ? kCallsWithDraws : recording.change ? kCalls : 1;
    return calls < std::max(usual, turns);
  });
  require_same(natural);
  // A later call cannot be recorded. Any other error would also end the model's own run.
  if (natural.failure && natural.failure->matches(hooks().ExportError)) throw *natural.failure;
  const auto give_up = [&](size_t outcomes) {
    raise_refusal(Refusal(Reason::TooManyOutcomes, std::to_string(outcomes),
                          natural.calls.back().last->origin));
  };
  if (!natural.failure && natural.calls.size() <= items) give_up(items);
  if (!trials.has_seen_change() && !trials.has_drawn()) return;

  // The call after the probe shows what that has left behind.
  const auto probe = [&](c10::function_ref<void()> meddle) {
    require_same(replay_calls(job, scenario, trials, [&](size_t calls) {
      if (calls == 1) {
        meddle();
      } else {
        trials.rest();
      }
      return calls < kCalls;
    }));
  };
  probe([&] { trials.age(); });
  const std::vector<TrialCalls::ForcedOutcome> outcomes = trials.untried_outcomes();
  if (outcomes.size() * kCalls > most_calls(recording) && !natural.calls.empty())
    give_up(outcomes.size());
  for (const TrialCalls::ForcedOutcome& outcome : outcomes) probe([&] { trials.force(outcome); });
}

}  // namespace fxx
