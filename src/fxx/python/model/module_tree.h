// The submodules of a model, with their parameters and buffers.
#pragma once

#include <string>
#include <vector>

#include "fxx/python/cpython/python.h"
#include "fxx/record/program.h"

namespace fxx {

enum class HookKind : uint8_t { Backward, Any };
bool has_hooks(py::handle module, HookKind kind);
/// Those that PyTorch runs for every module.
bool has_global_hooks();

struct ModuleTree {
  struct Module {
    std::string path;
    py::object object;
  };
  struct Tensor {
    InputKind kind;
    bool persistent;  ///< Whether it is in `state_dict()`.
    std::string path;
    py::object object;
  };

  /// Both lists are in the order of `state_dict()`. What is shared appears under each name.
  explicit ModuleTree(py::handle root);

  std::vector<Module> modules;
  std::vector<Tensor> tensors;
};

}  // namespace fxx
