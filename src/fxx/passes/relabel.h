// Changes what nodes say of themselves, and leaves the calls and their order alone.
#pragma once

#include "fxx/record/program.h"

namespace fxx {

/// Each call then names itself as the node that it came from, in that pass.
Program with_provenance(const Program& program, std::string_view pass);

/// With `move` of each device that its tensors have or its calls name.
Program on_devices(const Program& program, c10::function_ref<c10::Device(c10::Device)> move);

}  // namespace fxx
