#pragma once

#include <optional>
#include <string>

#include "fxx/ir/value.h"

namespace fxx {

/// How `tensor` differs from the one a graph was recorded with, as the end of a sentence that
/// starts with its name. Nothing if it fits.
std::optional<std::string> find_mismatch(const at::TensorBase& tensor, const TensorSpec& recorded,
                                         bool strides_matter);

}  // namespace fxx
