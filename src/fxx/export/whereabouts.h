// Which line of a Python model is running. It is read off the interpreter's own call stack.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <optional>
#include <span>

#include "fxx/cpython/frames.h"

namespace fxx {

class Whereabouts {
 public:
  /// The frames that exist now belong to the caller of `export`, and are left out.
  Whereabouts() : base_(Frame::current()) {}

  Origin now();
  std::shared_ptr<const CallSite> site_of(std::span<const Frame> frames);

  /// While it is set, `now` gives it.
  std::optional<Origin> pinned;

 private:
  struct Level {
    py::handle code;
    std::shared_ptr<const CallSite> site;
  };

  std::shared_ptr<const Code> code_of(py::handle code);

  Frame base_;
  std::vector<Frame> frames_;
  std::vector<Level> levels_;  ///< The stack as it was last time.
  ska::flat_hash_map<const PyObject*, std::shared_ptr<const Code>> codes_;
};

}  // namespace fxx
