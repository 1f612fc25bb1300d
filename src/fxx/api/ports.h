// The inputs and outputs of a program, as the public API shows them.
#pragma once

#include "fxx/archive/package.h"
#include "fxx/fxx.h"

namespace fxx {

/// Both throw `archive::Error` if the containers do not fit the graph.
std::vector<Port> input_ports(const archive::Package& package);
std::vector<Port> output_ports(const archive::Package& package);

/// For each of its inputs, whether any variant may change it.
std::vector<bool> written_inputs(const Program& program);

/// The first few, such as `x: float32[2], steps: int64`.
std::string list_ports(const std::vector<Port>& ports);

/// PyTorch's JSON for the containers in `value`, whose leaves are added to `leaves`.
std::string flatten(const c10::IValue& value, Stack& leaves);

}  // namespace fxx
