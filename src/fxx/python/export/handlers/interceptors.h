// The calls of PyTorch that matter to a graph but never reach the dispatcher.
#pragma once

namespace fxx {

/// While this lives, those calls are recorded or refused on a thread that records, and work as
/// usual on any other. There can be one at a time.
class Interceptors {
 public:
  Interceptors();
  Interceptors(const Interceptors&) = delete;
  Interceptors& operator=(const Interceptors&) = delete;
  ~Interceptors();
};

}  // namespace fxx
