// Where a model asks for grad mode, for `requires_grad` or whether two arguments are one tensor, it
// is recorded for the other answers too. If all compute the same, the program needs no condition.
#pragma once

#include "fxx/python/export/capture/recording.h"

namespace fxx {

/// The recordings that the program needs, each with its conditions.
std::vector<Recording> record_other_answers(ExportJob& job, Scenario scenario, Recording first);

}  // namespace fxx
