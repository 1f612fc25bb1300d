#include <map>

#include "fxx/python/convert/hooks.h"
#include "fxx/python/export/capture/recording.h"
#include "fxx/python/export/watch/comparison.h"

namespace fxx {
namespace {

/// The first may differ from all the others, and two more show a trend.
constexpr size_t kCalls = 3;
/// A toss of a coin then goes unnoticed once in 100,000 times.
constexpr size_t kCallsWithDraws = 17;
constexpr size_t kMostRepeatedFlips = 16;

/// Each item of a list that is used up or rotated may get its turn. The calls are recorded into one
/// graph, and each compares the list, which limits their number. Zero if there would be too many.
size_t calls_for_every_item(const Recording& recording) {
  constexpr size_t kMostNodes = 1 << 20;
  constexpr size_t kMostItems = 10'000;
  const size_t calls = recording.longest_sequence + 1;
  const bool fits = calls * recording.program.flat.graph->node_count() <= kMostNodes;
  return fits && recording.longest_sequence <= kMostItems ? calls : 0;
}

}  // namespace

void audit_later_calls(ExportJob& job, const Scenario& scenario, const Recording& recording) {
  if (!recording.change && !job.outer_state.has_source()) return;
  Perturbations perturbations(job.outer_state.sources());
  const auto require_same = [&](const CallSequence& sequence) {
    const std::optional<Difference> difference = find_difference(recording, sequence, scenario);
    if (!difference) return;
    const bool is_drawn = !recording.change || (difference->call == 0 && perturbations.has_drawn());
    raise_refusal(is_drawn ? Refusal(Reason::ChangingNumber, {}, difference->origin)
                           : Refusal(Reason::ChangingState, "'" + *recording.change + "'",
                                     difference->origin));
  };
  const CallSequence natural = replay_calls(job, scenario, perturbations, [&](size_t calls) {
    perturbations.observe();
    const size_t usual = perturbations.has_drawn() ? kCallsWithDraws
                         : recording.change        ? kCalls
                                                   : 1;
    return calls < std::max(usual, calls_for_every_item(recording));
  });
  require_same(natural);
  if (const std::optional<Origin>& origin = perturbations.hidden_draw())
    raise_refusal(Refusal(Reason::ChangingNumber, {}, *origin));
  // A later call cannot be recorded. Any other error would also end the model's own run.
  if (natural.failure && !natural.calls.empty() && natural.failure->matches(hooks().ExportError))
    throw *natural.failure;
  if (!natural.failure && natural.calls.size() <= recording.longest_sequence)
    raise_refusal(Refusal(Reason::LongSchedule, std::to_string(recording.longest_sequence),
                          natural.calls.back().last->origin));
  if (!perturbations.has_seen_change() && !perturbations.has_drawn()) return;

  // The call after the probe shows what that has left behind.
  const auto probe = [&](c10::function_ref<void()> meddle) {
    require_same(replay_calls(job, scenario, perturbations, [&](size_t calls) {
      if (calls == 1) {
        meddle();
      } else {
        perturbations.rest();
      }
      return calls < kCalls;
    }));
  };
  probe([&] { perturbations.age(); });
  // Every instruction is tried the first time that a call comes to it, and a loop has a limit.
  size_t repeats = 0;
  for (const Perturbations::Flip& flip : perturbations.open_flips()) {
    if (std::get<2>(flip.site) == 0 || ++repeats <= kMostRepeatedFlips)
      probe([&] { perturbations.flip(flip); });
  }
}

}  // namespace fxx
