#pragma once

#include "fxx/archive/value_reader.h"

namespace fxx::archive {

/// PyTorch keeps its conditions on the inputs as Python text. This adds a check for each to
/// `graph`, which has only its placeholders so far.
void add_guards(const Json::array_t& guards, const Package& package, Graph& graph,
                ValueReader& values);

}  // namespace fxx::archive
