// A graph repeats no Python. So where a model has changed Python state, or may have read a clock or
// drawn a random number, it is recorded over several calls in a row. A counter for a log or a cache
// then shows in none of them, and one that reaches the graph is refused.
#pragma once

#include "fxx/python/export/capture/recording.h"

namespace fxx {

void audit_later_calls(ExportJob& job, const Scenario& scenario, const Recording& recording);

}  // namespace fxx
