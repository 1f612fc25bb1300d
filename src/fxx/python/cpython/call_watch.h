// Tells an observer of each call of a Python function on this thread. It takes the place of the
// interpreter's frame evaluator (PEP 523), which costs far less than a profiler would.
#pragma once

#include "fxx/python/cpython/frames.h"

namespace fxx {

class CallObserver {
 public:
  virtual ~CallObserver() = default;
  /// The frame has its arguments, and has not started. A generator's comes each time it goes on.
  virtual void begin(const Frame& frame) = 0;
  /// The frame may be gone, and an exception may be on its way.
  virtual void end(const _PyInterpreterFrame* frame) noexcept = 0;
};

/// It leaves out what the observer itself calls, and what runs while a module is imported.
/// There can be one at a time.
class CallWatch {
 public:
  explicit CallWatch(CallObserver& observer);
  CallWatch(const CallWatch&) = delete;
  CallWatch& operator=(const CallWatch&) = delete;
  ~CallWatch();
};

}  // namespace fxx
