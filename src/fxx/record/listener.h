// Receives the dispatcher calls of one thread, above autograd and autocast.
#pragma once

#include <c10/core/DispatchKeySet.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "fxx/ir/target.h"

namespace fxx {

class Listener {
 public:
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;

  /// The listener of this thread, or null.
  static Listener* current();

 protected:
  Listener() = default;
  virtual ~Listener();

  /// Takes the place of this thread's listener until `stop_listening`.
  void listen();
  void stop_listening();
  bool is_listening() const { return is_listening_; }

  /// Must replace the arguments at the end of `stack` by the results.
  virtual void on_call(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                       Stack& stack) = 0;

 private:
  static void claim_dispatch_key();
  static void fallback(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack* stack);

  Listener* outer_ = nullptr;
  bool is_listening_ = false;
  bool had_key_ = false;
};

}  // namespace fxx
