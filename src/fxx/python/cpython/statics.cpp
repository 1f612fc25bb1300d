// Many statics are initialized by running Python, which may hand the GIL to another thread. If that
// one then waited for the same static with the GIL held, neither would go on. So the linker sends
// the compiler's calls of `__cxa_guard_acquire` here.
#include <atomic>

#include "fxx/python/cpython/python.h"

// NOLINTBEGIN(bugprone-reserved-identifier, misc-use-internal-linkage): the linker's names.
extern "C" int __real___cxa_guard_acquire(char* guard);

extern "C" int __wrap___cxa_guard_acquire(char* guard) {
  // In libstdc++ and libc++ alike, the second byte says that a thread is at work.
  const bool must_wait = std::atomic_ref(guard[1]).load() != 0;
  if (!must_wait || PyGILState_Check() == 0) return __real___cxa_guard_acquire(guard);
  const pybind11::gil_scoped_release without_gil;
  return __real___cxa_guard_acquire(guard);
}
// NOLINTEND(bugprone-reserved-identifier, misc-use-internal-linkage)
