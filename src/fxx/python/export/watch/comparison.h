// Whether recordings compute the same: their results, what they write, and their other effects.
#pragma once

#include "fxx/python/export/capture/recording.h"

namespace fxx {

struct Difference {
  size_t call;
  Origin origin;
};

/// For one call of each, in the scenario of `b`.
bool compute_same(const Recording& a, const Recording& b, const Scenario& scenario);
/// Compares each of the model's calls with as many of its program.
std::optional<Difference> find_difference(const Recording& program, const CallSequence& model,
                                          const Scenario& scenario);

}  // namespace fxx
