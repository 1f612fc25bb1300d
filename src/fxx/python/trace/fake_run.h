#pragma once

#include <optional>

#include "fxx/python/export/capture/python_host.h"
#include "fxx/python/export/handlers/interceptors.h"

namespace fxx {

/// Between `enter` and `leave`, this thread's operators give fake tensors and change no real one.
/// The fakes, grad mode and autocast carry over from one such stretch to the next.
class FakeRun {
 public:
  FakeRun() { recorder_.suspend(); }

  void enter() {
    outer_modes_ = {};
    modes_.restore();
    interceptors_.emplace();
    recorder_.resume();
  }
  void leave() {
    recorder_.suspend();
    interceptors_.reset();
    modes_ = {};
    outer_modes_.restore();
  }

 private:
  Graph scratch_;
  PythonHost host_;
  Recorder recorder_{scratch_, host_};
  std::optional<Interceptors> interceptors_;
  ModeStates modes_;
  ModeStates outer_modes_;
};

}  // namespace fxx
