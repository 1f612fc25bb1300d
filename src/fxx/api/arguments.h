// From the values of one call to the inputs of a graph. What does not fit throws `Error`.
#pragma once

#include "fxx/fxx.h"
#include "fxx/record/program.h"

namespace fxx {

/// One value for each port, with the constants filled in.
Stack bind_arguments(const std::vector<Port>& ports, const Values& values,
                     const NamedValues& named);

/// `ports` and `arguments` are for the inputs of `program` that come after `state`.
void check_arguments(const Program& program, const std::vector<Port>& ports, const Stack& arguments,
                     std::span<const at::Tensor> state);

}  // namespace fxx
