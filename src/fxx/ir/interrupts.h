// How Ctrl-C reaches native code. The host language sets both hooks once.
#pragma once

#include <ctime>
#include <exception>

namespace fxx {

/// For a handler that would drop an error: an operator may run the host language's code, and
/// Ctrl-C there must still end the capture.
inline void (*raise_if_interrupt)(const std::exception_ptr& error) = [](const auto& /*error*/) {};

/// Runs the host language's handlers of the signals that have arrived, and throws what they raise.
inline void (*handle_signals)() = [] {};

/// For the place between two steps of a graph. Handling signals takes the host's lock, so it
/// happens ten times a second at most.
inline void poll_interrupts() {
  constexpr long kTickNanoseconds = 100'000'000;
  thread_local long last_tick = 0;
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  const long tick = (now.tv_sec * 10) + (now.tv_nsec / kTickNanoseconds);
  if (tick == last_tick) return;
  last_tick = tick;
  handle_signals();
}

}  // namespace fxx
