// Which line and which submodule of a Python model is running. Both are read off the call stack,
// so module calls need no hooks.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "fxx/cpython/frames.h"
#include "fxx/export/module_tree.h"

namespace fxx {

class Whereabouts {
 public:
  /// The frames that exist now belong to the caller of `export`, and are left out.
  explicit Whereabouts(const ModuleTree& tree);

  Origin now() { return at(frames_below(base_)); }
  Origin at(std::vector<Frame> frames);

 private:
  struct Level {
    Frame frame;
    Origin origin;
  };
  struct Module {
    std::string path;
    int calls = 0;
  };

  std::shared_ptr<const Code> code_of(py::object code);
  std::shared_ptr<const ModuleCall> enter_module(const Frame& frame,
                                                 std::shared_ptr<const ModuleCall> caller);

  py::handle base_;
  /// The stack as it was last time. Holding its frames is what makes their addresses comparable.
  std::vector<Level> levels_;
  ska::flat_hash_map<const PyObject*, Module> modules_;
  ska::flat_hash_map<const PyObject*, std::shared_ptr<const Code>> codes_;
  ska::flat_hash_map<const PyObject*, std::string> type_names_;
};

}  // namespace fxx
