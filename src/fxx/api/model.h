#pragma once

#include "fxx/archive/package.h"
#include "fxx/fxx.h"

namespace fxx {

Model make_model(archive::Package package);

/// Without libtorch's backtrace, and with the node if it came from one.
std::string message_of(const std::exception& error);

}  // namespace fxx
