#pragma once

#include <set>

#include "fxx/ir/refusal.h"
#include "fxx/python/export/module/python_program.h"

namespace fxx {

struct CaptureOptions {
  py::list dynamic_shapes;  ///< An annotation for each argument, the positional ones first.
  std::set<std::string> preserved;
  bool draft = false;
  py::object
      caller;  ///< Makes the call, given the model and its arguments. None to make it plainly.
};

struct Capture {
  PythonProgram program;
  py::dict state_dict;  ///< Parameters and persistent buffers, by path.
  py::dict constants;   ///< The rest of the program's state.
  /// What the model changed in itself or in its arguments, and the program will not.
  std::vector<std::string> dropped_effects;
  std::vector<Refusal> draft_failures;
};

/// Runs `model(*args, **kwargs)` on fake tensors and records it. The model is left as it was.
/// A refusal is raised as `fxx.export.ExportError`. Only one capture may run at a time.
Capture capture(py::handle model, const py::tuple& args, const py::dict& kwargs,
                const CaptureOptions& options);

}  // namespace fxx
