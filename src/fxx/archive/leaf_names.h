// What a caller without Python calls the inputs and results, such as `batch.ids` and `output.0`.
#pragma once

#include "fxx/archive/package.h"

namespace fxx::archive {

/// No two are equal. Both throw `Error` if the containers are malformed.
std::vector<std::string> input_names(const CallFormat& format,
                                     const std::vector<std::string>& argument_names);
std::vector<std::string> output_names(const CallFormat& format);

}  // namespace fxx::archive
