// Which line and which submodule of a Python model is running. Both are read off the call stack,
// so module calls need no hooks.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <span>

#include "fxx/cpython/frames.h"
#include "fxx/export/module_tree.h"

namespace fxx {

class Whereabouts {
 public:
  /// The frames that exist now belong to the caller of `export`, and are left out.
  explicit Whereabouts(const ModuleTree& tree);

  Origin now();
  Origin at(std::span<const Frame> frames);

 private:
  struct Level {
    py::handle code;
    int offset = 0;
    py::object call;  ///< For a module's call, something that no other call has.
    Origin origin;
  };
  struct Module {
    const std::string* path;
    int calls = 0;
  };

  std::shared_ptr<const Code> code_of(py::handle code);
  std::shared_ptr<const ModuleCall> enter_module(py::handle object,
                                                 std::shared_ptr<const ModuleCall> caller);

  Frame base_;
  std::vector<Frame> frames_;
  std::vector<Level> levels_;  ///< The stack as it was last time.
  ska::flat_hash_map<const PyObject*, Module> modules_;
  ska::flat_hash_map<const PyObject*, std::shared_ptr<const Code>> codes_;
  ska::flat_hash_map<const PyObject*, std::string> type_names_;
};

}  // namespace fxx
