// Python's call stack.
#pragma once

#include <memory>
#include <vector>

#include "fxx/cpython/python.h"
#include "fxx/ir/origin.h"

namespace fxx {

struct Frame {
  py::object frame;
  int offset;  ///< Of the instruction that it is running, in bytes.

  py::object code() const;
  py::object local(py::handle name) const;
};

/// The innermost frame of this thread, or null.
py::handle current_frame();
/// The frames of this thread that `base` called, outermost first.
std::vector<Frame> frames_below(py::handle base);
/// The frames that an exception passed through, outermost first.
std::vector<Frame> frames_of(const py::error_already_set& error);

/// `code` for the IR. It must be destroyed with the GIL held.
std::shared_ptr<const Code> describe_code(py::object code, bool belongs_to_user);

}  // namespace fxx
