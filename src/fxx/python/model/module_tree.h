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

/// A parameter, buffer or child of a module, or null.
py::handle registered_member(py::handle module, py::handle name);

/// A short cut for `module.weight`. Python finds it by raising an AttributeError, catching it and
/// calling `nn.Module.__getattr__`, which takes a tenth of a capture.
///
/// While it lives, the classes that it was shown look up their attributes in C++, on this
/// thread. Another may be compiling, and must then see `__getattr__` run.
class ModuleSlots {
 public:
  ModuleSlots();
  ModuleSlots(const ModuleSlots&) = delete;
  ModuleSlots& operator=(const ModuleSlots&) = delete;
  ~ModuleSlots();

  /// Does nothing if the module's class looks up attributes in a way of its own.
  void speed_up(py::handle module);

 private:
  std::vector<std::pair<py::object, getattrofunc>> replaced_;
};

}  // namespace fxx
