// Python's call stack, read from the interpreter's own frames. Frame objects would cost more than
// the operators being recorded.
#pragma once

#include <memory>
#include <vector>

#include "fxx/ir/origin.h"
#include "fxx/python/cpython/python.h"

struct _PyInterpreterFrame;  // NOLINT(bugprone-reserved-identifier)

namespace fxx {

/// Valid until its function returns, or as long as a traceback holds it.
struct Frame {
  _PyInterpreterFrame* raw = nullptr;
  py::handle code;
  int offset = 0;  ///< Of the instruction that it is running, in bytes.

  /// The innermost frame of this thread. `raw` is null if there is none.
  static Frame current();
  Frame caller() const;

  /// What the frame stores for a variable, which is a cell if a closure shares it.
  py::handle slot(int index) const;
  /// Whether the reference count of that object includes the slot.
  bool counts(int index) const;
  void set_slot(int index, py::object value) const;
  py::handle local(int index) const;
  py::handle globals() const;
  py::handle builtins() const;
  py::handle function() const;
  /// Null unless it is the frame of a generator function.
  py::handle generator() const;
  /// False for a class body, a module or a coroutine.
  bool is_of_plain_function_or_generator() const;
  int line() const;
};

/// Replaces `frames` by those of this thread that `base` called, outermost first.
void frames_below(const Frame& base, std::vector<Frame>& frames);
/// The frames that an exception passed through, outermost first.
std::vector<Frame> frames_of(const py::error_already_set& error);

/// `code` for the IR. It must be destroyed with the GIL held.
std::shared_ptr<const Code> describe_code(py::object code, bool belongs_to_user);

inline bool has_other_threads() {
  return PyThreadState_Next(PyInterpreterState_ThreadHead(PyInterpreterState_Get())) != nullptr;
}

}  // namespace fxx
