// A short cut for `module.weight`. Python finds it by raising an AttributeError, catching it and
// calling `nn.Module.__getattr__`, which takes a tenth of a capture.
#pragma once

#include <vector>

#include "fxx/python/cpython/python.h"

namespace fxx {

/// A parameter, buffer or child of a module, or null.
py::handle registered_member(py::handle module, py::handle name);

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
