#pragma once

#include <exception>

namespace fxx {

/// For a handler that would drop an error: an operator may run the host language's code, and
/// Ctrl-C there must still end the capture. The host language sets it once.
inline void (*raise_if_interrupt)(const std::exception_ptr& error) = [](const auto& /*error*/) {};

}  // namespace fxx
